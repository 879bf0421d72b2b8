"""The coordinator's side of a window, in which workers make updates without waiting for it.

It plans rounds ahead, and enters them in the log as it hears of them. An update counts as committed
only once the next has been reported too, or the window has ended: its reporter may be the only
worker to have made it, and may die.
"""

from collections import deque
from collections.abc import Iterator
from typing import Self

from paceline.coordinator.ledger import Lease
from paceline.coordinator.lending import Dispatcher
from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Grant, Message, Span
from paceline.coordinator.policy import Scene
from paceline.coordinator.rounds import Recall, RoundHeader, Settle, Stepped, Window, WindowTerms
from paceline.coordinator.run_state import RunState
from paceline.coordinator.tally import Tally

_LONGEST = 2.0  # seconds of planned work, beyond which a window is not lengthened


class OpenWindow:
    def __init__(self, run_state: RunState, scene: Scene, terms: WindowTerms, tally: Tally) -> None:
        self.rounds: deque[dict[int, Span]] = deque()  # that are not committed
        self.opened_at = run_state.log.version
        self.stopped = False  # by an urgent recall
        # Contributions, ends of loops and losses, which wait until it is known where it ends.
        self.deferred: list[tuple[str, int, Contribution | None]] = []
        self._run_state = run_state
        self._scene = scene
        self._tally = tally
        self._terms: WindowTerms | None = terms  # until they have been sent
        self._caution = terms.start.caution
        self._members = list(run_state.team.live)
        self._next_batch, self._steps = scene.ledger.next_batch, run_state.log.steps
        self._final = self._recalled = False
        self._reports: dict[int, tuple[list[RoundHeader], float]] = {}  # and when, by version
        self._positions: dict[int, Stepped] = {}  # of the workers that have left
        self._began = run_state.out.now  # when the next round to be committed did
        self._lengthened_at = 0  # the last version that was planned before that

    @classmethod
    def open(
        cls, run_state: RunState, scene: Scene, tally: Tally, metrics: dict[str, float]
    ) -> Self | None:
        """If no round is under way, and the workers can make the next ones by themselves."""
        ledger, log = scene.ledger, run_state.log
        busy = ledger.leases or ledger.queued or ledger.drained or log.buffer
        if busy or run_state.pause_control.admission.catchup_sources.copying:
            return None
        if not (exchange := run_state.route.window_terms()):
            return None
        start = Grant(None, log.version, log.steps, metrics, main=scene.main)
        start.must_meet, start.caution = scene.must_meet, run_state.team.limits.caution()
        start.loss_scale = run_state.loss_scale.scale if run_state.loss_scale else None
        indices, weight, overlap, root = exchange
        terms = WindowTerms(
            start, scene.epoch_ends, tally.state(), indices, weight, overlap, scene.prefetch, root
        )
        window = cls(run_state, scene, terms, tally)
        window.extend()
        if not window.rounds:
            return None
        run_state.route.enter_window()
        return window

    def extend(self) -> None:
        """Plan more rounds if few are left, or have the workers stop if a pause is wanted."""
        run_state, log = self._run_state, self._run_state.log
        control, scale = run_state.pause_control, run_state.loss_scale
        if self._recalled or self._positions:
            return
        outdated = self._caution != run_state.team.limits.caution() and not self._scene.spmd
        if self.rounds and (control.wanted(log.steps) or control.catchup_wanted or outdated):
            self._recalled = True
            self._broadcast(Recall(urgent=False))
        least = run_state.window_length + run_state.window_lag + self._scene.prefetch
        if self._final or (len(self.rounds) > least and not self._recalled):
            return
        self._final = self._recalled
        new: list[dict[int, Span]] = []
        while not self._final and len(self.rounds) < least + run_state.window_length:
            steady = not scale or len(self.rounds) < scale.steady
            goes_on = steady and not (control.wanted(self._steps) or control.catchup_wanted)
            goes_on |= bool(self._terms and self._terms.spmd and not new)  # none can be led
            if goes_on and (spans := run_state.policy.plan(self._next_batch, self._scene)):
                self._steps += len({span.batch for span in spans.values()})
                self._next_batch = 1 + max(span.batch for span in spans.values())
                self.rounds.append(spans)
                new.append(spans)
            else:
                self._final = True
        if self.rounds or not self._terms:
            self._broadcast(Window(new, self._final, log.version, self._terms))
            self._terms = None

    def stop(self) -> None:
        """A worker or a link has been lost, so the present round may never end."""
        if not self.stopped:
            self.stopped = self._recalled = True
            self._positions.clear()
            self._broadcast(Recall(urgent=True))

    def hear(self, worker: int, stepped: Stepped) -> None:
        self._note_rounds(stepped)
        if stepped.left and stepped.answers == self.stopped:
            self._positions[worker] = stepped

    def _recover(self) -> None:
        """For a window that outlasts a loss."""

    def _note_rounds(self, stepped: Stepped) -> None:
        first = stepped.version - len(stepped.rounds) + 1
        for version, headers in enumerate(stepped.rounds, first):
            if version > self._run_state.log.version:
                self._reports.setdefault(version, (headers, self._run_state.out.now))
                self._lengthen(version, headers)

    @property
    def ended(self) -> bool:
        return self._positions.keys() >= self._run_state.team.live.keys()

    @property
    def ending(self) -> bool:
        """Whether some worker has left it."""
        return bool(self._positions)

    @property
    def awaited(self) -> list[int]:
        """The workers that its end waits for, if it is ending."""
        live = self._run_state.team.live if self._positions or self.stopped else ()
        return [worker for worker in live if worker not in self._positions]

    def made(self) -> Iterator[list[Staged]]:
        """The rounds that are now certain. The caller stages and commits each."""
        if self._run_state.route.broken:
            self.stop()
        self._recover()
        if self.ended:
            last = self._furthest().version
        else:
            last = max(self._reports, default=0) - (len(self._members) > 1)
        while (version := self._run_state.log.version + 1) <= last and version in self._reports:
            headers, reported = self._reports.pop(version)
            made = []
            for position, header in enumerate(headers):
                if header.ready:
                    made.append(contribution := header.ready.contribution)
                    if traffic := self._traffic(version, position):
                        contribution.sent, contribution.received = traffic
            yield self._enter(self.rounds.popleft(), made, reported)

    def settle(self, dispatcher: Dispatcher) -> bool:
        """At its end. Returns whether the next round has begun, which is then a led one."""
        furthest, live = self._furthest(), self._run_state.team.live
        for worker in live if self.stopped else ():
            behind = self._positions[worker].version < furthest.version
            settle = Settle(furthest.version, furthest.rounds[-1] if behind else [])
            self._run_state.out.send(worker, settle)
        level = {w: at for w in live if (at := self._positions[w]).version == furthest.version}
        holders = {worker for worker, position in level.items() if position.holding}
        run_state, ledger = self._run_state, self._scene.ledger
        for worker, span in self.rounds[0].items() if holders else ():
            ledger.next_batch = max(ledger.next_batch, span.batch + 1)
            if worker in holders:
                dispatcher.assume(Lease(worker, span, run_state.log.version, run_state.out.now))
            else:
                ledger.reserve(worker, span)
        dispatcher.wake()
        run_state.out.release()
        return bool(holders)

    def _enter(
        self, spans: dict[int, Span], made: list[Contribution], reported: float
    ) -> list[Staged]:
        """Account for a round as if each span had been lent and answered."""
        run_state, ledger, log = self._run_state, self._scene.ledger, self._run_state.log
        began, self._began, answers = self._began, reported, []
        ledger.next_batch = max(ledger.next_batch, *[span.batch + 1 for span in spans.values()])
        for contribution in made:
            worker, span = contribution.worker, spans[contribution.worker]
            ledger.lend(lease := Lease(worker, span, log.version, began))
            ledger.collect(worker)
            run_state.team.members[worker].strikes = 0
            answers.append(log.enter(lease, contribution, min(began + contribution.busy, reported)))
        if made:  # in an SPMD window, all workers that had rows may have been lost
            run_state.link_costs.observe(reported, answers)
            run_state.timesheet.made(made, len(run_state.team.live))
        return answers

    def _furthest(self) -> Stepped:
        positions = [self._positions[worker] for worker in self._run_state.team.live]
        return max(positions, key=lambda position: position.version)

    def _traffic(self, version: int, position: int) -> tuple[int, int] | None:
        if later := self._reports.get(version + 1):
            return later[0][position].traffic
        left = self._positions.get(self._members[position])
        return left.traffic if left and left.version == version else None

    def _lengthen(self, version: int, headers: list[RoundHeader]) -> None:
        """Until the rounds in hand outlast the round trip to the coordinator."""
        run_state = self._run_state
        if version > self._lengthened_at and any(header.starved for header in headers):
            self._lengthened_at = run_state.log.version + len(self.rounds) + 1
            busy = max([h.ready.contribution.busy for h in headers if h.ready], default=0.0)
            if run_state.window_length * max(busy, 1e-3) < _LONGEST / 2:
                run_state.window_length *= 2

    def _broadcast(self, message: Message) -> None:
        for worker in self._run_state.team.live:
            self._run_state.out.send(worker, message)
