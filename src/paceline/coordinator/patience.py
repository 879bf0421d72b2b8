"""How long a pause waits for a joiner that it has invited.

Heartbeats come from a thread, so they do not show that a script moves. A member may take any time,
since the run needs it. A joiner is not needed, and all stand still for it.
"""

from paceline.coordinator.messages import Blob
from paceline.coordinator.pauses import OVERDUE, Invite

_TIMEOUTS = 4
_SLOWER = 2  # times as long as anything has taken before
_LEAST_RATE = 125_000  # bytes a second


class Patience:
    """Its clock stands still while the coordinator does, which is no joiner's fault."""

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
