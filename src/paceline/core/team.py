"""Who is in the run, who leads it, and what each worker has done."""

from dataclasses import dataclass


@dataclass
class Member:
    samples: int = 0
    busy: float = 0.0
    waited: float = 0.0
    strikes: int = 0  # non-finite contributions in a row
    attends: bool = False
    lost: str | None = None


class Team:
    def __init__(self, workers: int) -> None:
        self.members = {rank: Member() for rank in range(workers)}
        self.live = dict(self.members)
        self.main: int | None = 0

    def admit(self) -> int:
        """Add a worker, and return its rank."""
        rank = len(self.members)
        self.members[rank] = self.live[rank] = Member()
        return rank

    def lose(self, rank: int, reason: str) -> None:
        self.live.pop(rank).lost = reason
        if self.main == rank:
            self.main = None

    def elect(self) -> int:
        """Return the main worker, naming a successor if there is none. Only between passes."""
        if self.main is None:
            self.main = min(self.live)
        return self.main
