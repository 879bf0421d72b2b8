"""Measures the step and the links, and takes the mildest method that keeps the workers busy.

In that order those are `sync`, `delayed` with 8 and 4 bits, and `streaming-diloco` with as few
steps as will do. `docs/auto.md` has the trials behind the constants.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median

from paceline.strategies.background import (
    LONGEST_DELAY,
    AveragingPlan,
    Background,
    Chooser,
    Timings,
    Workload,
)
from paceline.strategies.streaming_diloco import StreamingDiLoCo

# The part of a step that `sync` may spend on the exchange. The others take more steps to a loss.
_LEAVE_SYNC, _RETURN_TO_SYNC = 0.3, 0.15
_NEGLIGIBLE = 0.01  # seconds. An exchange takes up to that on a busy machine with a perfect link
_HIDDEN = 0.4  # of a step, during which gradients are already leaving
_LOAD = 0.85  # of a link's bandwidth that is planned for
_MOST_STEPS, _MOST_STEPS_AT_4_BITS = 512, 8
_STALLED, _BADLY_STALLED = 0.05, 0.5  # of a step
_FEWEST, _SHORTEST = 6, 0.5  # batches and seconds of evidence
_MILDER = 0.8  # a plan is given up for one whose lag is less than this part of its own
_MORE_MARGIN, _LESS_MARGIN, _MOST_MARGIN = 1.2, 0.98, 4.0


@dataclass(frozen=True, kw_only=True)
class Auto(Background):
    """Exact `sync` on a fast link, and otherwise the mildest method that hides the link."""

    name = "auto"
    use = "the machines may be far apart, and you do not want to choose"

    def _chooser(self) -> Chooser:
        return MeasuringChooser()


def wait_under_sync(step: float, latency: float, bandwidth: float, load: Workload) -> float:
    """`latency` and `bandwidth` are those of a whole exchange, in seconds and bytes of payload."""
    return latency / 2 + max(0.0, load.dense / bandwidth - _HIDDEN * step)


def plan_for(step: float, latency: float, bandwidth: float, load: Workload) -> AveragingPlan:
    """The mildest under which no worker waits."""

    def seconds(bits: int) -> float:
        return load.entries * (bits + 1 / 8) / 8 / bandwidth

    def steps(bits: int) -> int:
        return max(1, math.ceil(seconds(bits) / (1 + load.relayed) / (_LOAD * step)))

    bits = 8 if steps(8) == 1 else 4 if steps(4) <= _MOST_STEPS_AT_4_BITS else 2
    fragments = min(steps(bits), _MOST_STEPS)
    delay = math.ceil((latency + seconds(bits) / fragments) / step + 0.2)
    return StreamingDiLoCo(steps=fragments, delay=min(delay, LONGEST_DELAY), bits=bits)._plan


def flags_for(plan: AveragingPlan | None) -> str:
    if plan is None:
        return "--strategy sync"
    method = "delayed:" if plan.steps == 1 else f"streaming-diloco:steps={plan.steps},"
    return f"--strategy {method}delay={plan.delay},bits={plan.bits}"


class MeasuringChooser(Chooser):
    """A worker that is ahead of the others also waits for them. So the link is judged by the worker
    that has waited least, and has seen the quickest exchanges."""

    measures = True

    def __init__(self) -> None:
        self._said: tuple[AveragingPlan | None] | None = None
        self.forget()

    def forget(self) -> None:
        self.plan = None
        self._evidence: list[Timings] = []  # by worker, since the last judgement
        self._step = self._latency = self._bandwidth = self._sync_wait = 0.0
        self._margin = 1.0  # by which exchanges have taken longer than their measures explain
        self._unsettled = 0  # batches whose waits may still be those of an earlier plan
        self._calm = False  # the last judgement has changed nothing

    def observe(self, timings: list[Timings], load: Workload) -> None:
        if not load.far:
            self.plan, self._step, self._calm = None, 0.0, True
        elif all(each.latency and each.work for each in timings):
            self._begin(timings, load)
        elif self._bandwidth:
            self._collect(timings)
            self._judge(load)

    def news(self, closing: bool) -> str | None:
        plan, said = self.plan, self._said
        if not (self._calm or (closing and self._step)) or (said and _alike(said[0], plan)):
            return None
        self._said = (plan,)
        why = "the workers are on one machine"
        if self._step:
            why = (
                f"a step computes for {_ms(self._step)}, and its exact exchange "
                f"{'would add' if plan else 'adds'} {_ms(self._sync_wait)}"
            )
        return f"auto has {'changed to' if said else 'chosen'} {flags_for(plan)}, since {why}"

    def _begin(self, timings: list[Timings], load: Workload) -> None:
        """The links have just been timed. A first step is slow, which errs towards `sync`."""
        self._step = max(median(each.work) for each in timings)
        self._latency = median(each.latency for each in timings)
        self._bandwidth, self._margin = median(map(_bandwidth, timings)), 1.0
        self._sync_wait = wait_under_sync(self._step, self._latency, self._bandwidth, load)
        self._adopt(self._proposal(load) if self._is_slow(_LEAVE_SYNC) else None)

    def _collect(self, timings: list[Timings]) -> None:
        if len(timings) != len(self._evidence):
            self._evidence = [Timings() for _ in timings]
        for kept, new in zip(self._evidence, timings, strict=True):
            kept.work += new.work
            kept.waits += new.waits
            kept.payload += new.payload
            kept.transfer += new.transfer

    def _judge(self, load: Workload) -> None:
        evidence, plan = self._evidence, self.plan
        if (count := min(len(each.work) for each in evidence)) < self._unsettled + 2:
            return
        step = max(median(each.work) for each in evidence)
        typical = fmean if plan else median
        wait = min(typical(each.waits[self._unsettled :]) for each in evidence)
        enough = count >= self._unsettled + _FEWEST and count * (step + wait) >= _SHORTEST
        if not (enough or (plan and wait > _BADLY_STALLED * step)):
            return
        self._step, self._evidence, self._unsettled, self._calm = step, [], 0, True
        if plan:
            measured = [_bandwidth(each) for each in evidence if each.payload]
            self._bandwidth = max(measured, default=self._bandwidth)
            self._sync_wait = wait_under_sync(step, self._latency, self._bandwidth, load)
            self._revise(plan, wait > _STALLED * step, load)
            return
        self._sync_wait = wait
        if self._is_slow(_LEAVE_SYNC):
            self._bandwidth = min(self._bandwidth, load.dense / max(wait - self._latency, 1e-6))
            self._adopt(self._proposal(load))

    def _revise(self, plan: AveragingPlan, stalled: bool, load: Workload) -> None:
        proposal = self._proposal(load)
        if stalled:
            while _is_within(proposal, plan) and self._margin < _MOST_MARGIN:
                self._margin *= _MORE_MARGIN
                proposal = self._proposal(load)
            self._adopt(proposal)
            return
        self._margin = max(1.0, self._margin * _LESS_MARGIN)
        if not self._is_slow(_RETURN_TO_SYNC / self._margin):
            self._adopt(None)
        elif _lag(proposal) < _MILDER * _lag(plan):
            self._adopt(proposal)

    def _is_slow(self, part: float) -> bool:
        return self._sync_wait > part * max(self._step, _NEGLIGIBLE / _LEAVE_SYNC)

    def _proposal(self, load: Workload) -> AveragingPlan:
        margin = self._margin
        return plan_for(self._step, self._latency * margin, self._bandwidth / margin, load)

    def _adopt(self, plan: AveragingPlan | None) -> None:
        if plan != self.plan:
            self._calm, self._unsettled = False, 2 * self.plan.delay if self.plan else 0
        self.plan, self._evidence = plan, []


def _bandwidth(timings: Timings) -> float:
    return timings.payload / max(timings.transfer, 1e-6)


def _lag(plan: AveragingPlan) -> float:
    """The batches for which a worker's step is its own, on average."""
    return plan.delay + plan.steps / 2


def _is_within(proposal: AveragingPlan, plan: AveragingPlan) -> bool:
    """Whether it would hide no more of the link."""
    fewer_bytes = proposal.bits * plan.steps < plan.bits * proposal.steps
    return proposal.delay <= plan.delay and not fewer_bytes


def _alike(one: AveragingPlan | None, other: AveragingPlan | None) -> bool:
    if one is None or other is None:
        return one is other
    return 2 / 3 < _lag(one) / _lag(other) < 3 / 2


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
