"""When a checkpoint is due, and whether all its sections have been written.

The launcher makes it one of the run's, on the event `saved`.
"""

import msgspec

from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import Cursor, RecoverySettings, Save, Saved

_THRIFT = 30  # times as long is trained as was stood still
_LONGEST = 3600.0  # seconds, to which thrift may stretch the interval
_FREE = 10.0  # seconds for which the run may stand still for new scores before thrift applies
_LITTLE = 60.0  # seconds of work that are not worth a second checkpoint at the end


class Saving:
    def __init__(self, recovery: RecoverySettings, out: Outbox) -> None:
        self.enabled = bool(recovery.seconds or recovery.steps)
        self.writers: set[int] = set()  # that have yet to finish their sections
        self.awaited = False  # the run is not to go on until they have
        self._recovery = recovery
        self._out = out
        self._seconds = recovery.seconds
        self._drained_at: float | None = None  # when the last piece before a pause ended
        self._asked = False
        self._score = False  # a score has changed that no checkpoint has
        self._score_from = -_THRIFT * _FREE  # when the run can afford a checkpoint for one
        self._begun_at = 0.0
        self._since: float | None = None  # the first pass, or the end of the last attempt
        self._steps = recovery.cursor.steps if recovery.cursor else 0
        self._attempts = 0
        self._cursor: Cursor | None = None  # of the attempt that can still succeed
        self._needed: set[int] = set()
        self._files: dict[str, str] = {}
        self._failure: str | None = None

    @property
    def busy(self) -> bool:
        return self._asked or bool(self.writers)

    @property
    def much_at_stake(self) -> bool:
        return self._since is not None and self._out.now - self._since > _LITTLE

    def ask(self) -> None:
        """Have one made as soon as can be."""
        self._asked = self.enabled

    def ask_for_score(self) -> None:
        """The script has probably saved its best model, and a resume must not forget that score."""
        self._score = self.enabled

    def opened(self) -> None:
        """A pass begins, or goes on after a pause."""
        self._drained_at = None
        if self.awaited:
            self._score_from += _THRIFT * (self._out.now - self._begun_at)
            self.awaited = False
        if self._since is None:
            self._since = self._out.now

    def drained(self) -> None:
        """No piece is out. The run stands still from the first such call until `opened`."""
        if self._drained_at is None:
            self._drained_at = self._out.now

    def due(self, steps: int) -> bool:
        seconds, every = self._seconds, self._recovery.steps
        if self._asked or (every and steps // every > self._steps // every):
            return True
        if self._score and self._out.now >= self._score_from:
            return True
        waited = 0.0 if self._since is None else self._out.now - self._since
        return bool(seconds and waited >= seconds and steps != self._steps and not self.writers)

    def begin(
        self, cursor: Cursor, state_source: int, workers: list[int], servers: list[int]
    ) -> None:
        recovery = self._recovery
        if recovery.thrifty and recovery.seconds and self._drained_at is not None:
            stood = self._out.now - self._drained_at
            self._seconds = max(recovery.seconds, min(_THRIFT * stood, _LONGEST))
        self._drained_at = None
        self.awaited, self._score, self._begun_at = self._score, False, self._out.now
        self._attempts += 1
        self._asked, self._steps, self._cursor = False, cursor.steps, cursor
        self._files, self._failure = {}, None
        self.writers, self._needed = {*workers, *servers}, {state_source, *servers}
        for address in [*workers, *servers]:
            self._out.send(address, Save(str(self._attempts), state_source))

    def hear(self, sender: int, saved: Saved) -> None:
        if sender in self.writers and saved.token == str(self._attempts):
            self._files |= saved.files
            self._failure = self._failure or saved.failure
            self._finished(sender)

    def lose(self, address: int) -> None:
        """A checkpoint can do without what only a lost worker had, as the run does."""
        if address in self.writers:
            if address in self._needed:
                self._cursor, self._asked = None, True
            self._finished(address)

    def _finished(self, address: int) -> None:
        self.writers.remove(address)
        if self.writers:
            return
        self._since, token = self._out.now, str(self._attempts)
        if self._cursor and not self._failure:
            cursor = msgspec.to_builtins(self._cursor, str_keys=True)
            self._out.record("saved", token=token, files=self._files, cursor=cursor)
        else:
            self._out.record("unsaved", token=token, reason=self._failure)
