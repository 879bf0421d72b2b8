"""Who is in the run, who leads it, and what each worker has done."""

from dataclasses import dataclass

from paceline.coordinator.limits import Limits
from paceline.coordinator.messages import Obstacle

LATE = "it has held the others up for"


@dataclass
class Member:
    samples: int = 0
    busy: float = 0.0
    waited: float = 0.0
    strikes: int = 0  # non-finite contributions in a row
    attends: bool = False
    lost: str | None = None
    joined: int = 0  # 0 for a founder, and higher for each later arrival
    earlier: int = -1  # its samples before that arrival
    life: int = 0
    ahead: int = 0  # inner steps that it is to be granted before it needs them


class Team:
    def __init__(self, workers: int) -> None:
        self.members = {rank: Member() for rank in range(workers)}
        self.live = dict(self.members)
        self.founders = workers
        self.main: int | None = 0
        self.hosts: dict[int, str] = {}  # of every process that has said, by address
        self.pinned: dict[int, Obstacle] = {}  # workers that must not be set aside
        self.away: dict[int, bool] = {}  # whether each is on another machine than the head
        self.limits = Limits()
        self._heir: int | None = None
        self._joined = 0

    def admit(self, rank: int, life: int = 0) -> None:
        """Add a worker, which may have been a member before."""
        self._joined += 1
        self.limits.admit(rank)
        member = self.members.setdefault(rank, Member())
        member.lost, member.strikes, member.joined, member.life = None, 0, self._joined, life
        member.ahead, member.earlier = 0, member.samples
        later = [other for other in self.live if other > rank]
        self.live[rank] = member
        for other in later:  # it is kept in the order of the ranks
            self.live[other] = self.live.pop(other)

    def lose(self, rank: int, reason: str) -> None:
        self.live.pop(rank).lost = reason
        if self.main == rank or (self.main is None and self._heir == rank):
            self.main, self._heir = None, min(self.live, key=self._precedence, default=None)

    def is_late(self, rank: int) -> bool:
        """Whether it is out of the run for having been late, as in `coordinator.grace`."""
        return rank in self.members and (self.members[rank].lost or "").startswith(LATE)

    def choose_first_main(self) -> int:
        """When all founders have said where they are."""
        self.main = min(self.live, key=self._precedence)
        return self.main

    def elect(self) -> int:
        """Return the main worker, naming a successor if there is none."""
        self.main = self.state_source()
        return self.main

    def state_source(self) -> int:
        """The main worker or its successor, who is chosen at the loss and stays the same."""
        if self.main is not None:
            return self.main
        return self._heir if self._heir in self.live else min(self.live, key=self._precedence)

    def _precedence(self, rank: int) -> tuple[bool, int]:
        """The head's workers come first, since what they save is where the user is, and then those
        that have served longest. A joiner may lack the weights until it has trained."""
        member = self.live[rank]
        return self.away.get(rank, False) or member.samples <= member.earlier, member.joined
