"""The collectives of one group, and the count of their bytes.

The count is of all that gloo writes to its sockets. It puts a header on each message, and sender
and receiver each announce the message with another. TCP's and IP's own headers are left out.
"""

from collections.abc import Mapping
from time import perf_counter

import torch
from torch import Tensor

from paceline.comm.allreduce.executor import message_sizes
from paceline.comm.allreduce.wire import Wire

_HEADER_BYTES = 48
_SOUNDING_BYTES = 1 << 20


def leanest_algorithm(workers: int) -> str:
    """With a codec the link is slow, so bytes count for more than steps."""
    return "butterfly" if workers == 2 else "ring"


def ring_bytes(size: int, workers: int) -> int:
    """What each worker sends to sum `size` bytes."""
    return 2 * size * (workers - 1) // workers


class Peers:
    """For one thread at a time. A worker that is alone has no wire, and nothing travels."""

    def __init__(self, wire: Wire | None, members: list[int], rank: int, algorithm: str) -> None:
        self.wire = wire
        self.members = members
        self.rank = rank
        self.sent = self.received = 0
        self.waited = 0.0  # seconds
        self._algorithm = algorithm

    def restart_counts(self) -> None:
        self.sent, self.received, self.waited = 0, 0, 0.0

    def sum(self, flat: Tensor) -> None:
        """In place, with the same bits on every worker."""
        if self.wire is None or not len(flat):
            return
        start = perf_counter()
        real = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        self.wire.allreduce(real)
        position = self.members.index(self.rank)
        self._count(start, *message_sizes(self._algorithm, position, len(self.members), real))

    def gather(self, own: Tensor | None, sizes: Mapping[int, int]) -> dict[int, Tensor]:
        """Send `own` bytes to all others, and get those of the other workers in `sizes`."""
        theirs = {
            worker: torch.empty(size, dtype=torch.uint8, device="cpu")
            for worker, size in sizes.items()
            if worker != self.rank
        }
        sends = dict.fromkeys(self.members, own) if own is not None and len(own) else {}
        self._trade(sends, {worker: data for worker, data in theirs.items() if len(data)})
        return theirs

    def swap(self, parcels: Mapping[int, bytearray]) -> dict[int, memoryview]:
        """Give each member its parcel, which is not empty, and get one of any size from each."""
        others = [worker for worker in self.members if worker != self.rank]
        sizes = {worker: torch.zeros(1, dtype=torch.int64, device="cpu") for worker in others}
        self._trade({w: torch.tensor([len(parcels[w])], device="cpu") for w in others}, sizes)
        theirs = {w: torch.empty(int(n), dtype=torch.uint8, device="cpu") for w, n in sizes.items()}
        self._trade({w: torch.frombuffer(parcels[w], dtype=torch.uint8) for w in others}, theirs)
        received = {worker: data.numpy().data for worker, data in theirs.items()}
        return received | {self.rank: memoryview(parcels[self.rank])}

    def sound(self) -> float | None:
        """Bytes a second, from each worker to its neighbour while all of them send."""
        if self.wire is None:
            return None
        position, count = self.members.index(self.rank), len(self.members)
        out, back = torch.zeros(2, _SOUNDING_BYTES, dtype=torch.uint8, device="cpu")
        self.sum(torch.zeros(count, device="cpu"))  # so that none is timed waiting for another
        start = perf_counter()
        self.wire.trade({(position + 1) % count: out}, {(position - 1) % count: back})
        return _SOUNDING_BYTES / (perf_counter() - start)

    def _trade(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """By worker. What a worker has for itself is left out."""
        if self.wire is None:
            return
        start, members = perf_counter(), self.members
        position = members.index(self.rank)
        others = [*range(position + 1, len(members)), *range(position)]  # no two begin alike
        out = {other: sends[members[other]] for other in others if members[other] in sends}
        self.wire.trade(out, {members.index(worker): data for worker, data in receives.items()})
        self._count(start, [t.nbytes for t in out.values()], [t.nbytes for t in receives.values()])

    def _count(self, start: float, sent: list[int], received: list[int]) -> None:
        self.waited += perf_counter() - start
        self.sent += sum(sent) + _HEADER_BYTES * (2 * len(sent) + len(received))
        self.received += sum(received) + _HEADER_BYTES * (2 * len(received) + len(sent))
