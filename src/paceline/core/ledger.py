"""Where every sample of a pass is: queued, reserved, leased, or settled.

A span moves only through the methods here, and is in one place at a time, or with two workers of
whom the first to answer counts. That is the whole of the promise that each sample counts once or is
reported dropped.
"""

from collections import deque
from typing import NamedTuple

from paceline.core.messages import FLUSH, Span


class Lease(NamedTuple):
    worker: int
    span: Span
    version: int  # of the weights that the worker computes on
    granted: float = 0.0  # when
    keep: bool = False  # its gradient stays with the worker for now


class Ledger:
    """The ledger of a pass over a dataset that all workers have."""

    local = False

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.largest = max(sizes, default=0)
        self.leases: dict[int, Lease] = {}
        self.overtaken: dict[int, Lease] = {}  # leases that another worker has answered first
        self.next_batch = 0
        self._twins: dict[int, int] = {}  # workers that hold the same span, both ways round
        self._returned: deque[tuple[Span, int | None]] = deque()
        self._reserved: dict[int, deque[Span]] = {}  # holds no empty queue

    @property
    def queued(self) -> bool:
        """Whether any span that has been drawn is waiting for a worker."""
        return bool(self._returned or self._reserved)

    @property
    def drained(self) -> bool:
        """Whether there is nothing left to lend."""
        return self.next_batch == len(self.sizes) and not self.queued

    def draw(self, worker: int) -> Span | None:
        """Take the next batch that nobody has touched."""
        batch = self.next_batch
        if batch == len(self.sizes):
            return None
        self.next_batch += 1
        return Span(batch, 0, self.sizes[batch])

    def reserve(self, worker: int, span: Span) -> None:
        self._reserved.setdefault(worker, deque()).append(span)

    def reservations(self, worker: int) -> list[Span]:
        return list(self._reserved.get(worker, ()))

    def claim(self, worker: int) -> Span | None:
        """Take the worker's oldest reservation."""
        queue = self._reserved.get(worker)
        if not queue:
            return None
        if len(queue) == 1:
            del self._reserved[worker]
        return queue.popleft()

    def steal(self) -> Span | None:
        """Revoke the reservation that would wait longest."""
        if not self._reserved:
            return None
        owner = max(self._reserved, key=lambda worker: len(self._reserved[worker]))
        queue = self._reserved[owner]
        if len(queue) == 1:
            del self._reserved[owner]
        return queue.pop()

    def give_back(self, span: Span, avoid: int | None = None) -> None:
        """Queue a span for anyone but `avoid`."""
        self._returned.append((span, avoid))

    def reclaim(self, worker: int, alone: bool) -> Span | None:
        """Take a span that was given back. A worker that is `alone` may take any."""
        for entry in self._returned:
            span, avoid = entry
            if alone or avoid != worker:
                self._returned.remove(entry)
                return span
        return None

    def duplicate(self, worker: int) -> Span | None:
        """The span that has been out longest with one worker, for this one to race for."""
        for holder, lease in self.leases.items():
            if holder not in self._twins:
                self._twins |= {holder: worker, worker: holder}
                return lease.span
        return None

    def lend(self, lease: Lease) -> None:
        self.leases[lease.worker] = lease

    def collect(self, worker: int) -> Lease | None:
        """Take back the lease that a worker has answered, unless it has been revoked."""
        if (twin := self._part(worker)) is not None:
            self.overtaken[twin] = self.leases.pop(twin)
        return self.leases.pop(worker, None)

    def lose(self, worker: int) -> None:
        """Queue again all that a lost worker held."""
        lease, twin = self.leases.pop(worker, None), self._part(worker)
        if lease and twin is None and lease.span != FLUSH:
            self.give_back(lease.span)
        for span in self._reserved.pop(worker, ()):
            self.give_back(span)

    def abandon(self) -> list[Span]:
        """Empty the ledger, and return every span that was not settled."""
        spans = list(dict.fromkeys(lease.span for lease in self.leases.values()))
        spans += [span for span, _ in self._returned]
        spans += [span for queue in self._reserved.values() for span in queue]
        spans += [Span(b, 0, self.sizes[b]) for b in range(self.next_batch, len(self.sizes))]
        self.leases.clear()
        self._twins.clear()
        self._returned.clear()
        self._reserved.clear()
        self.next_batch = len(self.sizes)
        return spans

    def admit(self, worker: int) -> None:
        """A worker has joined."""

    def _part(self, worker: int) -> int | None:
        twin = self._twins.pop(worker, None)
        if twin is not None:
            del self._twins[twin]
        return twin


class LocalLedger(Ledger):
    """Each worker has data of its own: a span stands for its next batch, and cannot move."""

    local = True

    def __init__(self, workers: list[int]) -> None:
        super().__init__([])
        self.supplied = set(workers)  # those whose data has not ended
        self._drawn = 0

    @property
    def drained(self) -> bool:
        return not self.supplied and not self.queued

    def draw(self, worker: int) -> Span | None:
        if worker not in self.supplied:
            return None
        self._drawn += 1
        return Span(self._drawn - 1, 0, 0)

    def steal(self) -> Span | None:
        return None

    def duplicate(self, worker: int) -> Span | None:
        return None

    def give_back(self, span: Span, avoid: int | None = None) -> None:
        pass

    def admit(self, worker: int) -> None:
        self.supplied.add(worker)

    def lose(self, worker: int) -> None:
        self.supplied.discard(worker)
        super().lose(worker)

    def abandon(self) -> list[Span]:
        self.supplied.clear()
        return super().abandon()
