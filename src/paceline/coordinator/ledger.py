"""Where every sample of a pass is: queued, reserved, promised, leased, or settled.

A span moves only through the methods here, and is in one place at a time, or with two workers of
whom the first to answer counts. That is the whole of the promise that each sample counts once or is
reported dropped.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple, cast

from paceline.coordinator.messages import FLUSH, Plan, Span

ENDLESS = 2**53
"""The number of batches in a stream, until a worker has come to its end."""


class Lease(NamedTuple):
    worker: int
    span: Span
    version: int  # of the weights that the worker computes on
    granted: float = 0.0  # when
    keep: bool = False  # its gradient stays with the worker for now


class Promise(NamedTuple):
    """A lease that is to follow the one that its worker holds."""

    span: Span
    keep: bool
    fetch: bool  # weights must come with it, so the worker is not told of it ahead
    loss_scale: float | None


class Ledger:
    """The ledger of a pass over a dataset that all workers have."""

    local = False

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.largest = max(sizes, default=0)
        self.leases: dict[int, Lease] = {}
        self.promised: dict[int, deque[Promise]] = {}  # it holds no empty queue
        self.overtaken: dict[int, Lease] = {}  # leases that another worker has answered first
        self.next_batch = 0
        self.origins: dict[int, int] = {}  # for a batch that lost rows have joined, their first
        self.halted = False  # no more is drawn, so that the pass drains as it does at its end
        self.taken: dict[int, int] = {}  # by worker, the batches of local data that it has read
        # Workers with new reservations, for the dispatcher to call.
        self.summoned: deque[int] = deque()
        self._twins: dict[int, int] = {}  # workers that hold the same span, both ways round
        self._unraced: OrderedDict[int, None] = OrderedDict()  # holders that may get a twin
        self._returned: deque[tuple[Span, int | None]] = deque()
        self._avoiding: set[Span] = set()  # spans that have been kept from some worker
        # It holds no empty queue. The queue that has gone longest without a taker is first.
        self._reserved: OrderedDict[int, deque[Span]] = OrderedDict()

    @property
    def samples(self) -> int:
        return sum(self.sizes)

    @property
    def queued(self) -> bool:
        """Whether any span that has been drawn is waiting for a worker."""
        return bool(self._returned or self._reserved)

    @property
    def drained(self) -> bool:
        """Whether there is nothing left to lend."""
        return (self.halted or self.spent) and not self.queued

    @property
    def spent(self) -> bool:
        """Whether there is nothing left to draw."""
        return self.next_batch == len(self.sizes)

    def supplies(self, worker: int) -> bool:
        """Whether the worker can be lent anything more in this pass."""
        return True

    def avoids(self, worker: int) -> bool:
        """Whether spans have been given back, and all of them for others than this worker."""
        return bool(self._returned) and all(avoid == worker for _, avoid in self._returned)

    def draw(self, worker: int) -> Span | None:
        """Take the next batch that nobody has touched."""
        batch = self.next_batch
        if self.halted or batch == len(self.sizes):
            return None
        self.next_batch += 1
        return Span(batch, 0, self.sizes[batch])

    def reserve(self, worker: int, span: Span) -> None:
        if worker not in self._reserved:
            self._reserved[worker] = deque()
            self.summoned.append(worker)
        self._reserved[worker].append(span)

    def reservations(self, worker: int) -> list[Span]:
        return list(self._reserved.get(worker, ()))

    def claim(self, worker: int) -> Span | None:
        """Take the worker's oldest reservation."""
        return self._visit(worker).popleft() if worker in self._reserved else None

    def steal(self) -> Span | None:
        """Revoke the last reservation of the worker that has gone longest without taking one."""
        return self._visit(next(iter(self._reserved))).pop() if self._reserved else None

    def give_back(self, span: Span, avoid: int | None = None) -> None:
        """Queue a span for anyone but `avoid`."""
        self._returned.append((span, avoid))
        if avoid is not None:
            self._avoiding.add(span)

    def requeue(self, spans: list[Span], epoch_ends: list[int], batch: int) -> list[int]:
        """Have lost rows join that batch, if they can. Returns the batch of each span."""
        targets = requeue(self.sizes, epoch_ends, spans, batch)
        for span, target in zip(spans, targets, strict=True):
            self.origins[target] = self.origins.get(span.batch, span.batch)
        return targets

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
        while self._unraced:
            holder, _ = self._unraced.popitem(last=False)
            span = self.leases[holder].span
            if span not in self._avoiding:  # or the worker that spoiled it might win the race
                self._twins |= {holder: worker, worker: holder}
                return span
        return None

    def lend(self, lease: Lease) -> None:
        self.leases[lease.worker] = lease
        if lease.worker not in self._twins:
            self._unraced[lease.worker] = None

    def collect(self, worker: int) -> Lease | None:
        """Take back the lease that a worker has answered, unless it has been revoked."""
        if (twin := self._part(worker)) is not None:
            self.overtaken[twin] = self.leases.pop(twin)
        return self.leases.pop(worker, None)

    def lose(self, worker: int) -> None:
        """Queue again all that a lost worker held."""
        lease, twin = self.leases.pop(worker, None), self._part(worker)
        self.overtaken.pop(worker, None)
        if twin is not None:
            self._unraced[twin] = None
        elif lease and lease.span != FLUSH:
            self.give_back(lease.span)
        for span in [*_spans_of(self.promised.pop(worker, ())), *self._reserved.pop(worker, ())]:
            self.give_back(span)

    def abandon(self) -> list[Span]:
        """Empty the ledger, and return every span that was not settled."""
        spans = list(dict.fromkeys(lease.span for lease in self.leases.values()))
        spans += self._waiting()
        spans += [Span(b, 0, self.sizes[b]) for b in range(self.next_batch, len(self.sizes))]
        self.leases.clear()
        self.promised.clear()
        self._twins.clear()
        self._unraced.clear()
        self._returned.clear()
        self._reserved.clear()
        self.next_batch = len(self.sizes)
        return spans

    def admit(self, worker: int) -> None:
        """A worker has joined."""

    def settled(self, staged: Iterable[Span]) -> int:
        """As in `Grant`. The `staged` spans have been answered, and may yet come back."""
        return 0

    def _waiting(self) -> list[Span]:
        """Those that have been drawn, and are yet to be leased."""
        spans = [span for queue in self.promised.values() for span in _spans_of(queue)]
        spans += [span for span, _ in self._returned]
        return spans + [span for queue in self._reserved.values() for span in queue]

    def _visit(self, owner: int) -> deque[Span]:
        """The owner's queue, from which the caller takes one span."""
        self._reserved.move_to_end(owner)
        queue = self._reserved[owner]
        return self._reserved.pop(owner) if len(queue) == 1 else queue

    def _part(self, worker: int) -> int | None:
        """Take the worker's lease out of any race. Returns its rival, if it had one."""
        self._unraced.pop(worker, None)
        twin = self._twins.pop(worker, None)
        if twin is not None:
            del self._twins[twin]
        return twin


