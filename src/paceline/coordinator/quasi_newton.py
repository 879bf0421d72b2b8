"""L-BFGS from inner products alone (Nocedal 1980; Chen, Wang and Zhou 2014).

The shards name their vectors by position in a *basis*, and send all its inner products:

    [g]                                 when the gradient is that of the committed weights
    [s1, y1, ..., sm, ym, s, y, g, h]   when it is that of a trial point

s is the step to the trial point, g the gradient there, h the gradient of the committed weights,
and y = g - h. The earlier pairs are the history, oldest first. A ruling is a verdict, followed by
the coefficients over that basis of the step from the weights, as they then are, to the next trial.
"""

import math
from enum import IntEnum
from operator import mul
from typing import Any

_SUFFICIENT = 1e-4  # the part of the predicted fall in the loss that a step must achieve
_MOST_REFUSALS = 8  # in a row. After that the loss that trials are held against is itself in doubt
_FLATTEST = 1e-10  # the least cosine between s and y for which a pair is remembered


class LineSearchResult(IntEnum):
    REFUSE = 0
    TAKE = 1
    TAKE_AND_REMEMBER = 2
    START_AGAIN = 3


class Search:
    def __init__(self, history: int) -> None:
        self.taken = 0
        self.refused = 0
        self._history = history
        self._loss = math.inf  # of the committed weights
        self._samples = 0  # behind that loss
        self._refusals = 0

    def state(self) -> dict[str, Any]:
        return {"loss": repr(self._loss), "samples": self._samples, "refusals": self._refusals}

    def restore(self, state: dict[str, Any]) -> None:
        self._loss = float(state["loss"])
        self._samples, self._refusals = state["samples"], state["refusals"]

    def rule(self, loss: float, products: list[float], samples: int = 0) -> list[float]:
        """A loss over other `samples`, as when some were not finite, refuses its trial."""
        size = math.isqrt(len(products))
        gram = [products[row * size : (row + 1) * size] for row in range(size)]
        if size == 1:
            self._loss, self._samples, self._refusals = loss, samples, 0
            return [LineSearchResult.TAKE.value, *_direction(gram, 0, [])]

        s, y, g, h = range(size - 4, size)
        slope = gram[s][h]
        if samples != self._samples:
            loss = math.inf
        if not loss <= self._loss + _SUFFICIENT * slope:
            self.refused += 1
            self._refusals += 1
            step = [0.0] * size
            if self._refusals >= _MOST_REFUSALS:
                return [LineSearchResult.START_AGAIN.value, *step]
            step[s] = _shrinkage(slope, loss - self._loss)
            return [LineSearchResult.REFUSE.value, *step]

        self.taken += 1
        self._loss, self._refusals = loss, 0
        curved = gram[s][y] > _FLATTEST * math.sqrt(gram[s][s]) * math.sqrt(gram[y][y]) > 0
        pairs = list(range(0, s + curved, 2))[-self._history :]
        verdict = LineSearchResult.TAKE_AND_REMEMBER if curved else LineSearchResult.TAKE
        return [verdict.value, *_direction(gram, g, pairs)]


def _shrinkage(slope: float, rise: float) -> float:
    """To the lowest point of the parabola through what is known, but by 2 to 10 times."""
    bend = rise - slope
    return min(0.5, max(0.1, -slope / (2 * bend))) if bend > 0 else 0.1


def _direction(gram: list[list[float]], g: int, pairs: list[int]) -> list[float]:
    """The two-loop recursion. Each pair is given by the position of its s."""
    q = [0.0] * len(gram)
    if not pairs:
        q[g] = -1 / max(1.0, math.sqrt(gram[g][g]))
        return q
    q[g] = -1.0
    alphas = {}
    for s in reversed(pairs):
        alphas[s] = sum(map(mul, q, gram[s])) / gram[s][s + 1]
        q[s + 1] -= alphas[s]
    newest = pairs[-1]
    scale = gram[newest][newest + 1] / gram[newest + 1][newest + 1]
    q = [scale * value for value in q]
    for s in pairs:
        q[s] += alphas[s] - sum(map(mul, q, gram[s + 1])) / gram[s][s + 1]
    return q
