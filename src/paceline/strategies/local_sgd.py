"""Local SGD and DiLoCo (Douillard et al. 2023): rounds of inner steps, and then an outer one."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.strategies.base import Policy, Strategy
from paceline.strategies.own_steps import RoundsPolicy


@dataclass(frozen=True, kw_only=True)
class LocalSGD(Strategy):
    """Each worker steps its own optimizer for a round, and the servers average the models.

    Args:
        steps: the batches in a round, for each worker.
        balance: whether fast workers take over the steps of slow ones, or wait for them.
    """

    name = "local-sgd"
    use = "the link is slow, and an exchange every few batches is affordable"
    _needs_server = True
    _steps_locally = True
    _own_optimizer = True

    steps: int = 16
    balance: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, steps=1)

    def _policy(self) -> Policy:
        return RoundsPolicy(self.steps, self.balance)


@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalSGD):
    """Local SGD whose servers take the mean change as a gradient, for Nesterov's momentum.

    Args:
        outer_lr: the rate of the servers' step.
        outer_momentum: its momentum factor.
    """

    name = "diloco"
    use = "the link is very slow, and the run is long enough for dozens of rounds"

    steps: int = 500
    outer_lr: float = 0.7
    outer_momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, outer_lr=0)
        spec.require_fraction(self.name, self, "outer_momentum")
