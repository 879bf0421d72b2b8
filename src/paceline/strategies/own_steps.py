"""The options and policies of workers that step optimizers of their own, and push now and then.

Such a worker *keeps* its results until the policy has it push. Only then do its batches join the
log, so a death puts them back in the queue. A worker on another machine is granted its inner steps
ahead. Its push goes through the servers and may overtake its reports of those steps, so the
coordinator holds the push until they have come.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from paceline.coordinator.ledger import Lease
from paceline.coordinator.messages import FLUSH, Contribution, Grant, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.base import Rescaled, next_whole_batch, scale_for_a_mean


@dataclass(frozen=True, kw_only=True)
class ModelAveraging(Rescaled):
    """A strategy whose workers train models of their own on whole batches, and average them.

    Args:
        lr_scale: multiplies the script's learning rate in a worker's steps. By default it rises
            from 1 to the root of the number of workers, and to 3 at most. The papers have 1.
    """

    _needs_server = True
    _steps_locally = True
    _own_optimizer = True


class OwnStepsPolicy(Policy):
    """The batch schedulers follow the steps that have been taken, whether pushed or not.

    Held to the committed batches, a rate would stand still for a whole round, and a warm-up from
    zero would waste the first.
    """

    own_steps = True

    def __init__(self, steps: int, lr_scale: float | None) -> None:
        self._steps = steps
        self._lr_scale = lr_scale
        self._leases: Counter[int] = Counter()  # that each worker has had since its period began
        self._scheduled = 0

    def state(self) -> dict[str, Any]:
        return {"scheduled": self._scheduled}

    def restore(self, state: dict[str, Any]) -> None:
        self._scheduled = state["scheduled"]

    def brief(self, grant: Grant, scene: Scene) -> None:
        taken = scene.log.steps + len(scene.log.buffer) + sum(map(len, scene.kept.values()))
        # Each batch that is granted ahead follows one that will have been taken by then.
        taken += sum([p.span != FLUSH for each in scene.ledger.promised.values() for p in each])
        # A scheduler cannot go back. After a death or a break it waits for the count to catch up.
        grant.scheduled = self._scheduled = max(self._scheduled, taken)
        grant.lr_scale = self._lr_scale or scale_for_a_mean(len(scene.team.live), scene)


class PeriodicPolicy(OwnStepsPolicy):
    """Every push is an update, and nobody waits. A subclass gives the `terms` of a period."""

    def opened(self, scene: Scene) -> None:
        self._leases.clear()

    def offer(self, worker: int, scene: Scene) -> Span | None:
        return next_whole_batch(worker, scene)

    def contributed(self, lease: Lease, contribution: Contribution) -> None:
        self._leases[lease.worker] = 0  # a flush ends a period early

    def due(self, scene: Scene) -> bool:
        return True

    def threshold(self, scene: Scene) -> int:
        return 1

    def wakes(self) -> bool:
        return False


class RoundsPolicy(OwnStepsPolicy):
    """All workers fetch, step, and push once. The update waits for every one that has stepped.

    With `balance` a round is `steps` batches for each worker that it began with, taken by whoever
    is free. Nobody then knows which lease is a worker's last, so it pushes on a `FLUSH`.
    """

    def __init__(self, steps: int, lr_scale: float | None, balance: bool) -> None:
        super().__init__(steps, lr_scale)
        self._balance = self.balances = balance
        self._width = 1
        self._lent = 0  # in this round
        self._fullest = 0.0  # the most batches for each worker that any round has had
        self._hurried = False  # a pause, and not the loop, is ending this round

    def offer(self, worker: int, scene: Scene) -> Span | None:
        if not (scene.ledger.leases or scene.kept or scene.log.buffer):
            self._leases.clear()
            self._lent = 0
            self._width = sum(map(scene.ledger.supplies, scene.team.live)) or 1
        self._hurried = scene.ledger.halted
        if self._balance:
            full = self._lent >= self._steps * self._width
        else:
            full = self._leases[worker] >= self._steps
        return None if full or worker in scene.log.unfolded else next_whole_batch(worker, scene)

    def terms(self, worker: int) -> tuple[bool, bool]:
        self._lent += 1
        self._leases[worker] += 1
        count = self._leases[worker]
        return count == 1, self._balance or count < self._steps

    def due(self, scene: Scene) -> bool:
        return not (scene.ledger.leases or scene.kept)

    def threshold(self, scene: Scene) -> int:
        return self._width

    def updated(self) -> None:
        if not self._hurried:
            self._fullest = max(self._fullest, self._lent / self._width)

    def summary(self) -> str | None:
        if not 0 < 2 * self._fullest <= self._steps:
            return None
        return (
            f"no round had more than {self._fullest:.3g} of its {self._steps} steps a worker, "
            "because a round ends with its loop. For longer ones, pass epochs=N to run.batches"
        )
