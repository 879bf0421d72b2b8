"""Where momentum alone will carry the weights in the next s updates.

With a momentum buffer v and factor m, the updates to come move the weights by

    -rate * v * (m + m^2 + ... + m^s)  =  -rate * v * m * (1 - m^s) / (1 - m)

whatever their own gradients add. Nesterov's form reads the buffer one decay later, which gives
another factor m. In Adam, v is the bias-corrected first moment over the denominator and m is beta1;
the denominator, which changes a hundred times more slowly, is taken to stay as it is.

Plain SGD has no momentum. What is known of its future is the sum that waits in the server's buffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from paceline.optim.lars import LARS

KNOWN = (SGD, Adam, AdamW, RMSprop, LARS)


def has_momentum(optimizer: Optimizer) -> bool:
    return type(optimizer) in KNOWN and any(map(_momentum, optimizer.param_groups))


def predict(optimizers: Sequence[Optimizer], updates: float) -> dict[Tensor, Tensor]:
    """New tensors, for the parameters that have momentum here."""
    predicted = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups if type(optimizer) in KNOWN else ():
            m = _momentum(group)
            reach = updates if m == 1 else m * (1 - m**updates) / (1 - m)
            for parameter in group["params"] if reach else ():
                state = optimizer.state.get(parameter)
                if state and parameter.requires_grad:
                    ahead = _carried(parameter.data, state, group, reach)
                    if ahead is not None:
                        predicted[parameter] = ahead
    return predicted


def preview(optimizers: Sequence[Optimizer], sums: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """New tensors, for the parameters that plain SGD is about to step with these `sums`."""
    return {
        parameter: parameter.data.add(sums[parameter], alpha=-float(group["lr"]))
        for optimizer in optimizers
        if type(optimizer) is SGD
        for group in optimizer.param_groups
        if not (group["momentum"] or group["maximize"])
        for parameter in group["params"]
        if parameter in sums
    }


def _momentum(group: dict[str, Any]) -> float:
    return float(group["betas"][0] if "betas" in group else group["momentum"])


def _carried(
    weights: Tensor, state: dict[str, Any], group: dict[str, Any], reach: float
) -> Tensor | None:
    rate = float(group["lr"])
    if "exp_avg" in state:
        first, second = (1 - float(beta) ** float(state["step"]) for beta in group["betas"])
        squares = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        start, moment = weights, state["exp_avg"]
        if weights.is_complex():  # Adam takes each number for two real ones
            start, moment, squares = map(torch.view_as_real, (start, moment, squares))
        denominator = squares.div(second).sqrt_().add_(group["eps"])
        ahead = torch.addcdiv(start, moment, denominator, value=-rate * reach / first)
        return torch.view_as_complex(ahead) if weights.is_complex() else ahead
    if "velocity" in state:  # LARS, whose buffer includes the rate
        return weights.add(state["velocity"], alpha=-reach)
    if (buffer := state.get("momentum_buffer")) is not None:
        later = group["momentum"] if group.get("nesterov") else 1
        return weights.add(buffer, alpha=-rate * reach * later)
    return None
