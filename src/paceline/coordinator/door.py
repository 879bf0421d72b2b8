"""Workers that join a running job. Each comes in by an interlude, or else by `side_door`."""

from collections.abc import Callable

from paceline.coordinator import messages as m
from paceline.coordinator.meeting import require_same
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.patience import Patience
from paceline.coordinator.pauses import PREEMPTED, Bookmark, Brief, Invite, Knock, Notice
from paceline.coordinator.routes.base import Route
from paceline.coordinator.tutoring import Enrol, Tutors
from paceline.coordinator.watch import Watch
from paceline.errors import RunFailed


class Door:
    """Nothing that a joiner does can fail the run: it is only turned away."""

    def __init__(self, watch: Watch, out: Outbox) -> None:
        self.hellos: dict[int, m.Hello] = {}  # of all who are not yet members
        self.knocks: dict[int, Knock] = {}
        self.invited: set[int] = set()
        self.traits: dict[str, str] = {}  # of the present pass
        self.tutors = Tutors(out)
        self.patience = Patience(watch.timeout)
        self._watch = watch
        self._out = out
        self._asked: tuple[int, int, int] | None = None  # who has been, for which joiner and life
        self._parts: dict[int, dict[str, m.Blob]] = {}

    @property
    def busy(self) -> bool:
        """Whether state is on its way to a joiner. It is of use only in this interlude."""
        return bool(self._asked or self._parts or self.invited)

    def greet(self, joiner: int, traits: dict[str, str], welcome: m.Welcome) -> None:
        try:
            require_same({"the run": traits, m.name_of(joiner): self.hellos[joiner].traits})
        except RunFailed as error:
            self.turn_away(joiner, str(error))
        else:
            self.patience.greet(joiner)
            self._out.send(joiner, welcome)

    def hear(self, joiner: int, message: m.Message, route: Route | None) -> bool:
        """True if the joiner has reached the paused pass, and is to be a member."""
        match message:
            case Knock():
                self.knocks[joiner] = message
                self.invited.discard(joiner)  # if it was, what it had from its tutor was no use
                self.patience.excuse(joiner)
            case Enrol():
                self.tutors.enrol(joiner, self.hellos[joiner].life, message)
            case m.Raised():
                self.turn_away(joiner, f"it raised {message.error}")
            case Notice():
                self.turn_away(joiner, PREEMPTED)
            case m.Arrive() if route and joiner in self.invited:
                try:
                    require_same({"the run": self.traits, m.name_of(joiner): message.traits})
                    route.admit(joiner, self.hellos[joiner].site)
                except RunFailed as error:
                    self.turn_away(joiner, str(error))
                else:
                    self._forget(joiner)
                    return True
        return False

    def invite(self, scribe: int, bookmark: Callable[[], Bookmark]) -> bool:
        """Get each joiner its state. True once all are in."""
        for joiner, knock in self.knocks.items():
            if joiner in self._parts:
                self.invited.add(joiner)
                self._out.send(joiner, invite := Invite(bookmark(), self._parts.pop(joiner)))
                self.patience.invite(joiner, invite)
            elif joiner not in self.invited and self._asked is None:
                self._asked = scribe, joiner, self.hellos[joiner].life
                self._out.send(scribe, Brief(knock.fixed, knock.tutored))
                if knock.trouble:
                    text = f"worker {joiner} takes the whole state while the others wait"
                    self._out.remark(f"{text}: {knock.trouble}")
        return not (self.knocks or self._asked)

    def take(self, sender: int, shared: m.Parts) -> None:
        if self._asked and self._asked[0] == sender:
            (_, joiner, life), self._asked = self._asked, None
            if joiner in self.knocks and self.hellos[joiner].life == life:
                self._parts[joiner] = shared.parts

    def lose(self, member: int) -> None:
        self.tutors.lose(member)
        if self._asked and self._asked[0] == member:
            self._asked = None

    def turn_away(self, joiner: int, reason: str) -> None:
        self._forget(joiner)
        self._watch.forget(joiner)
        self._out.record("refused", worker=joiner, reason=reason)
        self._out.remark(text := f"worker {joiner} could not join: {reason}")
        self._out.send(joiner, m.Dismiss(text))

    def _forget(self, joiner: int) -> None:
        self.invited.discard(joiner)
        self.tutors.forget(joiner)
        self.patience.excuse(joiner)
        for table in (self.hellos, self.knocks, self._parts):
            table.pop(joiner, None)
