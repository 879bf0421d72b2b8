"""n-softsync (Zhang et al. 2016): an update after any N / n gradients, and nobody waits."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.messages import Contribution, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.base import Relaxed, next_whole_batch


@dataclass(frozen=True, kw_only=True)
class Softsync(Relaxed):
    """Average any N / n gradients, rounded down, N being the live workers.

    Args:
        n: about the mean staleness. Even with 1 it is not synchronous.
        damp: whether each gradient is divided by its own staleness, if that is above 1.
    """

    name = "softsync"
    use = "nobody may wait, and you want large batches that are only a little stale"
    _advisable = False

    n: int = 1
    damp: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, n=1)

    def _policy(self) -> Policy:
        return SoftsyncPolicy(self)


class SoftsyncPolicy(Policy):
    def __init__(self, options: Softsync) -> None:
        self.max_staleness = options.max_staleness
        self._options = options

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return len(scene.log.buffer) >= self.threshold(scene)

    def threshold(self, scene: Scene) -> int:
        return max(1, len(scene.team.live) // self._options.n)

    def factor(self, contribution: Contribution, staleness: int) -> float:
        return 1 / max(1, staleness) if self._options.damp else 1.0
