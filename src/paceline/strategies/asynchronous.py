"""Asynchronous SGD: every gradient is an update, and nobody waits (Dean et al. 2012)."""

import math
from dataclasses import dataclass

from paceline.coordinator.messages import RateScale, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.base import Relaxed, Rescaled, next_whole_batch


@dataclass(frozen=True, kw_only=True)
class Asynchronous(Relaxed, Rescaled):
    """A strategy that applies stale gradients at their full size.

    Staleness acts as more momentum (Mitliagkas et al. 2016), so a rate that suits one process can
    diverge. The default divides it by the mean staleness, after Zhang et al. (2016).

    Args:
        lr_scale: multiplies the script's learning rate. The default is 1 / (N - 1) for N workers,
            or the root of that under an optimizer like Adam. The papers have 1.
    """


@dataclass(frozen=True, kw_only=True)
class Async(Asynchronous):
    """Apply each worker's gradient as it arrives. With N equal workers it is N - 1 updates old."""

    name = "async"
    use = "delays are large and random, and stale gradients are acceptable"

    def _policy(self) -> Policy:
        return AsyncPolicy(self)


class AsyncPolicy(Policy):
    averaged = False

    def __init__(self, options: Asynchronous) -> None:
        self.max_staleness = options.max_staleness
        self._given = options.lr_scale
        self._lowest_scale = RateScale(1.0, 1.0)  # that the default has come to

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return True

    def threshold(self, scene: Scene) -> int:
        return 1

    def lr_scale(self, scene: Scene) -> RateScale:
        """While a worker computes, the others bring N - 1 gradients on average, at any speeds."""
        if self._given:
            return RateScale(self._given, self._given)
        others = max(1, len(scene.team.live) - 1)
        per_update = min(1.0, self.threshold(scene) / others)
        scale = RateScale(per_update if self.averaged else 1 / others, math.sqrt(per_update))
        self._lowest_scale = min(self._lowest_scale, scale)
        return scale

    def wakes(self) -> bool:
        return False

    def summary(self) -> str | None:
        plain, normalizing = self._lowest_scale
        if plain == 1:
            return None
        return (
            f"for stale gradients the rate was multiplied by as little as {plain:.2g}, or "
            f"{normalizing:.2g} under an optimizer like Adam. lr_scale=1 leaves it as it is"
        )
