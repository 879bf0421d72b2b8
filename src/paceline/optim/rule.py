"""The server's half of an update rule: what it does besides stepping the script's optimizer."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.messages import Update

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

    def state(self) -> dict[str, Any]:
        """What it has to keep while no lease is out. It may share the rule's memory."""
        return {}

    def restore(self, states: list[dict[str, Any]], weights: Tensors) -> None:
        """Take its part of the states of all shards, however the weights were split among those.

        No two rules have a key in common, so another rule's state leaves this one as new.
        """


def own_part(vectors: Iterable[Tensors], weights: Tensors) -> dict[int, Tensor]:
    """Copies of those of the shards' tensors that go with `weights`, and laid out like them."""
    return {
        index: torch.empty_like(weights[index], dtype=value.dtype).copy_(value)
        for vector in vectors
        for index, value in vector.items()
        if index in weights
    }


def inner(these: Tensors, those: Tensors) -> float:
    """Over the indices that both have. A sparse tensor meets a dense one, or itself."""
    products = [_product(this, those[index]) for index, this in these.items() if index in those]
    if not products:
        return 0.0
    if len({(product.device, product.dtype) for product in products}) > 1:
        return sum([product.item() for product in products])
    return float(sum(torch.stack(products).tolist()))


def _product(this: Tensor, that: Tensor) -> Tensor:
    if this.is_sparse:
        this = this.coalesce()
        rows = that.coalesce().values() if that.is_sparse else that[tuple(this.indices())]
        this, that = this.values(), rows
    if this.dtype in (torch.float32, torch.float64):
        return this.reshape(-1).dot(that.reshape(-1))
    wide = torch.promote_types(this.dtype, torch.float32)
    return torch.vdot(this.reshape(-1).to(wide), that.reshape(-1).to(wide)).real
