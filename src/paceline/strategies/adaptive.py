"""A smooth switch that chooses K from what it observes. Nobody waits.

An update is the sum of about K gradients over K, so a rising K lowers the rate of each.

K. Successive *blocks* of N gradients point the same way while steps are too short, and against each
other once they overshoot (the idea of Pflug's test, 1983). After each block, log K moves against
the cosine of the last two. K stays between N / 8, which keeps staleness near 8 updates, and N.

Delay. A gradient g was computed on weights w, and workers now read w'. With g g^T for the Hessian,
the gradient at w' is g (1 + lambda g.(w' - w)): delay compensation (Zheng et al. 2017) with the
whole outer product, which is one number for each gradient. Lambda is set by the spread of that
number, so it suits any scale of the loss.

Outliers. A gradient is shortened to little more than the running mean of their lengths. That
mean rises slowly, so it is doubled whenever a whole row of gradients is more than twice as long.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from paceline.coordinator.messages import Contribution, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.base import Relaxed, next_whole_batch

_LEAST_K = 1 / 8  # of the live workers
_RATE = 0.001  # by which log K moves for each gradient of a block, at a cosine of 1
_FULL_BLOCK = 25  # gradients, beyond which a larger block moves K no further
_COMPENSATION = 0.7  # the change in a gradient's factor, for a drift of usual size
_LONGEST = 1.2  # times the usual length
_SHORTEST_ROW = 8  # gradients. With more workers it is one of each
_ROUNDING = 1e-4
_MEMORY = 4  # gradients of each worker, behind the running means


@dataclass(frozen=True, kw_only=True)
class Adaptive(Relaxed):
    """A buffer whose K follows the run, with each gradient corrected for its delay.

    Args:
        look_ahead: workers compute on the weights that the buffer and momentum will have reached by
            the time their gradients are applied.
    """

    name = "adaptive"
    use = "delays are large and random, and you want no more to tune than the learning rate"
    _advisable = False
    _needs_server = True
    _probes = True

    look_ahead: bool = True

    def _policy(self) -> Policy:
        return AdaptivePolicy(self)


class AdaptivePolicy(Policy):
    averaged = False

    def __init__(self, options: Adaptive) -> None:
        self.max_staleness = options.max_staleness
        self._k = 1.0
        self._workers = 1
        self._seen = 0
        self._length = 0.0  # the running mean, after shortening
        self._long_ones = 0  # in a row
        self._drift_squared = 0.0  # the running mean
        self._block = 0  # gradients in the one that is open
        self._unmeasured: deque[float] = deque()  # the rate for each block that has been closed

    def opened(self, scene: Scene) -> None:
        self.regrouped(scene)

    def regrouped(self, scene: Scene) -> None:
        self._workers = len(scene.team.live)
        self._set_k(self._k)

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return len(scene.log.buffer) >= self.threshold(scene)

    def threshold(self, scene: Scene) -> int:
        return int(self._k + 0.5)

    def factor(self, contribution: Contribution, staleness: int) -> float:
        self._block += 1
        unit = contribution.unit / contribution.weight if contribution.weight else 0.0
        length = unit * math.sqrt(contribution.squared)
        drift = unit * self._drift(contribution)
        if not math.isfinite(length + drift * drift):  # finite, but beyond all reason
            return 0.0
        if not length:
            return 1 / self._k
        self._seen += 1
        recent = 1 / min(self._seen, _MEMORY * self._workers)
        shortened = self._shorten(length, recent)
        self._drift_squared += recent * (drift * drift - self._drift_squared)
        usual = math.sqrt(self._drift_squared)
        compensation = min(2.0, max(0.0, 1 + _COMPENSATION * drift / usual)) if usual else 1.0
        return shortened / length * compensation / self._k

    def wants_measure(self) -> bool:
        if self._block < self._workers:
            return False
        blocks, self._block = self._block / self._workers, 0
        self._unmeasured.append(_RATE * min(self._workers, _FULL_BLOCK) * blocks)
        return True

    def measured(self, values: list[float]) -> None:
        product, this, last = values
        rate, lengths = self._unmeasured.popleft(), math.sqrt(this * last)
        if 0 < lengths < math.inf:
            self._set_k(self._k * math.exp(-rate * product / lengths))

    def state(self) -> dict[str, Any]:
        return {
            "k": self._k,
            "seen": self._seen,
            "length": self._length,
            "long": self._long_ones,
            "drift": self._drift_squared,
            "block": self._block,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._k, self._seen, self._length = state["k"], state["seen"], state["length"]
        self._long_ones, self._drift_squared = state["long"], state["drift"]
        self._block = state["block"]

    def _drift(self, contribution: Contribution) -> float:
        """Until a true drift sets the scale, one made of rounding would count in full."""
        present, read = contribution.present, contribution.read
        rounding = not self._drift_squared and math.isclose(present, read, rel_tol=_ROUNDING)
        return 0.0 if rounding or self._workers == 1 else present - read

    def _shorten(self, length: float, recent: float) -> float:
        self._long_ones = self._long_ones + 1 if length > 2 * self._length > 0 else 0
        if self._long_ones >= max(_SHORTEST_ROW, self._workers):
            self._length, self._long_ones = 2 * self._length, 0
        shortened = min(length, _LONGEST * (self._length or length))
        self._length += recent * (shortened - self._length)
        return shortened

    def _set_k(self, k: float) -> None:
        self._k = max(1.0, _LEAST_K * self._workers, min(k, self._workers))
