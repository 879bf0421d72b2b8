"""The order of a run: a barrier, a pass with its pauses, the next barrier, and then the exit."""

from collections.abc import Callable

from paceline.coordinator import messages as m
from paceline.coordinator.barrier import Barrier, require_alike
from paceline.coordinator.blame import Blame
from paceline.coordinator.link_costs import SET_ASIDE, Verdict
from paceline.coordinator.live_join import LiveJoin
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.pauses import (
    DEPARTED,
    Cursor,
    Restore,
)
from paceline.coordinator.run_state import RunState
from paceline.coordinator.set_aside import keep_all, set_aside
from paceline.coordinator.team import Team
from paceline.coordinator.training import Training
from paceline.errors import RunFailed


class Phases:
    """Args:
    lose: drops a worker from the run, for a reason.
    """

    def __init__(
        self,
        team: Team,
        servers: list[int],
        pause_control: PauseControl,
        live_join: LiveJoin,
        out: Outbox,
        lose: Callable[[int, str], None],
    ) -> None:
        self.barrier: Barrier | None = None
        self.training: Training | None = None
        self._trained: Training | None = None  # the last pass before that one that made updates
        self._checking: m.Arrive | None = None  # the pass that begins once the data is compared
        self.ending: m.Ending | None = None  # known once the run has been stopped
        self._saves_at_exit = False
        self.resting: set[int] = set()  # workers that wait for a Rest
        self._leaving: set[int] | None = None  # workers that have been told to leave
        self.finished = False  # a main worker has left with the result
        self.blame = Blame(team, None)
        self._cursor: Cursor | None = None  # to go on from, until the first pass
        self._team, self._servers, self._out, self._lose = team, servers, out, lose
        self._pause_control, self._live_join = pause_control, live_join

    def begin(self, run_state: RunState, cursor: Cursor | None) -> None:
        if cursor:
            run_state.restore(cursor)
        self._cursor, self.barrier = cursor, Barrier(self._team, self._servers, True, self._out)

    def rest(self, worker: int, stop: bool) -> None:
        """The worker's loop has ended."""
        self.ending = "stopped" if stop else self.ending
        self.resting.add(worker)

    def advance(self, run_state: RunState) -> bool:
        """Take every step that has become possible. True once training has finished."""
        training, pause_control = self.training, self._pause_control
        if self._leaving is None and training and training.paused:
            if not (pause_control.missing or pause_control.halt or training.ledger.spent):
                self._set_aside(run_state.link_costs.due_at_pause, run_state)
            if pause_control.advance(run_state.log.steps, training.cursor, training.ledger.spent):
                training.resume()
            elif pause_control.halt and not pause_control.saving.busy:
                raise RunFailed(pause_control.halt)
        elif self.barrier and (training is None or training.over):
            self._wake(self.barrier)
            if self.barrier.complete:
                self._conclude(self.barrier, run_state)
        if self._leaving is None:
            return False
        if self._team.live:
            self._see_off(self._leaving)
        return not (self._team.live or pause_control.saving.writers)

    @property
    def _stopped(self) -> bool:
        return self.ending is not None

    def last_trained(self) -> Training | None:
        return self.training if self.training and self.training.tally.trained else self._trained

    def arrive(self, sender: int, arrival: m.Arrive, barrier: Barrier) -> None:
        leaves = arrival.point == "exit" and not self._stopped
        others_go_on = len(self._team.live) > 1 or barrier.main_arrival
        if (leaves and arrival.unsure and others_go_on) or (
            self._checking and arrival.point != "data"
        ):
            self._lose(sender, DEPARTED)
            return
        barrier.arrive(sender, arrival)
        if leaves:
            self.ending, self._saves_at_exit = arrival.ending, arrival.saves

    def _set_aside(self, verdict: Verdict | None, run_state: RunState) -> None:
        for worker in set_aside(verdict, run_state) if verdict else ():
            self._lose(worker, SET_ASIDE)

    def _wake(self, barrier: Barrier) -> None:
        """Let the main worker run its code between passes, and the others once it is through.

        So if it dies in that code, a successor has yet to run it, and nothing is left out.
        """
        if self.resting:
            main = self._team.elect()
            self._pause_control.hand_off()
            waking = self.resting.copy() if barrier.main_arrival else self.resting & {main}
            self.resting -= waking
            for worker in sorted(waking):
                self._out.send(worker, m.Rest(main, self._stopped))

    def _conclude(self, barrier: Barrier, run_state: RunState) -> None:
        arrivals = barrier.arrivals
        main = self._team.elect()
        point = "exit" if self._stopped else arrivals[main].point
        if self._stopped and (
            starting := [w for w, arrival in arrivals.items() if arrival.point == "pass"]
        ):
            for worker in starting:  # they will come again, at the exit
                barrier.send_back(worker)
                self._out.send(worker, m.Proceed(main, stopped=True))
            return
        require_alike({address: arrival.traits for address, arrival in sorted(arrivals.items())})
        if self._saves_at_exit and self.training and arrivals[main].saves:
            if self._pause_control.saving.writers:
                return
            self._saves_at_exit = False
            self._pause_control.save(self.training.cursor(), main)
        if not barrier.align():
            return
        if point == "exit":
            self.barrier, self._leaving = None, set()
            return
        self.barrier = Barrier(self._team, self._servers, False, self._out)
        self._pause_control.forget_handoff()
        opening = self._checking or barrier.main_arrival or arrivals[main]
        plan = opening.plan
        opens = plan and (plan.sizes or plan.rows) and not (plan.checks_data and point == "pass")
        if opens and run_state.link_costs.postponed:  # all have the main one's state
            self._set_aside(run_state.link_costs.postponed, run_state)
            main = self._team.elect()
        alike = barrier.frozen if point == "join" and len(arrivals) > 1 else None
        for worker in self._team.live:
            self._out.send(worker, m.Proceed(main, stopped=False, frozen=alike))
        if point == "join":
            self.resting = set(self._team.live)
            self._wake(self.barrier)
            return
        assert plan is not None
        if point == "pass":
            self._pause_control.admission.traits = arrivals[main].traits
        self._checking = opening if plan.checks_data and point == "pass" else None
        if not self._checking:
            # A stream's first batch has been read since the pass was planned.
            later = arrivals[main].plan if point == "data" else None
            self._open_pass(later or plan, run_state)

    def _open_pass(self, plan: m.Plan, run_state: RunState) -> None:
        if not plan.closing:
            self._out.record("pass", epoch=plan.epoch)
        if plan.sizes is None and not (plan.rows or plan.closing):
            keep_all(run_state)
        self._trained = self.last_trained()
        for server in self._servers if self._cursor else ():
            self._out.send(server, Restore())
        self.training, self._cursor = Training(plan, run_state, self._cursor), None
        self.blame = Blame(self._team, self.training.ledger)
        run_state.route.open()
        self.training.advance()
        self._live_join.advance(self.training)

    def _see_off(self, leaving: set[int]) -> None:
        """The main worker leaves first, so that another can save the result if it dies."""
        main = self._team.elect()
        for worker in self._team.live if self.finished else [main]:
            if worker not in leaving:
                leaving.add(worker)
                self._out.send(worker, m.Proceed(main, stopped=True))
