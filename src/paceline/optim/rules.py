"""Which update rule each strategy has on its servers, and the rules that are only a few lines."""

from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.messages import Update
from paceline.optim.compensation import Compensation
from paceline.optim.lbfgs import ShardedLBFGS
from paceline.optim.rule import Rule, Tensors, inner, own_part
from paceline.strategies import DCASGD, EASGD, Adaptive, DiLoCo, LocalSGD, Sandblaster
from paceline.strategies.base import Strategy


class Outer(Rule):
    """The outer step, on servers or on every worker, when workers push changes of the weights.

    With D the update's combined push, m = momentum * m + D and w = w - rate * (D + momentum * m).
    That is DiLoCo's outer step (Douillard et al. 2023), and by default plain subtraction. Like an
    optimizer's, its momentum outlasts an edit of the weights.
    """

    steps = True

    def __init__(self, rate: float = 1.0, momentum: float = 0.0) -> None:
        self._rate = rate
        self._momentum = momentum
        self._velocity: dict[int, Tensor] = {}

    def step(self, changes: Tensors, weights: Tensors) -> None:
        for index, change in changes.items():
            weights[index].sub_(change, alpha=self._rate)
            if self._momentum:
                if index in self._velocity:
                    self._velocity[index].mul_(self._momentum).add_(change)
                else:
                    self._velocity[index] = change.clone()
                weights[index].sub_(self._velocity[index], alpha=self._rate * self._momentum)

    def state(self) -> dict[str, Any]:
        return {"outer_momentum": self._velocity}

    def restore(self, states: list[dict[str, Any]], weights: Tensors) -> None:
        saved = [state.get("outer_momentum", {}) for state in states]
        self._velocity = own_part(saved, weights) if self._momentum else {}


class Blocks(Rule):
    """The servers' half of `adaptive`: the sums of the last two blocks of gradients."""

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


def rule_for(strategy: Strategy) -> Rule:
    match strategy:
        case Adaptive():
            return Blocks()
        case DCASGD():
            return Compensation(strategy)
        case DiLoCo():
            return Outer(strategy.outer_lr, strategy.outer_momentum)
        case LocalSGD() | EASGD():
            return Outer()
        case Sandblaster():
            return ShardedLBFGS(strategy.history)
    return Rule()
