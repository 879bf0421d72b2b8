"""The route on which workers average among themselves. The log only keeps the accounts.

A pass closes once every worker holds the same mean. None takes it up before its last grant, so
after a loss the survivors still have their own models, and begin the mean again.

    Listening, PeerList                 when a pass opens, and when a joiner steps in
    Contribution, Update, Applied       for each push, with its own worker alone
    Gather, Gathered                    when it closes: with the root, and then with the rest

Every worker hears `Gone` for each loss, which ends any wait for that peer.
"""

from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Gone, Message, Update
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import Applied
from paceline.coordinator.routes.base import Route
from paceline.coordinator.team import Team


class Listening(Message):
    """The worker's model for this pass can be read at its endpoint."""

    endpoint: tuple[str, int]


class PeerList(Message):
    endpoints: dict[int, tuple[str, int]]
    passes: int  # that have been opened, this one included
    lives: dict[int, int]


class Gather(Message):
    """The root is to average all models, or another worker to fetch that mean from it."""

    attempt: int
    root: int


class Gathered(Message):
    attempt: int


class GossipRoute(Route):
    def __init__(self, team: Team, out: Outbox) -> None:
        super().__init__(team, out)
        self._endpoints: dict[int, tuple[str, int]] = {}
        self._silent: set[int] = set()  # yet to listen in this pass
        self._entering: set[int] = set()  # the same, but joiners, for whom only the mean waits
        self._mixing: set[int] = set()
        self._passes = 0
        self._attempt = 0
        self._root: int | None = None  # once the mean has been asked for
        self._gathering: set[int] = set()

    @property
    def blocked_by(self) -> list[int]:
        return sorted(self._silent | self._gathering)

    @property
    def join_generation(self) -> int | None:
        return 0 if self._root is None else None

    def open(self) -> None:
        self._silent, self._root = set(self._team.live), None
        self._passes += 1

    def receive(self, sender: int, message: Message) -> Contribution | None:
        match message:
            case Contribution():
                return message
            case Listening():
                self._endpoints[sender] = message.endpoint
                self._heard(sender)
            case Applied():
                self._mixing.discard(sender)
            case Gathered() if message.attempt == self._attempt and sender in self._gathering:
                self._gathering.remove(sender)
                if sender == self._root:
                    self._ask(self._team.live.keys() - {sender}, sender)
        return None

    def commit(self, update: Update, buffer: list[Staged]) -> None:
        (term,) = update.terms
        if update.peer in self._entering:
            update.peer = None
        self._mixing.add(term.worker)
        self._out.send(term.worker, update)

    def finish(self) -> bool:
        if self._root is None and not (self._mixing or self._entering):
            self._attempt += 1
            self._root = min(self._team.live)
            self._ask({self._root}, self._root)
        return self._root is not None and not self._gathering

    def step_in(self, worker: int) -> None:
        (self._silent or self._entering).add(worker)

    def lose(self, worker: int) -> None:
        self._broadcast(Gone(worker, "", self._team.members[worker].life))
        self._entering.discard(worker)
        self._mixing.discard(worker)
        self._heard(worker)
        if self._gathering:
            self._root, self._gathering = None, set()

    def _heard(self, worker: int) -> None:
        if worker in self._silent | self._entering:
            self._silent.discard(worker)
            self._entering.discard(worker)
            if not self._silent:
                known = {w: each for w, each in self._team.live.items() if w not in self._entering}
                endpoints = {rank: self._endpoints[rank] for rank in known}
                lives = {rank: member.life for rank, member in known.items()}
                for rank in known:
                    self._out.send(rank, PeerList(endpoints, self._passes, lives))

    def _ask(self, workers: set[int], root: int) -> None:
        self._gathering = workers
        for worker in sorted(workers):
            self._out.send(worker, Gather(self._attempt, root))
