"""The servers' half of `adaptive`: the sums of the last two blocks of gradients."""

from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.messages import Update
from paceline.optim.products import inner
from paceline.optim.rule import Rule, Tensors, own_part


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

    def state(self) -> dict[str, Any]:
        return {"open_block": self._this, "last_block": self._last}

    def restore(self, states: list[dict[str, Any]], weights: Tensors) -> None:
        self._this = own_part([state.get("open_block", {}) for state in states], weights)
        self._last = own_part([state.get("last_block", {}) for state in states], weights)
        self._last_squared = inner(self._last, self._last)
