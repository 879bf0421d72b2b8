"""Krizhevsky's hybrid ("One weird trick", 2014), with all activations gathered at once.

Each process calls the model on its share of the samples. The first layer of the head swaps its
input for everyone's, so the rest of that same call computes on the whole piece.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.base import LEAD, Arrangement, HeldParameters, Task
from paceline.parallel.tensor.boundary import generators, misshapen
from paceline.parallel.tensor.runner import TensorRunner, copied
from paceline.parallel.tensor.sharded import plain
from paceline.parallel.tensor.team import TensorGroup
from paceline.parallel.values import Inputs, leaves_behind, map_nest, nest_tensors

_TERM, _SUMS = "the trunk's gradients", "their sums"


def share_sizes(samples: int, size: int) -> list[int]:
    """No share is of one sample if it can be helped, since that upsets squeeze and batch norm."""
    busy = max(1, min(size, samples // 2))
    return [(samples + position) // busy for position in range(busy)] + [0] * (size - busy)


@dataclass
class _Crossing:
    """Of the boundary, in one step."""

    sizes: list[int]
    streams: list[tuple[torch.Generator, Tensor]]  # the group's, set aside during the trunk
    ends: list[Tensor] = field(default_factory=list)  # the trunk's output, and the head's input


class HybridRunner(TensorRunner):
    _crossing: _Crossing

    def adopt(self, arrangement: Arrangement, shares: HeldParameters) -> None:
        super().adopt(arrangement, shares)
        assert self._plan.boundary is not None
        self._boundary = self._plan.boundary
        self._forwards[self._dense[self._boundary].module] = torch.compiler.disable(self._cross)

    def run(self, task: Task | None) -> None:
        sizes, (args, kwargs) = self._deal(task)
        seed = int(torch.randint(2**62, (), device="cpu")) + self._team.position
        streams = [(stream, stream.get_state()) for stream in generators(self._station.device)]
        self._crossing = crossing = _Crossing(sizes, streams)
        for stream, _ in streams:
            stream.manual_seed(seed)
        try:
            with self._computing("forward"), self._station.autocast():
                output = map_nest(plain, self._station.model(*args, **kwargs))
                self._check(output)
            ends, gradients = self._loss(task, output)
            with self._computing("backward"):
                torch.autograd.backward(ends, gradients)
                self._finish()
                if any(self._shares.tensors[name].grad is not None for name in self._plan.trunk):
                    raise misshapen(f"for this batch a path goes around {self._boundary}")
                self._back_through_trunk()
        finally:
            crossing.ends.clear()

    def _deal(self, task: Task | None) -> tuple[list[int], Inputs]:
        """A process without samples needs some to reach the head. It borrows the lead's."""
        if task is None:
            sizes, inputs = self._team.take(LEAD, "the inputs")
            return sizes, self._placed(inputs)
        sizes = share_sizes(task.size, self._team.size)
        own, *others = pairwise([0, *accumulate(sizes)])
        inputs = task.inputs(*own)
        if any(tensor.requires_grad for tensor in nest_tensors(inputs)):
            raise UsageError(
                "hybrid gives no gradient to the model's inputs. Detach them, or use "
                "parallel='tensor'."
            )
        for peer, (start, stop) in enumerate(others, 1):
            theirs = task.inputs(start, stop) if stop > start else inputs
            self._team.post(peer, "the inputs", (sizes, copied(theirs)))
        return sizes, self._placed(inputs)

    def _cross(self, x: Tensor) -> Tensor:
        crossing, team = self._crossing, self._team
        size = crossing.sizes[team.position]
        if crossing.ends:
            raise misshapen(f"{self._boundary} is now called twice")
        if x.dim() < 2 or len(x) != (size or crossing.sizes[LEAD]):
            raise misshapen(f"{self._boundary} now gets the shape {list(x.shape)}")
        for stream, state in crossing.streams:
            stream.set_state(state)
        own = x[:size]
        whole = torch.cat(team.trade("the boundary", [own.detach()] * team.size)).contiguous()
        crossing.ends += own, whole.requires_grad_(x.requires_grad)
        if layer := self._layers.get(self._boundary):
            return layer.unsummed(whole)
        module = self._dense[self._boundary].module
        return type(module).forward(module, whole)  # type: ignore[no-any-return]

    def _check(self, output: Any) -> None:
        """The model may take another path than it did for the first batch."""
        if not self._crossing.ends:
            raise misshapen(f"this batch did not reach {self._boundary}")
        in_trunk = leaves_behind(self._crossing.ends[:1])
        in_head = leaves_behind(nest_tensors(output))
        trunk = set(self._plan.trunk)
        for name, parameter in self._shares.tensors.items():
            if parameter in (in_head if name in trunk else in_trunk):
                raise misshapen(f"for this batch a path from {name} goes around {self._boundary}")

    def _back_through_trunk(self) -> None:
        (own, whole), team = self._crossing.ends, self._team
        if whole.grad is None:
            return
        pieces = whole.grad.split(self._crossing.sizes)
        split = self._boundary in self._layers
        mine = (
            team.scatter_sum("the boundary's gradient", pieces) if split else pieces[team.position]
        )
        with _summing({name: self._shares.tensors[name] for name in self._plan.trunk}, team):
            own.backward(mine)  # type: ignore[no-untyped-call]


@contextmanager
def _summing(parameters: Mapping[str, Tensor], team: TensorGroup) -> Iterator[None]:
    """Around backward. Sums the trunk's gradients, and sends each while the next is computed.

    A network's last convolutions have most of its trunk's weights, and its first most of the work.
    So little is left to send when backward ends.

    Two processes swap. More each sum a part of every gradient, for the others. All get the same
    bits, even if some had no gradient for a parameter.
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
