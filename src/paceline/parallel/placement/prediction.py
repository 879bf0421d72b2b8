"""The cost model: one step of a placement, played through in virtual time.

Each device takes its steps in the order of the real schedule. What one stage gives another is a
letter, which queues at the sender's link and at the receiver's, and links carry both ways at once.
After the flush the holders of a parameter sum its gradients, and all step the optimizer. PipeDream
has no flush, so its time is that between two batches in the steady state.
"""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import pairwise
from math import ceil, hypot
from typing import NamedTuple

from paceline.parallel.pipeline.schedules import PipelineStep, halved, holder, in_flight, schedule
from paceline.parallel.placement.costs import (
    DATA,
    LEAD,
    LOSS,
    Device,
    ModelProfile,
    Regime,
    StagePlacement,
    limits_of,
    route,
)

_MARGIN = 2.0  # on a letter's time, since TCP is slow to start and steps are uneven
_STEP = 0.05  # of a memory
_NEGLIGIBLE = 0.03  # of a micro-batch's time

_Letters = dict[tuple[str, int], list[tuple[str, int, int]]]  # by kind and stage, to which, bytes


class Prediction(NamedTuple):
    placement: StagePlacement
    seconds: float  # for a step
    stages: list[float]  # how long each keeps its busiest holder computing, in a step
    busy: list[float]  # and each device
    memory: list[int]  # each device's peak
    excess: float  # the bytes that do not fit, as a fraction of their memory
    crowding: float  # the same, for the part of each memory that should be filled at most

    @property
    def bubble(self) -> float:
        """The fraction of the devices' time in which they wait."""
        return max(0.0, 1 - sum(self.busy) / len(self.busy) / self.seconds) if self.seconds else 0.0

    @property
    def rank(self) -> tuple[float, float, float]:
        return self.excess, self.crowding, self.seconds


