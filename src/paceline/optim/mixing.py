"""The arithmetic of gossip. A model is a list of tensors, in the layout's order.

Integer buffers are never mixed, and nor are infinite elements, such as a mask's.
"""

from collections.abc import Sequence

from torch import Tensor

from paceline.optim.rule import Tensors

Model = Sequence[Tensor]


class Mixing:
    """The operations of gossip on a model, which treat its parameters and its buffers apart.

    Args:
        parameters: how many of a model's tensors are parameters, which come before its buffers.
    """

    def __init__(self, parameters: int) -> None:
        self._parameters = parameters

    def replace(self, model: Model, pushed: Tensors) -> None:
        """Take the buffers that a worker's batches have changed, whatever has been mixed since."""
        for index, value in pushed.items():
            if index >= self._parameters:
                model[index].copy_(value)

    def step(self, model: Model, pushed: Tensors) -> None:
        """Subtract the changes that it has made to its parameters."""
        for index, change in pushed.items():
            if index < self._parameters:
                model[index].sub_(change.to(model[index].device))

    def approach(self, model: Model, other: Model, share: float) -> None:
        """Move a model by a share of the way to another."""
        for index in _mixed(model):
            model[index].add_(_gap(model[index], other[index]), alpha=share)

    def give(self, model: Model, other: Model) -> None:
        """Move a model halfway to a copy of another, and turn the copy into what its owner takes.

        For a parameter that is what this model gave up, so the sum over all models is kept whatever
        else moves either. For a buffer it is the average, so a variance cannot turn negative.
        """
        for index in _mixed(model):
            half = _gap(other[index], model[index]).mul_(0.5)
            model[index].sub_(half)
            if index < self._parameters:
                other[index].copy_(half)
            else:
                other[index].add_(half)

    def take(self, model: Model, given: Model) -> None:
        for index in _mixed(model):
            if index < self._parameters:
                model[index].add_(given[index])
            else:
                model[index].copy_(given[index])


def _gap(start: Tensor, end: Tensor) -> Tensor:
    return (end - start).nan_to_num_(0.0, 0.0, 0.0)


def _mixed(model: Model) -> list[int]:
    return [i for i, value in enumerate(model) if value.is_floating_point() or value.is_complex()]
