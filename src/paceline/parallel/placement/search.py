"""Placing a general graph: each run of layers goes to any device, and a device may get several.

So branches can compute side by side, and a skip connection can stay where it starts.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from random import Random

from paceline.parallel.placement.chain import some_edges
from paceline.parallel.placement.costs import Device, ModelProfile, Regime, Stage, StagePlacement
from paceline.parallel.placement.prediction import Prediction, predict

Assignment = tuple[int, ...]  # a device for each run

_RUNS = 48
_HOT, _COLD = 0.05, 0.002  # the relative loss that is accepted with probability 1/e


class Landscape:
    """What a search sees of the cost model. It keeps the best placement that has been tried.

    `start` is a placement without replicas, for the search to begin with.
    """

    def __init__(
        self,
        profile: ModelProfile,
        devices: Sequence[Device],
        regime: Regime,
        start: StagePlacement | None = None,
    ) -> None:
        self._problem = profile, devices, regime
        self._edges = sorted({*some_edges(profile, _RUNS), *(start.edges if start else ())})
        self._known: dict[Assignment, float] = {}
        self.runs, self.devices = len(self._edges) - 1, len(devices)
        self.best: Prediction | None = None
        self.start: Assignment | None = None
        if start:
            self.start = tuple(d[0] for a, b, d in start.stages for e in self._edges if a <= e < b)
            self.cost(self.start)

    def cost(self, assignment: Assignment) -> float:
        """The step time. It is multiplied for a lack of memory, and for a device with no stage."""
        if assignment not in self._known:
            profile, devices, regime = self._problem
            found = predict(profile, devices, self._placement(assignment), regime)
            unused = self.devices - len(set(assignment))
            if not unused and (not self.best or found.rank < self.best.rank):
                self.best = found
            faults = unused + (found.excess > 0) + found.excess + found.crowding
            self._known[assignment] = max(found.seconds, 1e-12) * (1 + faults)
        return self._known[assignment]

    def _placement(self, assignment: Assignment) -> StagePlacement:
        stages = []
        for device, runs in groupby(range(self.runs), assignment.__getitem__):
            own = list(runs)
            stages.append(Stage(self._edges[own[0]], self._edges[own[-1] + 1], (device,)))
        return StagePlacement(tuple(stages))


def anneal(landscape: Landscape, trials: int, seed: int = 0) -> Prediction | None:
    random = Random(seed)
    here = landscape.start or tuple(
        random.randrange(landscape.devices) for _ in range(landscape.runs)
    )
    cost = landscape.cost(here)
    for trial in range(1, trials):
        there = _neighbour(here, landscape.devices, random)
        loss = math.log(landscape.cost(there) / cost)
        heat = _HOT * (_COLD / _HOT) ** (trial / trials)
        if loss <= 0 or random.random() < math.exp(-loss / heat):
            here, cost = there, landscape.cost(there)
    return landscape.best


def _neighbour(here: Assignment, devices: int, random: Random) -> Assignment:
    """Two devices trade all their runs, or a stage grows, or a few runs move anywhere."""
    kind, length = random.random(), 1 + int(random.expovariate(0.7))
    cuts = [n for n in range(1, len(here)) if here[n] != here[n - 1]]
    if kind < 0.1 and devices > 1:
        a, b = random.sample(range(devices), 2)
        return tuple({a: b, b: a}.get(device, device) for device in here)
    if kind < 0.6 and cuts:
        cut = random.choice(cuts)
        first, device = random.choice([(cut, here[cut - 1]), (cut - length, here[cut])])
    else:
        first, device = random.randrange(len(here)), random.randrange(devices)
    return tuple(device if first <= n < first + length else old for n, old in enumerate(here))
