"""An activation of which each process has some columns, while the model's code sees all of it.

A DTensor would not do here: it refuses plain operands and many operators, and draws other random
numbers than the unsplit model. This runs elementwise operators on the shard, and gathers before any
other, so no answer rests on a shard alone. It works below autograd, which treats it as any tensor.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.tensor.team import TensorGroup
from paceline.torch_internals import disabled_torch_function, tree_leaves, tree_map_only

aten = torch.ops.aten

ALIASES = {aten.detach, aten.alias}
SHAPE_ONLY = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.rand_like, aten.randn_like}
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu mish silu softplus threshold"
_UNTAGGED = {
    *(name + end for name in _ACTIVATIONS.split() for end in ("", "_", "_backward")),
    *("_to_copy", "native_dropout", "native_dropout_backward"),
}


def elementwise(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it gives a column of its result from that column of its operands."""
    if any(argument.is_out for argument in func._schema.arguments):
        return False
    if func.overloadpacket is aten._to_copy and kwargs.get("device") not in (None, args[0].device):
        return False
    if func.namespace == "aten" and func.overloadpacket.__name__ in _UNTAGGED:
        return True
    return (
        torch.Tag.pointwise in func.tags
        and torch.Tag.nondeterministic_seeded not in func.tags
        and [str(result.type) for result in func._schema.returns] == ["Tensor"]
    )


@dataclass
class _SharedData:
    """Aliases share it. Once gathered it stays so, and views and writes go to the whole."""

    team: TensorGroup
    width: int
    tensor: Tensor
    gathered: bool = False

    def part(self) -> Tensor:
        return self.team.part(self.tensor) if self.gathered else self.tensor

    def whole(self) -> Tensor:
        if not self.gathered:
            self.tensor, self.gathered = self.team.gather(self.tensor, self.width), True
        return self.tensor


class Sharded(Tensor):
    memory: _SharedData

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, memory: _SharedData) -> "Sharded":
        held = memory.tensor
        shape = (*held.shape[:-1], memory.width)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=held.dtype, device=held.device)
        self.memory = memory
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, operator = args[0], func.overloadpacket
        if operator in ALIASES:
            return Sharded(first.memory)
        if operator in SHAPE_ONLY:  # so dropout draws the whole mask, as the unsplit model does
            return func(_blank(first), *args[1:], **kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise UsageError(
                f"{operator.__name__} changes the shape of a split layer's output in place. "
                "Use the form without the underscore."
            )
        shards = [leaf.memory for leaf in tree_leaves((args, kwargs)) if _apart(leaf)]
        writes = func._schema.is_mutable
        if shards and elementwise(func, args, kwargs) and (_apart(first) or not writes):
            team, width = shards[0].team, shards[0].width
            if operator is aten.native_dropout:  # CUDA's
                scales, mask = func(_blank(first).fill_(1), *args[1:], **kwargs)
                return Sharded(
                    _SharedData(team, width, first.memory.part() * team.part(scales))
                ), mask

            def part(tensor: Tensor) -> Tensor:
                if tensor.shape[-1:] != (width,):  # it is broadcast
                    return _whole(tensor)
                return tensor.memory.part() if isinstance(tensor, Sharded) else team.part(tensor)

            args, kwargs = tree_map_only(Tensor, part, (args, kwargs))
            result = func(*args, **kwargs)
            return first if writes else Sharded(_SharedData(team, width, result))
        args, kwargs = tree_map_only(Sharded, _whole, (args, kwargs))
        result = func(*args, **kwargs)
        return first if writes and result is args[0] else result

    # These read the memory without an operator.

    def numpy(self, *, force: bool = False) -> Any:
        return self.memory.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.memory.whole().tolist()

    def data_ptr(self) -> int:
        return self.memory.whole().data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded(shape={list(self.shape)}, dtype={self.dtype})"


def _apart(leaf: object) -> bool:
    return isinstance(leaf, Sharded) and not leaf.memory.gathered


def _whole(tensor: Tensor) -> Tensor:
    return tensor.memory.whole() if isinstance(tensor, Sharded) else tensor


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, team: TensorGroup, width: int, lazily: bool) -> Tensor:
        ctx.team = team
        memory = _SharedData(team, width, part.detach())
        return Sharded(memory) if lazily else memory.whole()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        ctx.team.require_together()
        return part_of(gradient, ctx.team), None, None, None


class _TakeShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, team: TensorGroup) -> Tensor:
        ctx.how = team, tensor.shape[-1], _apart(tensor)
        part = tensor.memory.part() if isinstance(tensor, Sharded) else team.part(tensor)
        return part.detach().contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return joined(gradient, *ctx.how), None


def joined(part: Tensor, team: TensorGroup, width: int, lazily: bool) -> Tensor:
    """All processes' columns as one tensor: a plain one, or a `Sharded`."""
    return _Join.apply(part, team, width, lazily)  # type: ignore[no-any-return, no-untyped-call]


def part_of(tensor: Tensor, team: TensorGroup) -> Tensor:
    return _TakeShard.apply(tensor, team)  # type: ignore[no-any-return, no-untyped-call]


def plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Sharded):
        return tensor
    team = tensor.memory.team
    return joined(part_of(tensor, team), team, tensor.shape[-1], lazily=False)