def requeue(sizes: list[int], epoch_ends: list[int], spans: list[Span], batch: int) -> list[int]:
    """Move rows to the end of `batch`, by editing the first two arguments as every worker does.

    If there is no such batch, or batches cannot be cut, the pass gets longer instead.
    """
    whole, targets = max(sizes) == 1, []
    for span in spans:
        if whole or batch == len(sizes):
            sizes.append(0)
            epoch_ends[-1] += 1
        targets.append(len(sizes) - 1 if whole else batch)
        sizes[span.batch] -= span.size
        sizes[targets[-1]] += span.size
    return targets


def _spans_of(promises: Iterable[Promise]) -> list[Span]:
    return [promise.span for promise in promises if promise.span != FLUSH]


class LocalLedger(Ledger):
    """Each worker has data of its own: a span stands for its next batch, and cannot move."""

    local = True

    def __init__(self, workers: list[int]) -> None:
        super().__init__([])
        self.supplied = set(workers)  # those whose data has not ended

    @property
    def spent(self) -> bool:
        return not self.supplied

    def supplies(self, worker: int) -> bool:
        return worker in self.supplied

    def exhaust(self, worker: int) -> None:
        """The worker's data has ended, so its reservations stand for nothing."""
        self.supplied.discard(worker)
        self._reserved.pop(worker, None)

    def draw(self, worker: int) -> Span | None:
        if self.halted or worker not in self.supplied:
            return None
        self.next_batch += 1
        return Span(self.next_batch - 1, 0, 0)

    def lend(self, lease: Lease) -> None:
        super().lend(lease)
        self.taken[lease.worker] = self.taken.get(lease.worker, 0) + (lease.span != FLUSH)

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


class _EvenSizes:
    """Stands for the list of a stream's sizes."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.length = ENDLESS

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, batch: int) -> int:
        return self.rows

    __iter__ = None  # it might never end


class StreamLedger(Ledger):
    """All workers have the same stream, whose length and sizes only they can find out.

    Every batch is taken to have `rows`, and the workers scale their spans to the rows that it has.
    Spans may lie beyond the end, and a worker answers those with no samples.
    """

    def __init__(self, rows: int, lockstep: bool) -> None:
        super().__init__([rows])
        self._sizes = _EvenSizes(rows)
        self.sizes = cast(list[int], self._sizes)
        self._lockstep = lockstep
        self._answered = 0  # the batch after the last that a worker has answered for

    @property
    def samples(self) -> int:
        return self._sizes.rows * self._sizes.length

    def end_at(self, batch: int) -> None:
        """The stream has no such batch."""
        self._sizes.length = min(self._sizes.length, batch)
        self.next_batch = min(self.next_batch, batch)

    def collect(self, worker: int) -> Lease | None:
        if lease := super().collect(worker):
            self._answered = max(self._answered, lease.span.batch + 1)
        return lease

    def requeue(self, spans: list[Span], epoch_ends: list[int], batch: int) -> list[int]:
        """The workers know which batch has room for the rows, or make one more."""
        self._sizes.length = ENDLESS
        for span in spans:
            self.origins[batch] = self.origins.get(span.batch, span.batch)
        return [batch] * len(spans)

    def settled(self, staged: Iterable[Span]) -> int:
        leases = [*self.leases.values(), *self.overtaken.values()]
        spans = [*staged, *(lease.span for lease in leases), *self._waiting()]
        return min([self.next_batch, *(span.batch for span in spans if span != FLUSH)])

    def abandon(self) -> list[Span]:
        """Nobody knows how many rows are left, so it returns no spans.

        In lockstep, a batch is lent as the one before it is committed. A script that leaves its
        loop then has not read it, and may go on from there in a later loop.
        """
        self.end_at(min(self._answered, self.next_batch) if self._lockstep else self.next_batch)
        super().abandon()
        return []


def ledger_for(plan: Plan, workers: list[int], lockstep: bool) -> Ledger:
    if plan.rows:
        return StreamLedger(plan.rows, lockstep)
    return LocalLedger(workers) if plan.sizes is None else Ledger(plan.sizes)
