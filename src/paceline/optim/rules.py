"""Which update rule each strategy has on its servers, and the rules that are short."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.messages import Update
from paceline.coordinator.policy import Strategy
from paceline.optim.lbfgs import ShardedLBFGS
from paceline.optim.rule import Rule, Tensors, inner, own_part
from paceline.strategies import DCASGD, EASGD, Adaptive, DiLoCo, LocalSGD, Sandblaster

_DECAY = 0.95
_EPSILON = 1e-7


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


class Compensation(Rule):
    """Delay compensation (Zheng et al. 2017): g + lambda * g * g * (w - w_read).

    The product g * g stands in for the diagonal of the Hessian, so this is a first-order estimate
    of the gradient at the present weights. The adaptive form keeps r = 0.95 r + 0.05 g * g for
    each worker, and divides lambda by sqrt(r + 1e-7).
    """

    def __init__(self, options: DCASGD) -> None:
        self._adaptive = options.adaptive
        usual = 2.0 if options.adaptive else 0.04
        self._strength = usual if options.strength is None else options.strength
        self._read: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        self._squares: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)

    def released(self, worker: int, weights: Tensors) -> None:
        read = self._read[worker]
        for index, value in weights.items():
            read[index] = read[index].copy_(value) if index in read else value.clone()

    def correct(self, update: Update, gradients: dict[int, Tensor], weights: Tensors) -> None:
        (term,) = update.terms
        read, squares = self._read[term.worker], self._squares[term.worker]
        for index, gradient in gradients.items():
            precise = torch.promote_types(gradient.dtype, torch.float32)
            curvature = gradient.to_dense().to(precise).abs().square_()
            if self._adaptive:
                if index not in squares:
                    squares[index] = torch.zeros_like(curvature)
                squares[index].lerp_(curvature, 1 - _DECAY)
                curvature.mul_(squares[index].add(_EPSILON).rsqrt_())
            correction = (weights[index] - read[index]).mul_(curvature)
            if gradient.is_sparse:
                gradient = gradients[index] = gradient.coalesce()
                correction = correction.sparse_mask(gradient)
            gradient.add_(correction, alpha=self._strength)

    def forget(self, worker: int) -> None:
        self._read.pop(worker, None)
        self._squares.pop(worker, None)

    def state(self) -> dict[str, Any]:
        """What a worker has read is left out, since its next lease fetches."""
        return {"squares_by_worker": dict(self._squares)}

    def restore(self, states: list[dict[str, Any]], weights: Tensors) -> None:
        self._squares.clear()
        for state in states if self._adaptive else ():
            for worker, squares in state.get("squares_by_worker", {}).items():
                self._squares[worker] |= own_part([squares], weights)
