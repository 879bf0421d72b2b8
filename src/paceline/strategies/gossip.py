"""AD-PSGD (Lian et al. 2018) and Gossiping SGD (Jin et al. 2016): averaging with random peers."""

import random
from dataclasses import dataclass
from typing import Literal

from paceline.coordinator import spec
from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.own_steps import ModelAveraging, PeriodicPolicy


@dataclass(frozen=True, kw_only=True)
class Gossip(ModelAveraging):
    """Each worker trains a model of its own, and averages it with a random peer's.

    Args:
        mode: under pair both take the average, which is AD-PSGD. Under pull only the one that
            asks does, which is Gossiping SGD.
        steps: a worker commits, and may meet a peer, once in this many batches.
    """

    name = "gossip"
    use = "a server's link would be the bottleneck, and nobody may wait"

    mode: Literal["pair", "pull"] = "pair"
    steps: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, steps=1)

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        return ("gossip",)

    def _policy(self) -> Policy:
        return GossipPolicy(self)


class GossipPolicy(PeriodicPolicy):
    def __init__(self, options: Gossip) -> None:
        super().__init__(options.steps, options.lr_scale)
        self._paired = options.mode == "pair"
        self._random = random.Random(0)
        self._peer: int | None = None

    def terms(self, worker: int) -> tuple[bool, bool]:
        before = self._leases[worker]
        self._leases[worker] += 1
        return before % self._steps == 0, (before + 1) % self._steps != 0

    def peer(self, worker: int, scene: Scene) -> int | None:
        """Pairs are asked for by every other worker, and of the rest.

        So nothing moves a model while its worker awaits an answer, and each average is exact. One
        whose local data has ended is left out, because its model would only pull the others back.
        """
        training = [w for w in scene.team.live if w == worker or scene.ledger.supplies(w)]
        if self._paired:
            others = [] if training.index(worker) % 2 else training[1::2]
        else:
            others = [other for other in training if other != worker]
        self._peer = self._random.choice(others) if others else None
        return self._peer

    def notes(self) -> dict[str, float]:
        return {} if self._peer is None else {"peer": self._peer}
