"""Why a pass pauses, and what is done meanwhile. `coordinator.pauses` has the order of the
messages."""

from collections.abc import Callable

from paceline.coordinator import messages as m
from paceline.coordinator.admission import Admission
from paceline.coordinator.agreement import Drift
from paceline.coordinator.catchup import Catchup
from paceline.coordinator.link_costs import SET_ASIDE, LinkCosts
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import (
    Cursor,
    Halt,
    Handoff,
    Notice,
    Pause,
    Paused,
    RecoverySettings,
    Saved,
    SaveSoon,
    Weights,
)
from paceline.coordinator.saving import Saving
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.team import Team

Heard = Paused | Saved | SaveSoon | Weights | Notice | Handoff | Halt | Catchup


class PauseControl:
    def __init__(
        self,
        team: Team,
        server_set: ServerSet,
        admission: Admission,
        recovery: RecoverySettings,
        out: Outbox,
    ) -> None:
        self.saving = Saving(recovery, out)
        self.drift = Drift(team, out)
        self.admission = admission
        self.link_costs = LinkCosts(team)
        self.halt: str | None = None  # why the run is to end after a checkpoint
        self.leavers: set[int] = set()
        self.needed: set[int] = set()  # that have been set aside, and have local data for this pass
        self.least = recovery.min_workers
        self.missing: set[int] = set()  # yet to pause
        self.handoff: tuple[int, Handoff] | None = None  # the latest of this pass, and its sender
        self._owed: Handoff | None = None  # that of a worker that has since been lost
        self._team = team
        self._server_set = server_set
        self._out = out
        self._servers_asked = False
        self._held = False  # for want of workers
        self._spmd = False  # a worker that left after this pause would take its rows along

    @property
    def needed_for_memory(self) -> list[int]:
        """The lost workers whose memory is needed."""
        return self._team.limits.awaited(self._team.live, self._out.now)

    @property
    def short(self) -> bool:
        """Workers that have been set aside count, also on their way back."""
        if not self.needed.isdisjoint(self.admission.hellos) or self.needed_for_memory:
            return True
        if len(self._team.live) >= self.least:
            return False
        aside = [w for w in self._team.members.values() if w.lost == SET_ASIDE]
        return len(self._team.live) + len(aside) < self.least

    @property
    def urgent(self) -> bool:
        """Whether a pause is worth cutting a round of local steps short."""
        return bool(self.halt or self.leavers) or self.short

    def wanted(self, steps: int) -> bool:
        joiners = bool(self.admission.join_requests or self._server_set.newcomers)
        errands = bool(self._owed or self.link_costs.due_at_pause)
        return self.saving.due(steps) or joiners or self.drift.due or self.urgent or errands

    def main_in_pass(self) -> int | None:
        """The main worker or its successor. None while that has yet to get a lost one's `keep=`,
        without which it might save a worse model over the best."""
        return None if self._owed else self._team.elect()

    @property
    def catchup_wanted(self) -> bool:
        return bool(self.admission.catchup_sources.waiting) and not self.short

    def find_catchup_sources(self) -> None:
        """Between two updates."""
        if self.catchup_wanted:
            self.admission.catchup_sources.assign(self._team.state_source())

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
            case Catchup():
                self.admission.catchup_sources.hear(sender, message)
            case Notice():
                self.leavers.add(sender)
                self.saving.ask()
            case Handoff():
                self.handoff = sender, message
            case Halt() if not self.halt:
                self.halt = message.reason
                self.saving.ask()

    def hand_off(self) -> None:
        """While all workers wait, in a pause or after a pass."""
        for heir in sorted(self._team.live) if self._owed else ():
            assert self._owed
            self._out.send(heir, self._owed)
        self._owed = None

    def forget_handoff(self) -> None:
        """A barrier has given all workers one `keep=`, which an older one must not overwrite."""
        self.handoff = self._owed = None

    def save(self, cursor: Cursor, state_source: int) -> None:
        self.saving.begin(cursor, state_source, list(self._team.live), self._server_set.seniors)

    def lose(self, address: int) -> None:
        if self.handoff and self.handoff[0] == address:
            self._owed, self.handoff = self.handoff[1], None
        self.missing.discard(address)
        self.leavers.discard(address)
        self.saving.lose(address)
        self.admission.lose(address)

    def begin(self, spmd: bool) -> None:
        self._spmd = spmd
        self.missing, self._servers_asked, self._held = set(self._team.live), False, False

    def advance(self, steps: int, cursor: Callable[[], Cursor], last: bool) -> bool:
        """Do what can be done. True when the pass may go on or, after its `last` batch, end."""
        if not (self.missing or self._servers_asked):
            # Each answer follows all that the server had to say of the pass so far.
            self.missing, self._servers_asked = set(self._server_set.live), True
            self._server_set.digests.clear()
            for server in self._server_set.live:
                self._out.send(server, Pause())
        if self.missing or not (self.halt or self.drift.repair()):
            return False
        team, saving = self._team, self.saving
        self.hand_off()
        if self.short:
            self.admission.catchup_sources.waive()
        if self.short and not (last or self._held):
            self._held = True
            saving.ask()
            least = max(self.least, len(team.live) + len({*self.needed, *self.needed_for_memory}))
            self._out.remark(f"the run waits, with {len(team.live)} of at least {least} workers")
        if saving.due(steps):
            if saving.writers:
                return False
            self.save(cursor(), team.state_source())
        awaited = saving.awaited or (self.leavers and self._spmd)
        if not self.halt and ((awaited and saving.writers) or not self._server_set.replace()):
            return False
        if self.halt or (last and not self.admission.busy):
            return not self.halt
        return self.admission.invite(team.state_source(), cursor) and not self.short

    def waiting_for(self) -> str:
        if self.missing:
            return f"{m.names_of(sorted(self.missing))} to pause"
        if self.drift.asked is not None:
            return f"{m.name_of(self.drift.asked)} to send its weights, as the others' have drifted"
        if joining := [*self._server_set.newcomers, *sorted(self.admission.join_requests)]:
            return f"{m.names_of(joining)} to take over the run's state"
        if self.needed_for_memory and not self.halt:
            return f"{m.names_of(self.needed_for_memory)} to return, for the batch to fit in memory"
        if self.short and not self.halt:
            return f"workers to join: {len(self._team.live)} are left, of at least {self.least}"
        return f"{m.names_of(sorted(self.saving.writers))} to write a checkpoint"
