"""The layers that can be split, and the shapes of their shards."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

Style = Literal["column", "row"]


@dataclass(frozen=True)
class Dense:
    module: nn.Module
    weight: str  # as in `named_parameters()`
    bias: str | None
    inputs: int
    outputs: int
    transposed: bool  # the weight is inputs by outputs
    obstacle: str | None  # to splitting it

    def width(self, style: Style) -> int:
        return self.outputs if style == "column" else self.inputs

    def dim(self, style: Style) -> int:
        """Of the weight, along which it is split."""
        return int((style == "row") != self.transposed)

    @property
    def parameters(self) -> list[str]:
        return [self.weight, self.bias] if self.bias else [self.weight]


def shard_sizes(width: int, size: int) -> tuple[int, ...]:
    """As DTensor cuts: the last ones may be shorter, or empty."""
    full = -(-width // size)
    return tuple(max(0, min(full, width - full * position)) for position in range(size))


def dense_layers(model: nn.Module) -> dict[str, Dense]:
    """Each `nn.Linear`, and Hugging Face's `Conv1D`, unless its forward or weight is special."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    layers = {}
    for name, module in model.named_modules():
        forward = vars(module).get("forward", type(module).forward)
        transposed = getattr(forward, "__qualname__", "") == "Conv1D.forward" and (
            forward.__module__.startswith("transformers.")
        )
        if forward is not nn.Linear.forward and not transposed:
            continue
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or "bias" not in module._parameters:  # pruned or parametrized
            continue
        own = [p for p in (weight, bias) if p is not None]
        obstacle = None
        if any(owners[id(p)] > 1 for p in own):
            obstacle = "its parameters are tied to another module's"
        elif any(p._backward_hooks or p._post_accumulate_grad_hooks for p in own):
            obstacle = "its parameters have hooks, which expect the whole gradient"
        outputs, inputs = reversed(weight.shape) if transposed else weight.shape
        bias_name = None if bias is None else names[id(bias)]
        layers[name] = Dense(
            module, names[id(weight)], bias_name, inputs, outputs, transposed, obstacle
        )
    return layers


@contextmanager
def overridden(forwards: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """The modules' hooks still run, around these."""
    for module, forward in forwards.items():
        vars(module)["forward"] = partial(_with_one_argument, forward)
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _with_one_argument(forward: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, *kwargs.values())
