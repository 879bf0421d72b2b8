"""Synchronous SGD with backup workers (Chen et al. 2016): the first to answer make the update."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.messages import Span
from paceline.strategies.base import Balanced, Policy, Scene, next_whole_batch


@dataclass(frozen=True, kw_only=True)
class Backup(Balanced):
    """Average the first fresh gradients. A late worker's batch goes back in the queue.

    Args:
        spare: how many of the live workers an update does not wait for.
    """

    name = "backup"
    use = "a few workers are late at random, and no gradient may be stale"
    _advisable = False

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

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return None if worker in scene.log.unfolded else next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return len(scene.log.buffer) >= self.threshold(scene)

    def threshold(self, scene: Scene) -> int:
        return max(1, len(scene.team.live) - self._spare)
