"""The machines and links of a race, and what a run on them has taken."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from benchmarks import far_hosts
from benchmarks.time_to_loss.pace import Piece


class Setting(NamedTuple):
    """All but `slow` are as they would be with a clock that is not slowed."""

    batch_seconds: float
    speeds: tuple[float, ...]
    rtt: float
    mbit: float
    slow: float
    kill_every: float | None = None

    def hosts(self) -> AbstractContextManager[dict[str, str]]:
        """BBR pauses every ten real seconds, which a slowed clock would make far too often."""
        rtt, mbit = self.rtt * self.slow, self.mbit / self.slow
        return far_hosts.far_hosts(len(self.speeds), rtt, mbit, cubic=True)

    def pace(self, rank: int) -> float:
        return self.batch_seconds * self.slow / self.speeds[rank]


class Outcome(NamedTuple):
    steps: int
    loss: float
    seconds: float
    busy: float
    """The part of the workers' time that was the pace of their pieces."""

    late: float
    """The part of it that was lost because the real arithmetic did not keep the pace."""


def parts_of_time(pieces: Sequence[Piece], seconds: float, workers: int) -> tuple[float, float]:
    """Give `busy` and `late`, for all workers' pieces in so many seconds of the real clock."""
    busy, late = sum(piece.seconds for piece in pieces), sum(piece.late for piece in pieces)
    return busy / (seconds * workers), late / (seconds * workers)
