"""Sums the gradients of hybrid's trunk, and sends each while backward computes the next.

A network's last convolutions have most of its trunk's weights, and its first most of the work. So
little is left to send when backward ends.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.tensor.team import TensorGroup

_TERM, _SUMS = "the trunk's gradients", "their sums"


@contextmanager
def summing(parameters: Mapping[str, Tensor], team: TensorGroup) -> Iterator[None]:
    """Around backward. All get the same bits, even if some had no gradient for a parameter.

    Two processes swap. More each sum a part of every gradient, for the others.
    """
    everyone, swap = range(team.size), team.size <= 2

    def send(name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None  # a recomputed layer may have a second
        assert gradient is not None
        if gradient.is_sparse:
            raise UsageError(f"{name} has a sparse gradient, and parallel= needs dense ones.")
        flat = gradient.reshape(-1)
        for member, part in enumerate([flat] * team.size if swap else flat.tensor_split(team.size)):
            team.post(member, _TERM, (name, part))

    with ExitStack() as hooks:
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(partial(send, name))  # type: ignore[no-untyped-call]
                hooks.callback(hook.remove)
        yield
    for member in everyone:
        team.post(member, _TERM, None)
    sums: dict[str, Tensor] = {}
    for member in everyone:
        while letter := team.take(member, _TERM):
            name, part = letter[0], letter[1].to(parameters[letter[0]].device)
            sums[name] = sums[name] + part if name in sums else part
    if not swap:
        for member in everyone:
            team.post(member, _SUMS, sums)
        parts = [team.take(member, _SUMS) for member in everyone]
        sums = {n: torch.cat([each[n].to(sums[n].device) for each in parts]) for n in sums}
    for name, total in sums.items():  # copied, since it may be a term that has yet to leave
        parameter = parameters[name]
        parameter.grad = torch.empty_like(parameter).copy_(total.view(parameter.shape))
