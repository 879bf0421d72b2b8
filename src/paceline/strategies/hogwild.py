"""Hogwild (Niu et al. 2011): the workers of one machine step one set of weights, without locks."""

from dataclasses import dataclass

from paceline.coordinator.messages import ExchangeName
from paceline.coordinator.policy import Policy
from paceline.errors import UsageError
from paceline.strategies.asynchronous import Asynchronous, AsyncPolicy


@dataclass(frozen=True, kw_only=True)
class Hogwild(Asynchronous):
    """Each worker steps the weights in shared memory with its own optimizer, in place."""

    name = "hogwild"
    use = "there is one machine, the model is on its CPU, and gradients are sparse"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.look_ahead:
            raise UsageError(
                "hogwild's workers read the shared weights themselves, and cannot look ahead. "
                "Use async:look_ahead=true."
            )

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        return ("shared",)

    def _policy(self) -> Policy:
        return AsyncPolicy(self)
