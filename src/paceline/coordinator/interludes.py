"""Why a pass pauses, and what is done meanwhile. `coordinator.pauses` has the order of the
messages."""

from collections.abc import Callable

from paceline.coordinator import messages as m
from paceline.coordinator.agreement import Drift
from paceline.coordinator.door import Door
from paceline.coordinator.fleet import Fleet
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import (
    Bequest,
    Bookmark,
    Halt,
    Notice,
    Pause,
    Paused,
    Recovery,
    Saved,
    SaveSoon,
    Weights,
)
from paceline.coordinator.saving import Saving
from paceline.coordinator.team import Team
from paceline.coordinator.tutoring import Tutoring

Heard = Paused | Saved | SaveSoon | Weights | Notice | Bequest | Halt | Tutoring


class Interludes:
    def __init__(
        self, team: Team, fleet: Fleet, door: Door, recovery: Recovery, out: Outbox
    ) -> None:
        self.saving = Saving(recovery, out)
        self.drift = Drift(team, out)
        self.door = door
        self.halt: str | None = None  # why the run is to end after a checkpoint
        self.leavers: set[int] = set()
        self.least = recovery.min_workers
        self.missing: set[int] = set()  # yet to pause
        self.bequest: tuple[int, Bequest] | None = None  # the latest of this pass, and its sender
        self._owed: Bequest | None = None  # that of a worker that has since been lost
        self._team = team
        self._fleet = fleet
        self._out = out
        self._servers_asked = False
        self._held = False  # for want of workers

    @property
    def short(self) -> bool:
        return len(self._team.live) < self.least

    @property
    def urgent(self) -> bool:
        """Whether a pause is worth cutting a round of local steps short."""
        return bool(self.halt or self.leavers) or self.short

    def wanted(self, steps: int) -> bool:
        joiners = bool(self.door.knocks or self._fleet.newcomers)
        return self.saving.due(steps) or joiners or self.drift.due or self.urgent

    def find_tutors(self) -> None:
        """Between two updates."""
        if self.door.tutors.waiting and not self.short:
            self.door.tutors.assign(self._team.scribe())

    def hear(self, sender: int, message: Heard) -> None:
        match message:
            case Paused():
                self.missing.discard(sender)
            case Saved():
                self.saving.hear(sender, message)
            case SaveSoon(score=True):
                self.saving.ask_for_score()
            case SaveSoon():
                self.saving.ask()
            case Weights():
                self.drift.take(sender, message)
            case Tutoring():
                self.door.tutors.hear(sender, message)
            case Notice():
                self.leavers.add(sender)
                self.saving.ask()
            case Bequest():
                self.bequest = sender, message
            case Halt() if not self.halt:
                self.halt = message.reason
                self.saving.ask()

    def bequeath(self) -> None:
        """While all workers wait, in an interlude or after a pass."""
        for heir in sorted(self._team.live) if self._owed else ():
            assert self._owed
            self._out.send(heir, self._owed)
        self._owed = None

    def save(self, bookmark: Bookmark, scribe: int) -> None:
        self.saving.begin(bookmark, scribe, list(self._team.live), self._fleet.seniors)

    def lose(self, address: int) -> None:
        if self.bequest and self.bequest[0] == address:
            self._owed, self.bequest = self.bequest[1], None
        self.missing.discard(address)
        self.leavers.discard(address)
        self.saving.lose(address)
        self.door.lose(address)

    def begin(self) -> None:
        self.missing, self._servers_asked, self._held = set(self._team.live), False, False

    def advance(self, steps: int, bookmark: Callable[[], Bookmark], last: bool) -> bool:
        """Do what can be done. True when the pass may go on or, after its `last` batch, end."""
        if not (self.missing or self._servers_asked):
            # Each answer follows all that the server had to say of the pass so far.
            self.missing, self._servers_asked = set(self._fleet.live), True
            self._fleet.digests.clear()
            for server in self._fleet.live:
                self._out.send(server, Pause())
        if self.missing or not (self.halt or self.drift.repair()):
            return False
        team, saving = self._team, self.saving
        self.bequeath()
        if self.short:
            self.door.tutors.waive()
        if self.short and not (last or self._held):
            self._held = True
            saving.ask()
            self._out.remark(
                f"the run waits, with {len(team.live)} of at least {self.least} workers"
            )
        if saving.due(steps):
            if saving.writers:
                return False
            self.save(bookmark(), team.scribe())
        if not self.halt and ((saving.awaited and saving.writers) or not self._fleet.replace()):
            return False
        if self.halt or (last and not self.door.busy):
            return not self.halt
        return self.door.invite(team.scribe(), bookmark) and not self.short

    def waiting_for(self) -> str:
        if self.missing:
            return f"{m.names_of(sorted(self.missing))} to pause"
        if self.drift.asked is not None:
            return f"{m.name_of(self.drift.asked)} to send its weights, as the others' have drifted"
        if joining := [*self._fleet.newcomers, *sorted(self.door.knocks)]:
            return f"{m.names_of(joining)} to take over the run's state"
        if self.short and not self.halt:
            return f"workers to join: {len(self._team.live)} are left, of at least {self.least}"
        return f"{m.names_of(sorted(self.saving.writers))} to write a checkpoint"
