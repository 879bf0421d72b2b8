"""Delay compensation (Zheng et al. 2017): g + lambda * g * g * (w - w_read).

The product g * g stands in for the diagonal of the Hessian, so this is a first-order estimate of
the gradient at the present weights. The adaptive form keeps r = 0.95 r + 0.05 g * g for each worker
and divides lambda by sqrt(r + 1e-7).
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.messages import Update
from paceline.optim.rule import Rule, Tensors, own_part
from paceline.strategies.dc_asgd import DCASGD

_DECAY = 0.95
_EPSILON = 1e-7


class Compensation(Rule):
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
