"""The route on which the workers of one machine step one set of weights themselves.

    Regroup, Offer, Roster, Formed      when a pass opens
    Roster(empty)                       to a joiner, which has mapped the weights by itself
    Contribution, Update, Applied       for each batch, with its own worker alone

The log only keeps the accounts. No worker waits for another until the pass is over.
"""

from collections.abc import Mapping

from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Message, Site, Update
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import Applied, Formed, Offer, Regroup, Roster
from paceline.coordinator.routes.base import Route
from paceline.coordinator.team import Team
from paceline.errors import RunFailed

_INSTEAD = "The strategies async and easgd:mode=async need no shared memory."


class SharedRoute(Route):
    def __init__(self, team: Team, out: Outbox, sites: Mapping[int, Site], strategy: str) -> None:
        super().__init__(team, out)
        self._strategy = strategy
        self._host = next(iter(sites.values())).host
        for worker, site in sites.items():
            self.admit(worker, site)
        self._refusal = f"{strategy} cannot run"
        self._generation = 0
        self._unformed: set[int] = set()
        self._failed = self._finished = False
        self._stepping: set[int] = set()

    @property
    def blocked_by(self) -> list[int]:
        return sorted(self._unformed)

    @property
    def join_generation(self) -> int | None:
        """Each generation has other memory."""
        return None if self._finished else self._generation

    def open(self) -> None:
        self._failed = self._finished = False
        self._regroup()

    def receive(self, sender: int, message: Message) -> Contribution | None:
        match message:
            case Contribution():
                return message
            case Applied():
                self._stepping.discard(sender)
            case Offer() | Formed() if message.generation != self._generation:
                pass
            case Offer(segment=None):
                raise RunFailed(f"{self._refusal}: {message.failure} {_INSTEAD}")
            case Offer() if message.segment:
                self._broadcast(Roster(self._generation, {sender: message.segment}, False))
            case Formed(sharing_failure=None):
                self._unformed.discard(sender)
            case Formed() if self._failed:
                raise RunFailed(f"{self._refusal}: {message.sharing_failure}. {_INSTEAD}")
            case Formed():  # it may be a death that is not known yet. The dead offer no more
                self._failed = True
                self._regroup()
        return None

    def commit(self, update: Update, buffer: list[Staged]) -> None:
        (term,) = update.terms
        self._stepping.add(term.worker)
        self._out.send(term.worker, update)

    def finish(self) -> bool:
        self._finished = not self._stepping
        return self._finished

    def admit(self, worker: int, site: Site) -> None:
        if site.host != self._host:
            raise RunFailed(f"{self._strategy} needs all its workers on one machine. {_INSTEAD}")

    def step_in(self, worker: int) -> None:
        self._out.send(worker, Roster(self._generation, {}, False))

    def lose(self, worker: int) -> None:
        self._stepping.discard(worker)
        if self._unformed:
            self.open()

    def _regroup(self) -> None:
        self._generation += 1
        self._unformed = set(self._team.live)
        self._broadcast(Regroup(self._generation, [list(self._team.live)], False, False))
