"""Workers that join a running job. Each comes in by a pause, or else by `live_join`."""

from collections.abc import Callable, Container, Mapping

from paceline.coordinator import messages as m
from paceline.coordinator.barrier import require_same
from paceline.coordinator.catchup import CatchupRequest, CatchupSources
from paceline.coordinator.messages import Blob
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import (
    OVERDUE,
    PREEMPTED,
    Brief,
    Cursor,
    Invite,
    JoinRequest,
    Notice,
)
from paceline.coordinator.routes.base import Route
from paceline.coordinator.watch import Watch
from paceline.errors import RunFailed

_WORD_OF_A_DEATH = 0.5  # seconds


class Admission:
    """Nothing that a joiner does can fail the run: it is only turned away."""

    def __init__(self, watch: Watch, out: Outbox) -> None:
        self.hellos: dict[int, m.Hello] = {}  # of all who are not yet members
        self.join_requests: dict[int, JoinRequest] = {}
        self.invited: set[int] = set()
        self.traits: dict[str, str] = {}  # of the present pass
        self.catchup_sources = CatchupSources(out)
        self.patience = Patience(watch.timeout)
        self._watch = watch
        self._out = out
        self._asked: tuple[int, int, int] | None = None  # who has been, for which joiner and life
        self._parts: dict[int, dict[str, m.Blob]] = {}
        # By joiner and server: when their connection failed, their lives then, and why.
        self._unreached: dict[tuple[int, int], tuple[float, object, str]] = {}

    @property
    def busy(self) -> bool:
        """Whether state is on its way to a joiner. It is of use only in this pause."""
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
            case JoinRequest():
                self.join_requests[joiner] = message
                # If it was, what it had from its catch-up source was no use.
                self.invited.discard(joiner)
                self.patience.excuse(joiner)
            case CatchupRequest():
                self.catchup_sources.enrol(joiner, self.hellos[joiner].life, message)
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

    def invite(self, state_source: int, cursor: Callable[[], Cursor]) -> bool:
        """Get each joiner its state. True once all are in."""
        for joiner, join_request in self.join_requests.items():
            if joiner in self._parts:
                self.invited.add(joiner)
                invite = Invite(cursor(), self._parts.pop(joiner))
                self.patience.invite(joiner, invite)
                self._out.send(joiner, invite)
            elif joiner not in self.invited and self._asked is None:
                self._asked = state_source, joiner, self.hellos[joiner].life
                brief = Brief(join_request.frozen, join_request.by_catchup, join_request.endpoint)
                self._out.send(state_source, brief)
                if join_request.trouble:
                    text = f"worker {joiner} takes the whole state while the others wait"
                    self._out.remark(f"{text}: {join_request.trouble}")
        return not (self.join_requests or self._asked)

    def take(self, sender: int, shared: m.Parts) -> None:
        if not (self._asked and self._asked[0] == sender):
            return
        (_, joiner, life), self._asked = self._asked, None
        if joiner in self.join_requests and self.hellos[joiner].life == life:
            self._parts[joiner] = shared.parts

    def lose(self, member: int) -> None:
        self.catchup_sources.lose(member)
        if self._asked and self._asked[0] == member:
            self._asked = None

    def cannot_reach(self, joiner: int, server: int, lives: Mapping[int, int], why: str) -> None:
        """The server may have died, and word of that may be just behind this."""
        self._unreached[joiner, server] = self._out.now, (lives.get(joiner), lives.get(server)), why

    def unreached(
        self, now: float, lives: Mapping[int, int], servers: Container[int]
    ) -> dict[int, str]:
        """A joiner never pushes out a server. It goes itself if that has outlived its report."""
        leavers = {}
        for (joiner, server), (since, then, why) in list(self._unreached.items()):
            if now - since >= _WORD_OF_A_DEATH:
                del self._unreached[joiner, server]
                if then == (lives.get(joiner), lives.get(server)) and server in servers:
                    leavers[joiner] = f"it cannot reach {m.name_of(server)} ({why})"
        return leavers

    def turn_away(self, joiner: int, reason: str) -> None:
        self._forget(joiner)
        self._watch.forget(joiner)
        self._out.record("refused", worker=joiner, reason=reason)
        self._out.remark(text := f"worker {joiner} could not join: {reason}")
        self._out.send(joiner, m.Dismiss(text))

    def _forget(self, joiner: int) -> None:
        self.invited.discard(joiner)
        self.catchup_sources.forget(joiner)
        self.patience.excuse(joiner)
        for table in (self.hellos, self.join_requests, self._parts):
            table.pop(joiner, None)


_TIMEOUTS = 4
_SLOWER = 2  # times as long as anything has taken before
_LEAST_RATE = 125_000  # bytes a second


class Patience:
    """How long a pause waits for a joiner that it has invited.

    Heartbeats come from a thread, so they do not show that a script moves. A member may take any
    time, since the run needs it. A joiner is not needed, and all stand still for it. The clock
    stands still while the coordinator does, which is no joiner's fault.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._ticked = self._clock = 0.0
        self._gap = self._longest = self._gaps = 0.0  # seconds between passes
        self._first_steps: int | None = None
        self._step = 0.0  # the mean seconds of one
        self._came: dict[int, float] = {}  # by joiner: when it was greeted
        self._limits: dict[int, tuple[float, float]] = {}  # by joiner: since when, and how long

    def greet(self, joiner: int) -> None:
        self._came[joiner] = self._clock

    def invite(self, joiner: int, invite: Invite) -> None:
        """It has yet to receive that, end any replay, and run the code before each loop so far, and
        compute a spare batch in each."""
        loops = 1 + sum(invite.cursor.place[:1])
        script = min(self._gaps, loops * self._longest) + loops * self._step
        so_far = self._clock - self._came.get(joiner, self._clock)
        transfer = sum(map(_size, invite.parts.values())) / _LEAST_RATE
        seconds = _TIMEOUTS * self._timeout + _SLOWER * (script + so_far) + transfer
        self._limits[joiner] = self._clock, seconds

    def excuse(self, joiner: int) -> None:
        self._limits.pop(joiner, None)

    def tick(self, now: float, between_passes: bool, steps: int) -> dict[int, str]:
        """The joiners that must go, and why."""
        passed, self._ticked = min(now - self._ticked, self._timeout / 2), now
        self._clock += passed
        self._gap = self._gap + passed if between_passes else 0.0
        self._gaps += passed * between_passes
        self._longest = max(self._longest, self._gap)
        if steps and self._first_steps is None:
            self._first_steps = steps - 1
        self._step = (self._clock - self._gaps) / max(1, steps - (self._first_steps or 0))
        return {
            joiner: f"{OVERDUE} in {seconds:.0f} s. If it is only slow, raise --timeout"
            for joiner, (since, seconds) in self._limits.items()
            if self._clock - since > seconds
        }


def _size(blob: Blob) -> int:
    return sum(map(len, blob))
