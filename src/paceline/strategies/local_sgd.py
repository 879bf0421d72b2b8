"""Local SGD and DiLoCo (Douillard et al. 2023): rounds of inner steps, and then an outer one."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Policy
from paceline.strategies.base import Algorithm, Via, exchanges_for
from paceline.strategies.own_steps import ModelAveraging, RoundsPolicy


@dataclass(frozen=True, kw_only=True)
class LocalSGD(ModelAveraging):
    """Each worker steps its own optimizer for a round, and then the models are averaged.

    Args:
        steps: the batches in a round, for each worker.
        balance: whether fast workers take over the steps of slow ones, or wait for them. If
            true, a machine whose link costs more than its work brings is set aside.
        via: how tensors travel. The default is servers, or allreduce for the codec powersgd.
        algorithm: the allreduce between hosts. The default is chosen by size.
    """

    name = "local-sgd"
    use = "the link is slow, and an exchange every few batches is affordable"

    steps: int = 16
    balance: bool = True
    via: Via | None = None
    algorithm: Algorithm | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, steps=1)

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        return exchanges_for(self.via, self.algorithm, ("server", "allreduce"))

    def _policy(self) -> Policy:
        return RoundsPolicy(self.steps, self.lr_scale, self.balance)


@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalSGD):
    """Local SGD whose outer step takes the mean change as a gradient, for Nesterov's momentum.

    The paper's steps=500, outer_lr=0.7, outer_momentum=0.9 and lr_scale=1 need hundreds of rounds.

    Args:
        outer_lr: the rate of the outer step.
        outer_momentum: its momentum factor.
    """

    name = "diloco"
    use = "the link is very slow, and the run is long enough for dozens of rounds"

    steps: int = 32
    outer_lr: float = 0.8
    outer_momentum: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, outer_lr=0)
        spec.require_fraction(self.name, self, "outer_momentum")
