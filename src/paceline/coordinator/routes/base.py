"""The plain route, on which the coordinator talks straight to workers."""

from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Discard, Grant, Message, Site, Term, Update
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import Formed
from paceline.coordinator.team import Team


class Route:
    """As it stands, the route of a lone worker that applies its own updates."""

    durable = False
    """Whether a staged contribution outlives its worker."""

    broken = False
    """Whether a window must stop at once, so that its group can be formed again."""

    spmd = False
    """Whether every worker runs the loop's body for each batch of this pass."""

    def __init__(self, team: Team, out: Outbox) -> None:
        self._team = team
        self._out = out

    @property
    def blocked_by(self) -> list[int]:
        """Workers that the route needs an answer from before anything may be lent or committed."""
        return []

    @property
    def join_generation(self) -> int | None:
        """None while nobody can come in by a live join. It must not change under a joiner."""
        return 0

    def open(self) -> None:
        """A pass begins."""

    def reopen(self) -> None:
        """It goes on after a pause."""
        self.open()

    def receive(self, sender: int, message: Message) -> Contribution | None:
        """Take a message of the exchange. Return a contribution once it has arrived whole."""
        return message if isinstance(message, Contribution) else None

    @property
    def root(self) -> int | None:
        """As in `Reduce`."""
        return None

    def window_terms(self) -> tuple[list[int], float, bool, int | None] | None:
        """If workers could make updates by themselves now: those fields of `WindowTerms` that
        follow from the exchange."""
        return None

    def begin_spmd(self) -> bool:
        """Between two rounds. Returns whether SPMD windows follow, unlike in a simulation."""
        return False

    def enter_window(self) -> None:
        raise NotImplementedError

    def leave_window(self, progressed: bool) -> None:
        """Unless it has `progressed`, the next window waits for an update that is led."""
        raise NotImplementedError

    def prepare(self, buffer: list[Staged]) -> bool:
        """Whether the buffer can be committed now. If not, set going whatever it waits for."""
        return True

    def commit(self, update: Update, buffer: list[Staged]) -> None:
        self._broadcast(update)

    def finish(self) -> bool:
        """Whether a pass with nothing left to commit can close. If not, set going what it needs."""
        return True

    def discard(self) -> None:
        """The buffer will never be committed."""
        self._broadcast(Discard())

    def fold(self, term: Term) -> None:
        """A worker with a staged contribution is about to make another."""

    def grant(self, worker: int, grant: Grant, lag: float) -> None:
        """`lag` is how stale contributions have been of late."""
        self._out.send(worker, grant)

    def admit(self, worker: int, site: Site) -> None:
        """A worker is about to join. Raises `RunFailed` if it cannot."""

    def step_in(self, worker: int) -> None:
        """It has joined while the others train, and is about to get a grant."""

    def lose(self, worker: int) -> None:
        """A worker has been lost."""

    def cut_off(self, sender: int, formed: Formed) -> dict[int, str]:
        """The workers that must go so that the rest can reach each other, and why."""
        return {}

    def lose_server(self, server: int) -> list[Contribution]:
        """A replica has been lost. Return the contributions that were waiting for it alone."""
        return []

    def _broadcast(self, message: Message) -> None:
        for worker in self._team.live:
            self._out.send(worker, message)
