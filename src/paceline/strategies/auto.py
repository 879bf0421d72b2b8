"""Measures the step and the links, and takes the mildest method that keeps the workers busy.

In that order those are `sync`, `delayed` with 8 and 4 bits, and `streaming-diloco` with as few
steps as will do. The reasons come from trials of a small transformer on four workers:

- A mean that came two batches late cost no more than one that was waited for, so `auto` never
  takes a codec under `sync`.
- Four bits cost nothing. From about eight steps on, two bits cost less than twice the steps.
- In runs of up to 2,000 steps, an outer step beyond the mean helped only if the script's rate was
  too low, so the default momentum does little but smooth.
- Mixing halved the cost of a long delay at the best rate. At too low a rate `mix=0` did better.
- SparseLoCo lost more than two bits did with as many bytes, in one short trial, and is not offered.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median

from paceline.coordinator.exchange_time import Traffic, allreduce_time, wire_behind
from paceline.strategies.background import (
    LONGEST_DELAY,
    AveragingPlan,
    Background,
    Chooser,
    Exchanges,
    Timings,
    Workload,
    encoded_bytes,
)
from paceline.strategies.base import Via
from paceline.strategies.streaming_diloco import StreamingDiLoCo

# The part of a step that `sync` may spend on the exchange. The others take more steps to a loss.
_LEAVE_SYNC, _RETURN_TO_SYNC = 0.2, 0.1
_NEGLIGIBLE = 0.01  # seconds. An exchange takes up to that on a busy machine with a perfect link
_HIDDEN = 0.4  # of a step, during which gradients are already leaving
_LOAD = 0.85  # of a link's bandwidth that is planned for
AVERAGING = 5e-9  # seconds of a core's arithmetic to send a weight and to merge its mean, about
_MOST_AVERAGING = 0.15  # of a step
_MOST_STEPS, _MOST_STEPS_AT_4_BITS = 512, 8
_LONGEST_PLAIN_LAG = 4.5  # batches, as in `_lag`
_STALLED, _BADLY_STALLED = 0.05, 0.5  # of a step
_HICCUP = 2  # judgements
_FEWEST, _SHORTEST = 6, 0.5  # batches and seconds of evidence
_MILDER = 0.85  # a plan is given up for one whose lag is less than this part of its own
_DOUBT = 0.15  # of a step or the latency, by which an exchange may seem quicker than its link
_HELD = 16  # judgements for which a bandwidth that has proved to be the limit is not raised


@dataclass(frozen=True, kw_only=True)
class Auto(Background):
    """Exact `sync` on a fast link, and otherwise the mildest method that hides the link."""

    name = "auto"
    use = "the machines may be far apart, and you do not want to choose"

    def _chooser(self) -> Chooser:
        return MeasuringChooser(self.via)


def wait_under_sync(step: float, latency: float, bandwidth: float, load: Workload) -> float:
    """`latency` and `bandwidth` are those of a whole exchange, in seconds and bytes of payload."""
    wire = wire_behind(latency, bandwidth, load.hosts)
    time = allreduce_time(Traffic(load.dense), load.hosts, wire, "spmd")
    return time.seconds - min(time.early, _HIDDEN * step)


def plan_for(step: float, latency: float, bandwidth: float, load: Workload) -> AveragingPlan:
    """The mildest under which no worker waits, or spends much of its time on averaging."""
    affordable = _affordable_steps(step, load)

    def seconds(bits: int) -> float:
        return encoded_bytes(load.entries, bits) / bandwidth

    def steps(bits: int) -> int:
        return max(affordable, math.ceil(seconds(bits) / (1 + load.relayed) / (_LOAD * step)))

    def delay(bits: int, fragments: int) -> int:
        batches = (latency + seconds(bits) / fragments) / step
        return min(max(1, math.ceil(batches)), LONGEST_DELAY)

    bits = 8 if steps(8) == 1 else 4
    fragments = steps(bits)
    if delay(bits, fragments) + fragments / 2 > _LONGEST_PLAIN_LAG:  # only rounds allow mixing
        fewest = 1 + delay(4, max(fragments, delay(4, 1)))
        bits = 4 if steps(4) <= max(fewest, affordable, _MOST_STEPS_AT_4_BITS) else 2
        fragments = min(steps(bits), _MOST_STEPS)
        while fragments <= delay(bits, fragments):
            fragments += 1
    return StreamingDiLoCo(steps=fragments, delay=delay(bits, fragments), bits=bits)._plan


def flags_for(plan: AveragingPlan | None) -> str:
    if plan is None:
        return "--strategy sync"
    method = "delayed:" if plan.steps == 1 else f"streaming-diloco:steps={plan.steps},"
    return f"--strategy {method}delay={plan.delay},bits={plan.bits}"


class MeasuringChooser(Chooser):
    """A worker that is ahead of the others also waits for them. So the link is judged by the worker
    that has waited least, and has seen the quickest exchanges."""

    measures = True

    def __init__(self, via: Via | None = None) -> None:
        self._via = via
        self._said: tuple[AveragingPlan | None] | None = None
        self.forget()

    def forget(self) -> None:
        self.plan = None
        self._evidence: list[Timings] = []  # by worker, since the last judgement
        self._step = self._latency = self._bandwidth = self._sync_wait = 0.0
        self._least_latency = 0.0
        self._stalls = 0  # judgements in a row at which workers have waited
        self._held = 0  # as in _HELD, that are left
        self._unsettled = 0  # batches whose waits may still be those of an earlier plan
        self._calm = False  # the last judgement has changed nothing

    def observe(self, timings: list[Timings], load: Workload) -> None:
        if len(load.hosts) == 1:
            self.plan, self._step, self._calm = None, 0.0, True
        elif all(each.latency and each.work for each in timings):
            self._begin(timings, load)
        elif self._bandwidth:
            self._collect(timings)
            self._judge(load)

    def links(self) -> Timings | None:
        probe = round(self._bandwidth) + 1, self._least_latency + 1.0
        return Timings(latency=self._least_latency, exchanges=[probe]) if self.plan else None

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
        flags = flags_for(plan) + f",via={self._via}" * bool(plan and self._via)
        return f"auto has {'changed to' if said else 'chosen'} {flags}, since {why}"

    def _begin(self, timings: list[Timings], load: Workload) -> None:
        """The links have just been timed. A first step is slow, which errs towards `sync`."""
        self._step = max(median(each.work) for each in timings)
        self._latency = self._least_latency = median(each.latency for each in timings)
        self._bandwidth = median(self._speed(*each.exchanges[0]) for each in timings)
        self._sync_wait = wait_under_sync(self._step, self._latency, self._bandwidth, load)
        self._adopt(self._proposal(load) if self._is_slow(_LEAVE_SYNC, load) else None)

    def _collect(self, timings: list[Timings]) -> None:
        if len(timings) != len(self._evidence):
            self._evidence = [Timings() for _ in timings]
        for kept, new in zip(self._evidence, timings, strict=True):
            kept.work += new.work
            kept.waits += new.waits
            kept.exchanges += new.exchanges

    def _judge(self, load: Workload) -> None:
        evidence, plan, skipped = self._evidence, self.plan, self._unsettled
        if (count := min(len(each.work) for each in evidence) - skipped) < 2:
            return
        step = max(_quartile(each.work, 1) for each in evidence)
        typical = fmean if plan else median
        waits = min([each.waits[skipped:] for each in evidence], key=typical)
        wait = typical(waits)
        enough = count >= _FEWEST and count * (step + wait) >= _SHORTEST
        if not (enough or (plan and wait > _BADLY_STALLED * step)):
            return
        self._step, self._evidence, self._unsettled, self._calm = step, [], 0, True
        self._held = max(0, self._held - 1)
        # A hiccup may span two judgements, and a longer delay would cost more than it does.
        self._stalls = self._stalls + 1 if plan and wait > _STALLED * step else 0
        seen = filter(None, [each.exchanges[skipped:] for each in evidence])
        exchanges = min(seen, key=lambda own: fmean(seconds for _, seconds in own), default=[])
        if not plan:
            self._judge_sync(wait, load)
        elif not self._stalls:
            self._relax(plan, exchanges, load)
        else:
            self._calm = False
            self._make_room(plan, waits, exchanges if self._stalls > _HICCUP else [], load)

    def _judge_sync(self, wait: float, load: Workload) -> None:
        self._sync_wait = wait
        if self._is_slow(_LEAVE_SYNC, load):
            self._bandwidth, self._held = min(self._bandwidth, self._speed(load.dense, wait)), _HELD
            self._adopt(self._proposal(load))

    def _make_room(
        self, plan: AveragingPlan, waits: list[float], exchanges: Exchanges, load: Workload
    ) -> None:
        """Behind a full link nearly every batch waits. Behind a long one, only some do."""
        step, known = self._step, not _is_within(self._proposal(load), plan)
        if _quartile(waits, 1) > _STALLED * step:
            carried = encoded_bytes(load.entries, plan.bits) / plan.steps / (step + median(waits))
            self._bandwidth, self._held = min(self._bandwidth, carried / (1 + load.relayed)), _HELD
        elif exchanges and not known:  # as it is if the step has become shorter
            self._latency = max(_quartile(self._latencies(exchanges), 1), self._latency + step)
            self._bandwidth *= _LOAD  # or a link that is only just full would get ever more delay
        proposal = self._proposal(load)
        self._adopt(plan if _is_within(proposal, plan) else proposal)

    def _relax(self, plan: AveragingPlan, exchanges: Exchanges, load: Workload) -> None:
        if exchanges and not self._held:
            doubt = _DOUBT * min(self._least_latency, self._step)
            seen = max(self._speed(size, seconds + doubt) for size, seconds in exchanges)
            self._bandwidth = max(self._bandwidth, min(seen, 2 * self._bandwidth))
        if exchanges:
            seen = _quartile(self._latencies(exchanges), 3)
            self._latency = min(self._latency, max(seen, self._least_latency))
            self._least_latency = min(self._least_latency, *[s for _, s in exchanges])
        self._sync_wait = wait_under_sync(self._step, self._latency, self._bandwidth, load)
        proposal = self._proposal(load)
        costly = plan.steps < _MILDER * _affordable_steps(self._step, load)  # a first step is slow
        if not (self._held or self._is_slow(_RETURN_TO_SYNC, load)):
            self._adopt(None)
        elif costly or _lag(proposal) < _MILDER * _lag(plan):
            self._adopt(proposal)

    def _latencies(self, exchanges: Exchanges) -> list[float]:
        return [seconds - size / self._bandwidth for size, seconds in exchanges]

    def _speed(self, size: int, seconds: float) -> float:
        return size / max(seconds - self._least_latency, 1e-5)

    def _is_slow(self, part: float, load: Workload) -> bool:
        averaging = min(AVERAGING * load.entries, _MOST_AVERAGING * self._step)
        return self._sync_wait - averaging > part * max(self._step, _NEGLIGIBLE / _LEAVE_SYNC)

    def _proposal(self, load: Workload) -> AveragingPlan:
        return plan_for(self._step, self._latency, self._bandwidth, load)

    def _adopt(self, plan: AveragingPlan | None) -> None:
        if plan != self.plan:
            self._calm, self._unsettled = False, 2 * self.plan.delay if self.plan else 0
        self.plan, self._evidence = plan, []


def _affordable_steps(step: float, load: Workload) -> int:
    """The fewest over which the arithmetic of sending the model once may be spread."""
    return min(max(1, math.ceil(AVERAGING * load.entries / (_MOST_AVERAGING * step))), _MOST_STEPS)


def _quartile(values: list[float], number: int) -> float:
    return sorted(values)[number * len(values) // 4]


def _lag(plan: AveragingPlan) -> float:
    """The batches for which a worker's step is its own, on average. Two bits count as more."""
    return plan.delay + plan.steps * (0.8 if plan.bits == 2 else 0.5)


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
