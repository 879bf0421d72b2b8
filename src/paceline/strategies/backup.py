"""Synchronous SGD with backup workers (Chen et al. 2016): the first to answer make the update."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.messages import RateScale, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.base import Rescaled, next_whole_batch, scale_for_a_mean


@dataclass(frozen=True, kw_only=True)
class Backup(Rescaled):
    """Average the first fresh gradients. A late worker's batch goes back in the queue.

    Args:
        spare: how many of the live workers an update does not wait for.
        lr_scale: multiplies the script's learning rate. By default it rises from 1 to the root of
            the number of batches in an update, and to 3 at most.
    """

    name = "backup"
    use = "a few workers are late at random, and no gradient may be stale"

    spare: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, spare=0)

    def _policy(self) -> Policy:
        return BackupPolicy(self)


class BackupPolicy(Policy):
    max_staleness = 0

    def __init__(self, options: Backup) -> None:
        self._spare = options.spare
        self._lr_scale = options.lr_scale

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return None if worker in scene.log.unfolded else next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return len(scene.log.buffer) >= self.threshold(scene)

    def threshold(self, scene: Scene) -> int:
        return max(1, len(scene.team.live) - self._spare)

    def lr_scale(self, scene: Scene) -> RateScale:
        scale = self._lr_scale or scale_for_a_mean(self.threshold(scene), scene)
        return RateScale(scale, scale)
