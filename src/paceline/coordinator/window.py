"""The coordinator's side of a window, in which workers make updates without waiting for it.

It plans rounds ahead, and enters them in the log as it hears of them. An update counts as committed
only once the next has been reported too, or the window has ended: its reporter may be the only
worker to have made it, and may die.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from paceline.coordinator.messages import Contribution, Message, Span
from paceline.coordinator.rounds import Recall, RoundHeader, Settle, Stepped, Window, WindowTerms
from paceline.coordinator.run_state import RunState
from paceline.strategies.base import Scene

_LONGEST = 2.0  # seconds of planned work, beyond which a window is not lengthened


class MadeRound(NamedTuple):
    spans: dict[int, Span]
    contributions: list[Contribution]
    began: float
    reported: float


class OpenWindow:
    def __init__(self, run_state: RunState, scene: Scene, terms: WindowTerms) -> None:
        self.rounds: deque[dict[int, Span]] = deque()  # that are not committed
        self.opened_at = run_state.log.version
        self.stopped = False  # by an urgent recall
        # Contributions, ends of loops and losses, which wait until it is known where it ends.
        self.deferred: list[tuple[str, int, Contribution | None]] = []
        self._run_state = run_state
        self._scene = scene
        self._terms: WindowTerms | None = terms  # until they have been sent
        self._members = list(run_state.team.live)
        self._next_batch, self._steps = scene.ledger.next_batch, run_state.log.steps
        self._final = self._recalled = False
        self._reports: dict[int, tuple[list[RoundHeader], float]] = {}  # and when, by version
        self._positions: dict[int, Stepped] = {}  # of the workers that have left
        self._began = run_state.out.now  # when the next round to be committed did
        self._lengthened_at = 0  # the last version that was planned before that

    def extend(self) -> None:
        """Plan more rounds if few are left, or have the workers stop if a pause is wanted."""
        run_state, log = self._run_state, self._run_state.log
        control, scale = run_state.pause_control, run_state.loss_scale
        if self._recalled or self._positions:
            return
        if self.rounds and (control.wanted(log.steps) or control.catchup_wanted):
            self._recalled = True
            self._broadcast(Recall(urgent=False))
        least = run_state.window_length + self._scene.prefetch
        if self._final or (len(self.rounds) > least and not self._recalled):
            return
        self._final, new = self._recalled, []
        while not self._final and len(self.rounds) < least + run_state.window_length:
            steady = not scale or len(self.rounds) < scale.steady
            goes_on = steady and not (control.wanted(self._steps) or control.catchup_wanted)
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
        first = stepped.version - len(stepped.rounds) + 1
        for version, headers in enumerate(stepped.rounds, first):
            if version > self._run_state.log.version:
                self._reports.setdefault(version, (headers, self._run_state.out.now))
                self._lengthen(version, headers)
        if stepped.left and stepped.answers == self.stopped:
            self._positions[worker] = stepped

    @property
    def ended(self) -> bool:
        return self._positions.keys() >= self._run_state.team.live.keys()

    @property
    def awaited(self) -> list[int]:
        """The workers that its end waits for, if it is ending."""
        live = self._run_state.team.live if self._positions or self.stopped else ()
        return [worker for worker in live if worker not in self._positions]

    def made(self) -> Iterator[MadeRound]:
        """The rounds that are now certain. The caller commits each."""
        if self.ended:
            last = self._furthest().version
        else:
            last = max(self._reports, default=0) - (len(self._members) > 1)
        while (version := self._run_state.log.version + 1) <= last and version in self._reports:
            headers, reported = self._reports.pop(version)
            began, self._began = self._began, reported
            made = []
            for position, header in enumerate(headers):
                if header.ready:
                    made.append(contribution := header.ready.contribution)
                    if traffic := self._traffic(version, position):
                        contribution.sent, contribution.received = traffic
            yield MadeRound(self.rounds.popleft(), made, began, reported)

    def settle(self) -> dict[int, bool]:
        """At its end. If the next round has begun, says whether each worker holds its span."""
        furthest, live = self._furthest(), self._run_state.team.live
        for worker in live if self.stopped else ():
            behind = self._positions[worker].version < furthest.version
            settle = Settle(furthest.version, furthest.rounds[-1] if behind else [])
            self._run_state.out.send(worker, settle)
        level = {w: at for w in live if (at := self._positions[w]).version == furthest.version}
        holders = {worker for worker, position in level.items() if position.holding}
        return {worker: worker in holders for worker in self.rounds[0]} if holders else {}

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
            busy = max(header.ready.contribution.busy for header in headers if header.ready)
            if run_state.window_length * max(busy, 1e-3) < _LONGEST / 2:
                run_state.window_length *= 2

    def _broadcast(self, message: Message) -> None:
        for worker in self._run_state.team.live:
            self._run_state.out.send(worker, message)
