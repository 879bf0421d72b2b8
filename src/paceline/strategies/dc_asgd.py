"""Delay-compensated asynchronous SGD (Zheng et al. 2017). Its rule is `optim.rules`."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.policy import Policy
from paceline.strategies.asynchronous import Asynchronous, AsyncPolicy


@dataclass(frozen=True, kw_only=True)
class DCASGD(Asynchronous):
    """Apply each gradient as it arrives, corrected for how far the weights have moved since.

    Args:
        adaptive: whether the correction is divided by the root mean square of recent gradients.
        strength: the method's lambda. The default is 0.04, or 2 if it is adaptive.
    """

    name = "dc-asgd"
    use = "async with plain SGD loses accuracy, and the servers can hold a model for each worker"

    adaptive: bool = False
    strength: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, strength=0)

    def _policy(self) -> Policy:
        return AsyncPolicy(self)
