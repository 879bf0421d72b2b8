"""Asynchronous SGD: every gradient is an update, and nobody waits (Dean et al. 2012)."""

from dataclasses import dataclass

from paceline.coordinator.messages import Span
from paceline.strategies.base import Policy, Relaxed, Scene, next_whole_batch


@dataclass(frozen=True, kw_only=True)
class Async(Relaxed):
    """Apply each worker's gradient as it arrives. With N equal workers it is N - 1 updates old."""

    name = "async"
    use = "delays are large and random, and stale gradients are acceptable"
    _advisable = False

    def _policy(self) -> Policy:
        return AsyncPolicy(self)


class AsyncPolicy(Policy):
    averaged = False

    def __init__(self, options: Relaxed) -> None:
        self.max_staleness = options.max_staleness

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return True

    def threshold(self, scene: Scene) -> int:
        return 1

    def wakes(self) -> bool:
        return False
