"""Elastic averaging (Zhang et al. 2015), and its forms for a cluster (You et al. 2017)."""

from dataclasses import dataclass
from typing import Literal

from paceline.coordinator import spec
from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Policy
from paceline.strategies.own_steps import ModelAveraging, PeriodicPolicy, RoundsPolicy


@dataclass(frozen=True, kw_only=True)
class EASGD(ModelAveraging):
    """Each worker trains a model of its own, which is tied to a centre as if by a spring.

    Args:
        mode: async moves the centre as each worker arrives, and sync once all have. Under
            lock-free the workers of one machine move it themselves, in shared memory.
        steps: a worker meets the centre once in this many batches.
        beta: they then move towards each other by beta / N of their distance.
        momentum: Nesterov's, in a worker's steps, which makes it EAMSGD.
    """

    name = "easgd"
    use = "the link is slow, and nobody may wait for a round"

    mode: Literal["async", "sync", "lock-free"] = "async"
    steps: int = 10
    beta: float = 0.9
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, steps=1)
        spec.require_fraction(self.name, self, "beta", "momentum")

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        return ("shared",) if self.mode == "lock-free" else ("server",)

    def _policy(self) -> Policy:
        if self.mode == "sync":
            return ElasticRoundsPolicy(self.steps, self.lr_scale, balance=False)
        return ElasticPolicy(self.steps, self.lr_scale)


class ElasticRoundsPolicy(RoundsPolicy):
    averaged = False


class ElasticPolicy(PeriodicPolicy):
    """The centre comes with the lease on which a worker pushes, so it is at most a batch old."""

    averaged = False
    flush_fetches = True

    def terms(self, worker: int) -> tuple[bool, bool]:
        self._leases[worker] += 1
        last = self._leases[worker] % self._steps == 0
        return last, not last
