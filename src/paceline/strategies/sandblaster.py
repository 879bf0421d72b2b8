"""Sandblaster L-BFGS (Dean et al. 2012): an epoch is one evaluation of the loss and its gradient.

The vectors stay on the shards (`optim.lbfgs`), and `coordinator.quasi_newton` decides from their
inner products. Batches are the portions, and an idle worker races a slow one for the last of them.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from typing import Any

from paceline.coordinator import spec
from paceline.coordinator.ledger import ENDLESS, Lease
from paceline.coordinator.messages import Contribution, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.coordinator.quasi_newton import Search
from paceline.strategies.base import Balanced, next_whole_batch


@dataclass(frozen=True, kw_only=True)
class Sandblaster(Balanced):
    """Full-batch L-BFGS with a backtracking line search, in place of the script's optimizer.

    Args:
        history: how many pairs of a step and its change of gradient are remembered.
    """

    name = "lbfgs"
    use = "the loss is smooth and has no randomness, and the link allows one exchange a batch"
    _needs_server = True
    _lockstep = True

    history: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, history=1)

    @property
    def _deviates(self) -> bool:
        return True

    def _policy(self) -> Policy:
        return SandblasterPolicy(self)


class SandblasterPolicy(Policy):
    lockstep = Sandblaster._lockstep
    duplicates = True

    def __init__(self, options: Sandblaster) -> None:
        self._search = Search(options.history)
        self._stop = math.inf  # the batch after this round's last
        self._width = 1
        self._loss = self._weight = 0.0  # of this round
        self._samples = 0
        self._losses: deque[tuple[float, int]] = deque()  # of the updates yet to be measured

    def offer(self, worker: int, scene: Scene) -> Span | None:
        ledger = scene.ledger
        if not (ledger.leases or scene.log.buffer or ledger.queued or ledger.drained):
            self._open_round(scene)
        return next_whole_batch(worker, scene, self._stop) or ledger.duplicate(worker)

    def due(self, scene: Scene) -> bool:
        ledger = scene.ledger
        drawn = ledger.drained or ledger.next_batch >= self._stop
        return drawn and not (ledger.leases or ledger.queued)

    def threshold(self, scene: Scene) -> int:
        return len(scene.log.buffer) if self._stop >= ENDLESS else self._width

    def opened(self, scene: Scene) -> None:
        self._stop, self._loss, self._weight, self._samples = math.inf, 0.0, 0.0, 0

    def contributed(self, lease: Lease, contribution: Contribution) -> None:
        self._loss += contribution.metrics.get("loss", 0.0)
        self._weight += contribution.weight
        self._samples += contribution.samples

    def updated(self) -> None:
        self._losses.append((self._loss / (self._weight or math.nan), self._samples))

    def measured(self, values: list[float]) -> list[float] | None:
        loss, samples = self._losses.popleft()
        return self._search.rule(loss, values, samples)

    def state(self) -> dict[str, Any]:
        return self._search.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._search.restore(state)

    def summary(self) -> str | None:
        search = self._search
        return f"the line search took {search.taken} steps, and refused {search.refused}"

    def _open_round(self, scene: Scene) -> None:
        ledger, ends = scene.ledger, scene.epoch_ends
        if not ledger.local:
            self._stop = stop = ends[bisect_right(ends, ledger.next_batch)]
            self._width = stop - ledger.next_batch
        self._loss, self._weight, self._samples = 0.0, 0.0, 0
