"""The server's half of an update rule: what it does besides stepping the script's optimizer."""

from collections.abc import Mapping

from torch import Tensor

from paceline.core.messages import Update

Tensors = Mapping[int, Tensor]
"""By index in the layout."""


class Rule:
    """As it stands, the plain rule, which does nothing more. It sees one shard's parameters."""

    consults = False
    """Whether an update is `question` and `obey`, in place of a step of the optimizer."""

    steps = False
    """Whether an update is its `step`. Workers then clip, step the optimizer and schedule it."""

    def reset(self, weights: Tensors) -> None:
        """The script may have given the parameters other values."""

    def correct(self, update: Update, gradients: dict[int, Tensor], weights: Tensors) -> None:
        """See some of an update's gradient before it is clipped, and perhaps replace it."""

    def step(self, changes: Tensors, weights: Tensors) -> None:
        raise NotImplementedError

    def measure(self) -> list[float]:
        """The numbers that the policy has asked for, which are summed over the shards."""
        raise NotImplementedError

    def question(self, gradients: Tensors, weights: Tensors) -> list[float]:
        """The measure that the policy must rule on."""
        raise NotImplementedError

    def obey(self, ruling: list[float], weights: Tensors) -> None:
        raise NotImplementedError

    def trial(self, weights: Tensors) -> Tensors:
        """The parameters for which workers are to compute on other values than the committed."""
        return {}

    def released(self, worker: int, weights: Tensors) -> None:
        """The worker is about to compute on these."""

    def forget(self, worker: int) -> None:
        """The worker is lost."""
