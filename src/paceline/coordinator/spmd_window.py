"""The coordinator's side of an SPMD window, which `comm.spmd` describes.

Its workers cannot stop in the middle of the loop's body, so it outlasts a loss: the survivors agree
on their last sync point, form a new group, and end the window after the batch in hand.
"""

from msgspec.structs import replace

from paceline.coordinator.ledger import LocalLedger, StreamLedger
from paceline.coordinator.lending import Dispatcher
from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Proceed, Span
from paceline.coordinator.policy import Scene
from paceline.coordinator.rounds import Recall, Settle, Stepped, Window, WindowTerms
from paceline.coordinator.run_state import RunState
from paceline.coordinator.tally import Tally
from paceline.coordinator.window import OpenWindow


class SpmdWindow(OpenWindow):
    def __init__(self, run_state: RunState, scene: Scene, terms: WindowTerms, tally: Tally) -> None:
        terms = replace(terms, spmd=True)
        super().__init__(run_state, scene, terms, tally)
        self._answers: dict[int, Stepped] = {}  # to an urgent recall
        self._regrouping = False
        self._regrouped_at = self.opened_at
        run_state.grace.opened()

    def extend(self) -> None:
        if self._run_state.window_lag:  # or it would end twice for a joiner, with a full exchange
            self._run_state.pause_control.admission.catchup_sources.waive()
        super().extend()

    def stop(self) -> None:
        if not (self.stopped or self._regrouping):
            self.stopped = self._recalled = self._final = True
            self._answers.clear()
            self._broadcast(Window([], True, self._run_state.log.version))
            self._broadcast(Recall(urgent=True))

    def hear(self, worker: int, stepped: Stepped) -> None:
        if stepped.answers:
            self._answers[worker] = stepped
            return
        if stepped.lag:
            self._run_state.window_lag, self._run_state.link_costs.patient = stepped.lag, True
        self._note_rounds(stepped)
        if stepped.left:
            self._positions[worker] = stepped

    def _recover(self) -> None:
        """Take the steps after `stop` that have become possible."""
        run_state, route = self._run_state, self._run_state.route
        if self.stopped and not self.awaited:
            answers = [self._answers[worker] for worker in run_state.team.live]
            furthest = max(answers, key=lambda answer: (answer.serial, answer.version))
            # What only a lost worker has reported may now turn out otherwise.
            self._reports = {v: r for v, r in self._reports.items() if v <= furthest.version}
            self._note_rounds(furthest)
            for worker, answer in zip(run_state.team.live, answers, strict=True):
                headers = furthest.latest if answer.serial < furthest.serial else []
                run_state.out.send(worker, Settle(furthest.serial, headers))
            self.stopped, self._regrouping = False, True
            route.leave_window(progressed=furthest.version > self._regrouped_at)
            self._regrouped_at = furthest.version
        if self._regrouping and not route.blocked_by:
            self._regrouping = False
            route.enter_window()
            main = run_state.pause_control.main_in_pass()
            redo = bool(run_state.team.limits.known) and not self._scene.ledger.local
            self._broadcast(Proceed(main, stopped=False, root=route.root, redo=redo))

    @property
    def ended(self) -> bool:
        return super().ended and not (self.stopped or self._regrouping)

    @property
    def awaited(self) -> list[int]:
        if self.stopped:
            return [worker for worker in self._run_state.team.live if worker not in self._answers]
        return self._run_state.route.blocked_by if self._regrouping else super().awaited

    def settle(self, dispatcher: Dispatcher) -> bool:
        run_state, ledger, end = self._run_state, self._scene.ledger, self._furthest().end
        assert end
        run_state.out.release()
        if end.exhausted and isinstance(ledger, StreamLedger):
            ledger.end_at(ledger.next_batch)
        for span in end.counted:
            self._tally.withdraw(span)
        for later, spans in enumerate(end.moves()):
            targets = ledger.requeue(spans, self._scene.epoch_ends, ledger.next_batch + later)
            self._tally.recount()
            run_state.out.record("requeued", spans=spans, batches=targets)
        if end.exhausted and isinstance(ledger, LocalLedger):
            ledger.supplied.clear()
        if end.overflowed and (scale := run_state.loss_scale):
            scale.scale = end.overflowed  # that batch has counted towards its growth
            scale.overflowed(end.overflowed)
        if end.driven:  # a new group can step the optimizer in parts
            self._scene.spmd = self._scene.must_meet = run_state.route.spmd = False
            run_state.route.broken = True
        dispatcher.wake()
        return False

    def _enter(
        self, spans: dict[int, Span], made: list[Contribution], reported: float
    ) -> list[Staged]:
        if made:
            self._run_state.grace.observe(made, self._run_state.window_lag)
        return super()._enter(spans, made, reported)

    def _traffic(self, version: int, position: int) -> None:
        return None
