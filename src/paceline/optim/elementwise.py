"""Optimizers that treat each element by itself, so that any stretch of a vector can be stepped.

The arithmetic is torch's own fused kernels. Only the bookkeeping is here.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

Group = Mapping[str, Any]


class Stepper(Protocol):
    """A parameter's state is a count, and a tensor of its shape for each slot. All start at 0."""

    def slots(self, group: Group) -> tuple[str, ...]: ...

    def count(self, state: Mapping[str, Any]) -> int: ...

    def counted(self, group: Group, count: int) -> int:
        """The count after a step."""

    def step(
        self, group: Group, count: int, weights: Tensor, gradient: Tensor, slots: Sequence[Tensor]
    ) -> None: ...

    def scalars(self, count: int) -> dict[str, Any]:
        """What the optimizer keeps in its state beside the slots."""


class SgdStepper:
    def __init__(self, with_momentum: bool) -> None:
        self._slots = ("momentum_buffer",) if with_momentum else ()

    def slots(self, group: Group) -> tuple[str, ...]:
        return self._slots

    def count(self, state: Mapping[str, Any]) -> int:
        return int(state.get("momentum_buffer") is not None)

    def counted(self, group: Group, count: int) -> int:
        return 1 if group["momentum"] else count

    def step(
        self, group: Group, count: int, weights: Tensor, gradient: Tensor, slots: Sequence[Tensor]
    ) -> None:
        sgd(
            [weights],
            [gradient],
            list(slots) if group["momentum"] else [],
            fused=True,
            weight_decay=float(group["weight_decay"]),
            momentum=float(group["momentum"]),
            lr=float(group["lr"]),
            dampening=group["dampening"] if count else 0.0,  # the first buffer is the gradient
            nesterov=group["nesterov"],
            maximize=group["maximize"],
        )

    def scalars(self, count: int) -> dict[str, Any]:
        return {}


class AdamStepper:
    def __init__(self) -> None:
        self._step = self.scalars(0)["step"]

    def slots(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]

    def count(self, state: Mapping[str, Any]) -> int:
        return int(state.get("step", 0))

    def counted(self, group: Group, count: int) -> int:
        return count + 1

    def step(
        self, group: Group, count: int, weights: Tensor, gradient: Tensor, slots: Sequence[Tensor]
    ) -> None:
        adam(
            [weights],
            [gradient],
            [slots[0]],
            [slots[1]],
            list(slots[2:]),
            [self._step.fill_(count)],
            fused=True,
            decoupled_weight_decay=group["decoupled_weight_decay"],
            amsgrad=group["amsgrad"],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            lr=float(group["lr"]),
            weight_decay=float(group["weight_decay"]),
            eps=group["eps"],
            maximize=group["maximize"],
        )

    def scalars(self, count: int) -> dict[str, Any]:
        wide = torch.get_default_dtype() == torch.float64
        dtype = torch.float64 if wide else torch.float32
        return {"step": torch.tensor(count, dtype=dtype, device="cpu")}


def stepper_for(optimizer: Optimizer, scheduled: bool) -> Stepper | None:
    """None unless the stepper is sure to do what the optimizer would.

    Args:
        scheduled: whether the groups' settings may change from step to step.
    """
    groups = optimizer.param_groups
    stepper: Stepper
    if type(optimizer) is SGD:
        moving = scheduled or any(optimizer.state.values()) or any(g["momentum"] for g in groups)
        stepper = SgdStepper(with_momentum=moving)
    elif type(optimizer) in (Adam, AdamW):
        stepper = AdamStepper()
    else:
        return None
    for group in groups:
        keys = {*stepper.slots(group), *stepper.scalars(0)}
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if (
                group["differentiable"]
                or not parameter.is_cpu
                or parameter.dtype not in (torch.float32, torch.float64)
                or (state and (state.keys() != keys or not stepper.count(state)))
            ):
                return None
    return stepper


def deciding_options(groups: Sequence[Group]) -> list[list[bool]]:
    """While these and the state stay as they are, so does the answer of `stepper_for`."""
    names = ("momentum", "amsgrad", "differentiable")
    return [[bool(group.get(name)) for name in names] for group in groups]
