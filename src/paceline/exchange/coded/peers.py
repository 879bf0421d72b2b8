"""The collectives of one group, and the count of their bytes.

The count is of all that gloo writes to its sockets. It puts a header on each message, and sender
and receiver each announce the message with another. TCP's and IP's own headers are left out.
"""

from collections.abc import Mapping
from time import perf_counter

import torch
from torch import Tensor

from paceline.exchange.allreduce.executor import message_sizes
from paceline.exchange.allreduce.wire import Wire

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
        if self.wire:
            start, count = perf_counter(), len(self.members)
            position = self.members.index(self.rank)
            others = [(position + hop) % count for hop in range(1, count)]  # no two begin alike
            sends = dict.fromkeys(others, own) if own is not None and len(own) else {}
            receives = {self.members.index(w): data for w, data in theirs.items() if len(data)}
            self.wire.trade(sends, receives)
            self._count(start, [*map(len, sends.values())], [*map(len, receives.values())])
        return theirs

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

    def _count(self, start: float, sent: list[int], received: list[int]) -> None:
        self.waited += perf_counter() - start
        self.sent += sum(sent) + _HEADER_BYTES * (2 * len(sent) + len(received))
        self.received += sum(received) + _HEADER_BYTES * (2 * len(received) + len(sent))
