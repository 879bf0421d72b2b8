"""Deals out the batches of `run.evaluate` among the workers that call it.

No worker waits for another to arrive. Whoever asks gets some of the batches that are left, so one
that calls it alone computes them all, and one that comes late gets the finished result. The batches
of a worker that is lost are dealt again.

    (AskBatches, Deal)*
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import field

from paceline.coordinator.messages import Blob, Message
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.team import Team

_REMEMBERED = 64  # results. A worker that is further behind than that computes its own


class BatchResult(NamedTuple):
    weight: float
    values: dict[str, float]
    output: Blob | None = None  # any other result, which goes to all callers as it is


class AskBatches(Message):
    key: str  # the same for workers that evaluate the same thing
    count: int  # of the loader's batches
    results: dict[int, BatchResult]  # since the sender last asked, by batch
    waits: bool = False  # it holds no batch, so it wants no answer without batches or means
    quits: bool = False  # its function has raised an exception. It wants no answer


class Deal(Message):
    key: str
    batches: list[int] = field(default_factory=list)
    means: dict[str, float] | None = None
    outputs: dict[int, Blob] = field(default_factory=dict)  # come with the means


def weighted_means(results: Mapping[int, BatchResult]) -> dict[str, float]:
    """Each over the batches that name it. The sums have one order, whoever has computed what."""
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for _, (weight, values, _) in sorted(results.items()):
        for name, value in values.items():
            sums[name] = sums.get(name, 0.0) + (value * weight if weight else 0.0)
            weights[name] = weights.get(name, 0.0) + weight
    return {name: total / (weights[name] or math.nan) for name, total in sums.items()}


class _DealtBatches:
    def __init__(self, count: int) -> None:
        self.count = count
        self.free = list(range(count))
        self.holders: dict[int, int] = {}  # by batch
        self.results: dict[int, BatchResult] = {}
        self.waiting: list[int] = []

    def take_back(self, worker: int) -> None:
        self.free += [batch for batch, holder in self.holders.items() if holder == worker]
        self.holders = {b: holder for b, holder in self.holders.items() if holder != worker}
        self.waiting = [other for other in self.waiting if other != worker]


class Evaluations:
    def __init__(self, team: Team, out: Outbox) -> None:
        self._team = team
        self._out = out
        self._open: dict[str, _DealtBatches] = {}
        self._means: dict[str, dict[str, float]] = {}
        self._outputs: dict[str, dict[int, Blob]] = {}  # only of the latest, for their size

    def hear(self, worker: int, ask: AskBatches) -> None:
        if ask.key in self._means:
            if not ask.quits:
                self._out.send(worker, self._result(ask.key))
            return
        if ask.key not in self._open:
            self._open[ask.key] = _DealtBatches(ask.count)
        evaluation = self._open[ask.key]
        for batch, result in ask.results.items():
            evaluation.holders.pop(batch, None)
            evaluation.results[batch] = result
        if ask.quits:
            evaluation.take_back(worker)
        elif ask.waits or evaluation.free:
            evaluation.waiting.append(worker)
        else:
            self._out.send(worker, Deal(ask.key))
        self._answer(ask.key)

    def lose(self, worker: int) -> None:
        for key, evaluation in list(self._open.items()):
            evaluation.take_back(worker)
            self._answer(key)

    def _result(self, key: str) -> Deal:
        return Deal(key, means=self._means[key], outputs=self._outputs.get(key, {}))

    def _answer(self, key: str) -> None:
        evaluation = self._open[key]
        while evaluation.free and evaluation.waiting:
            # Ever smaller lots, so that the workers finish together whatever their speeds.
            size = math.ceil(len(evaluation.free) / (4 * max(1, len(self._team.live))))
            batches, evaluation.free = evaluation.free[:size], evaluation.free[size:]
            worker = evaluation.waiting.pop(0)
            evaluation.holders |= dict.fromkeys(batches, worker)
            self._out.send(worker, Deal(key, batches))
        if len(evaluation.results) == evaluation.count:
            self._means[key] = weighted_means(self._open.pop(key).results)
            outputs = {n: each.output for n, each in evaluation.results.items() if each.output}
            self._outputs = {key: outputs}
            for worker in evaluation.waiting:
                self._out.send(worker, self._result(key))
            if len(self._means) > _REMEMBERED:
                del self._means[next(iter(self._means))]
