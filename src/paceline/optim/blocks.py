"""The servers' half of `adaptive`: the sums of the last two blocks of gradients."""

import torch
from torch import Tensor

from paceline.core.messages import Update
from paceline.optim.products import inner
from paceline.optim.rule import Rule, Tensors


class Blocks(Rule):
    def __init__(self) -> None:
        self._this: dict[int, Tensor] = {}
        self._last: dict[int, Tensor] = {}
        self._last_squared = 0.0

    def correct(self, update: Update, gradients: dict[int, Tensor], weights: Tensors) -> None:
        for index, gradient in gradients.items():
            if index not in self._this:
                self._this[index] = torch.zeros_like(weights[index])
            self._this[index].add_(gradient)

    def measure(self) -> list[float]:
        this, self._this = self._this, {}
        values = [inner(this, self._last), inner(this, this), self._last_squared]
        self._last, self._last_squared = this, values[1]
        return values