def predict(
    profile: ModelProfile, devices: Sequence[Device], placement: StagePlacement, regime: Regime
) -> Prediction:
    """Its placement also says how far each stage runs ahead."""
    play = _Play(profile, devices, placement, regime)
    ahead = play.ahead()
    placement = StagePlacement(placement.stages, ahead if any(ahead) else (), regime.behind)
    if regime.schedule == "pipedream":
        batches = 4 * -(-len(placement.stages) // regime.micro_batches) + 4
        steps = play.steps(batches * regime.micro_batches)
        ends = play.run(steps)
        seconds = (ends[batches * 3 // 4] - ends[batches // 4]) / (batches // 2)
    else:
        batches, steps = 1, play.steps(regime.micro_batches, ahead)
        play.run(steps)
        seconds = play.finish()
    memory = play.peaks(steps)
    # In steps, so that a slightly emptier memory is not bought with a much slower cut.
    crowding = ceil(_overflow(memory, devices, regime.fill) / _STEP) * _STEP
    stages = [
        max(play.spent[s, device] for device in held) / batches
        for s, held in enumerate(placement.holders)
    ]
    busy = [time / batches for time in play.busy]
    return Prediction(
        placement,
        max(seconds, *busy),
        stages,
        busy,
        memory,
        _overflow(memory, devices, 1.0),
        crowding,
    )


def _overflow(memory: list[int], devices: Sequence[Device], fill: float) -> float:
    """A norm, so that it is least where what does not fit is spread evenly."""
    parts = (sum(memory[n] for n in pool.members) / pool.size for pool in limits_of(devices))
    return hypot(*(max(0.0, part - fill) for part in parts))


class _Play:
    def __init__(
        self,
        profile: ModelProfile,
        devices: Sequence[Device],
        placement: StagePlacement,
        regime: Regime,
    ) -> None:
        self._profile, self._devices, self._regime = profile, devices, regime
        self._dreams = regime.schedule == "pipedream"
        self._holders = {DATA: (LEAD,), LOSS: (LEAD,)} | dict(enumerate(placement.holders))
        self._layers = layers = [profile.layers[start:stop] for start, stop, _ in placement.stages]
        self._forward = [sum(layer.forward for layer in own) for own in layers]
        self._backward = [sum(layer.backward for layer in own) for own in layers]
        self._halves = [
            [sum(layer.backward * layer.halves[n] for layer in own) for n in (0, 1)]
            for own in (layers if regime.behind else ())
        ]
        self._trained = [profile.weights(own)[1] for own in layers] if self._dreams else []
        self._letters: _Letters = defaultdict(list)
        self._edges: dict[int, int] = defaultdict(int)  # the bytes that each reads and gives
        self._needs: list[list[int]] = [[] for _ in layers]
        self._wire()
        self._free = [0.0] * len(devices)
        self.busy = [0.0] * len(devices)
        self.spent: dict[tuple[int, int], float] = defaultdict(float)  # by stage and device

    def _wire(self) -> None:
        profile, stages = self._profile, list(enumerate(self._layers))
        maker = {v: s for s, own in stages for layer in own for v in layer.outputs}
        reads = {(s, v) for s, own in stages for layer in own for v in layer.inputs}
        flows: dict[tuple[int, int], list[int]] = defaultdict(list)
        for reader, value in (*reads, *((LOSS, value) for value in profile.outputs)):
            if (source := maker.get(value, DATA)) != reader:
                flows[source, reader].append(value)
        given: set[tuple[int, int]] = set()
        for (source, reader), values in sorted(flows.items()):
            sizes = [profile.value_bytes.get(value, 0) for value in values]
            kind = "loss" if reader == LOSS else "forward"
            learned = sum(profile.value_bytes.get(v, 0) for v in {*values} - profile.constants)
            back = learned if source == DATA else ceil(learned * self._regime.rounding)
            self._letters["forward", source].append((kind, reader, sum(sizes) - learned + back))
            self._edges[reader] += sum(sizes)
            given.update((source, value) for value in values)
            if source != DATA:
                kind = "loss" if reader == LOSS else "backward"
                self._letters[kind, reader].append(("backward", source, back))
                if reader != LOSS:
                    self._needs[reader].append(source)
        for source, value in given:
            self._edges[source] += profile.value_bytes.get(value, 0)

    def ahead(self) -> tuple[int, ...]:
        """What covers the links, or as large a part of that as the memory allows."""
        regime, stages = self._regime, len(self._layers)
        if regime.ahead is not None:
            return regime.ahead * (stages // len(regime.ahead))
        if regime.schedule != "1f1b" or not any(wanted := self._wanted()):
            return ()

        def crowding(ahead: Sequence[int]) -> float:
            memory = self.peaks(self.steps(regime.micro_batches, ahead))
            return _overflow(memory, self._devices, regime.fill)

        least = crowding(())
        while crowding(wanted) > least:
            wanted[wanted.index(max(wanted))] -= 1 + max(wanted) // 8
        return tuple(wanted)

    def _wanted(self) -> list[int]:
        """For each stage, the micro-batches that pass while its letter and the answer travel."""
        devices, holders = self._devices, self._holders
        trips, turns = [0.0] * len(self._layers), [0.0] * len(devices)
        period = 0.0  # between two micro-batches, at the slowest device or link
        for s in range(len(trips)):
            for a in holders[s]:
                turns[a] += (self._forward[s] + self._backward[s]) / len(holders[s])
                for _, reader, size in self._letters.get(("forward", s), ()):
                    for near, far, latency in (route(devices, a, b) for b in holders[reader]):
                        period = max(period, seconds := max(near.seconds(size), far.seconds(size)))
                        trips[s] = max(trips[s], 2 * (latency + seconds))
        period = max(period, *(turn / d.speed for turn, d in zip(turns, devices, strict=True)))
        passing = [trip / period if period else 0.0 for trip in trips]
        most = self._regime.micro_batches - 1
        return [min(ceil(_MARGIN * n), most) if n > _NEGLIGIBLE else 0 for n in passing]

    def steps(self, micro_batches: int, ahead: Sequence[int] = ()) -> list[list[PipelineStep]]:
        holders = [self._holders[s] for s in range(len(self._layers))]
        kind, count = self._regime.schedule, len(self._devices)
        if self._dreams:
            return _ticks([held[0] for held in holders], micro_batches, count)
        steps = schedule(
            kind, holders, self._needs, micro_batches, count, ahead, self._regime.behind
        )
        return [[s._replace(stage=LOSS) if s.kind == "loss" else s for s in own] for own in steps]

    def run(self, steps: list[list[PipelineStep]]) -> list[float]:
        """Returns the time of each batch's last loss."""
        devices, regime, holders, free = self._devices, self._regime, self._holders, self._free
        expected: dict[tuple[str, int], int] = defaultdict(int, {("loss", LOSS): 0})
        for letters in self._letters.values():
            for kind, stage, _ in letters:
                expected[kind, stage] += 1
        # For each step, when each of its letters arrives and how long it takes to unpack.
        inbox: dict[tuple[str, int, int], list[tuple[float, float]]] = defaultdict(list)
        leaving, arriving = [0.0] * len(devices), [0.0] * len(devices)
        done, running = [0] * len(devices), [False] * len(devices)
        repeated = {step for own in steps for step in self._repeated(own)}
        late = {step for own in steps for step in halved(own)}
        agenda: list[tuple[float, int]] = []

        def work(device: int, seconds: float) -> None:
            free[device] += seconds / devices[device].speed
            self.busy[device] += seconds / devices[device].speed

        def post(device: int, kind: str, stage: int, m: int) -> None:
            for later, other, size in self._letters.get((kind, stage), ()):
                if (peer := holder(holders[other], m)) == device:
                    inbox[later, other, m].append((0.0, 0.0))
                    continue
                handling = regime.posting + regime.copying * size
                work(device, handling)
                near, far, latency = route(devices, device, peer)
                leaving[device] = max(leaving[device], free[device]) + near.seconds(size)
                arriving[peer] = max(arriving[peer], free[device]) + far.seconds(size)
                arrival = max(leaving[device], arriving[peer]) + latency
                inbox[later, other, m].append((arrival, handling))

        def begin(device: int) -> None:
            kind, stage, _ = step = steps[device][done[device]]
            if len(letters := inbox[step]) < expected[kind, stage]:
                return
            for arrival, handling in sorted(letters):
                free[device] = max(free[device], arrival)
                work(device, handling)
            seconds = self._seconds(kind, stage, step in repeated, step in late)
            work(device, seconds)
            self.spent[stage, device] += seconds / devices[device].speed
            running[device] = True
            heappush(agenda, (free[device], device))

        ends: list[float] = []
        count, total = regime.micro_batches, sum(step.kind == "loss" for step in steps[LEAD])
        for m in range(count):
            post(LEAD, "forward", DATA, m)
        while True:
            for device, own in enumerate(steps):
                if not running[device] and done[device] < len(own):
                    begin(device)
            if not agenda:
                assert done == [len(own) for own in steps]
                return ends
            _, device = heappop(agenda)
            kind, stage, m = steps[device][done[device]]
            done[device] += 1
            running[device] = False
            post(device, kind, stage, m)
            if kind == "loss" and (m + 1) % count == 0:
                ends.append(free[LEAD])
                for later in range(m + 1, min(m + 1 + count, total)):
                    post(LEAD, "forward", DATA, later)

    def _seconds(self, kind: str, stage: int, repeated: bool, late: bool) -> float:
        if late or kind == "weights":
            return self._halves[stage][0 if late else 1]
        if kind != "backward":
            return self._profile.loss if kind == "loss" else self._forward[stage]
        update = self._profile.update * self._trained[stage] if self._dreams else 0.0
        return self._backward[stage] + repeated * self._forward[stage] + update

    def _repeated(self, steps: list[PipelineStep]) -> set[PipelineStep]:
        """The backward passes that recompute: all but those straight after their forward."""
        if not self._regime.recompute:
            return set()
        passes = [step for step in steps if step.kind != "loss"]
        pairs = pairwise(passes)
        return {b for a, b in pairs if b.kind == "backward" and a != b._replace(kind="forward")}

    def finish(self) -> float:
        """After the flush. Each set of holders sums its gradients round a ring."""
        devices, profile = self._devices, self._profile
        members: dict[str, set[int]] = defaultdict(set)
        sizes: dict[str, int] = {}
        for stage, own in enumerate(self._layers):
            for layer in own:
                sizes |= layer.parameters
                for name in layer.parameters:
                    members[name].update(self._holders[stage])
        shared: dict[tuple[int, ...], int] = defaultdict(int)
        for name in members.keys() - profile.frozen:
            shared[tuple(sorted(members[name]))] += sizes[name]
        free, updating = self._free, [0.0] * len(devices)
        for held, size in sorted(shared.items()):
            summing = _ring_seconds(size, [devices[d] for d in held], self._regime)
            summed = max(free[device] for device in held) + summing
            for device in held:
                free[device] = summed
                updating[device] += size * profile.update / devices[device].speed
        self.busy = [a + b for a, b in zip(self.busy, updating, strict=True)]
        # No device steps before the lead has heard from all, and has committed the update.
        heard = max(time + route(devices, n, LEAD)[2] for n, time in enumerate(free))
        return heard + max(updating)

    def peaks(self, steps: list[list[PipelineStep]]) -> list[int]:
        return [self._peak(device, own) for device, own in enumerate(steps)]

    def _peak(self, device: int, steps: list[PipelineStep]) -> int:
        own = [s for s in range(len(self._layers)) if device in self._holders[s]]
        weights, trained = self._profile.weights(x for s in own for x in self._layers[s])
        state = weights + trained * (1 + self._regime.state_factor)
        if self._dreams:
            state += sum(self._trained[s] * (in_flight(steps, s) - 1) for s in own)
        saved = {s: sum(layer.activations for layer in self._layers[s]) for s in own}
        repeated, held, most = self._repeated(steps), 0, 0
        late = halved(steps)
        for step in (step for step in steps if step.kind != "loss"):
            kind, stage, m = step
            brief = saved[stage] * (("backward", stage, m) in repeated)
            kept = self._edges[stage] + saved[stage] - brief
            # Between its halves, a pass also keeps gradients, which are as large as activations.
            held += kept * (kind == "forward" or step in late)
            most = max(most, held + brief)
            held -= kept * (2 if kind == "weights" else kind == "backward" and step not in late)
        return int(state + most)


def _ticks(holders: list[int], micro_batches: int, devices: int) -> list[list[PipelineStep]]:
    """The order of `pipeline.dream`, which goes on across batches."""
    last = len(holders) - 1
    steps: list[list[PipelineStep]] = [[] for _ in range(devices)]
    for n in range(micro_batches + last):
        forward = [(held, PipelineStep("forward", s, n)) for s, held in enumerate(holders)]
        back = [
            (held, PipelineStep("backward", s, n - last + s)) for s, held in enumerate(holders)
        ][::-1]
        loss = [(LEAD, PipelineStep("loss", LOSS, n))]
        for device, step in forward + (loss + back if holders[last] == LEAD else back + loss):
            if 0 <= step.micro_batch < micro_batches:
                steps[device].append(step)
    return steps


def _ring_seconds(size: float, devices: Sequence[Device], regime: Regime) -> float:
    """For so many to sum a tensor."""
    hops = 2 * (len(devices) - 1)
    return hops * hop_seconds(size / len(devices), devices, regime)


def hop_seconds(size: float, devices: Sequence[Device], regime: Regime) -> float:
    """For each to send so many bytes to another, and receive as many."""
    handling = 2 * (regime.posting + regime.copying * size)
    return max(d.link.seconds(size) + 2 * d.link.latency + handling / d.speed for d in devices)
