"""A model as a list of layers, between any two of which a pipeline may cut.

Layers hand *values* on, which are known by number. A value is a tensor, or anything else that the
mail carries: a size, or the container that one module of an `nn.Sequential` gives the next.
Each comes from one layer, or from the batch, and any later layers may read it.

A layer may overwrite its inputs, as `ReLU(inplace=True)` does. So a stage must be given tensors
of its own, which are not leaves. Within a stage, values pass as they are.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from paceline.errors import UsageError
from paceline.parallel.sequential import ModuleSequence, segments_of

if TYPE_CHECKING:
    from paceline.parallel.traced.tracer import Tracer

Values = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Layer:
    """It looks the model's parameters and buffers up at each call."""

    name: str  # a module's path. Its later calls are path@2 and so on
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: tuple[str, ...]  # by `named_parameters()`, so a tied one is in several layers
    buffers: tuple[str, ...]  # those that it may write, by `named_buffers()`
    function: Callable[..., Values]

    def __call__(self, *values: Any) -> Values:
        return self.function(*values)


@dataclass(frozen=True, eq=False)
class Graph:
    """The graphs of one model have the same layers, but may number their values differently.

    A layer may have no input or no output, and an input of the graph may be unread or an output.
    """

    model: nn.Module
    layers: tuple[Layer, ...]  # in the order in which the model runs them
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # each once
    flatten: Callable[[Sequence[Any], Mapping[str, Any]], Values]  # args, kwargs -> `inputs`
    unflatten: Callable[[Sequence[Any]], Any]  # `outputs` -> what the model returns
    recipe: str = ""  # from which `Splitter.follow` makes this graph in another process

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run all layers here."""
        values = dict(zip(self.inputs, self.flatten(args, kwargs), strict=True))
        for layer in self.layers:
            results = layer(*(values[number] for number in layer.inputs))
            values.update(zip(layer.outputs, results, strict=True))
        return self.unflatten([values[number] for number in self.outputs])


class Splitter:
    """`device` is where this process computes. The default is that of the model's parameters.

    A `mode` stands for all that a trace takes as fixed: the modules' modes and plain attributes,
    `requires_grad` and autocast. These must be in force during the call.
    """

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        self._chain: Graph | None = None
        self._tracer: Tracer | None = None
        if segments := segments_of(model):
            self._chain = _chain(model, segments)
        else:
            from paceline.parallel.traced import tracer  # torch.export takes seconds to import

            self._tracer = tracer.Tracer(model, device)

    def graph(self, args: Sequence[Any], kwargs: Mapping[str, Any], mode: Hashable = None) -> Graph:
        """One that is right for these arguments. Ask for each micro-batch: they are cached."""
        if self._tracer:
            return self._tracer.graph(args, kwargs, mode)
        return self.follow("")

    def follow(self, recipe: str, mode: Hashable = None) -> Graph:
        """The graph with that recipe, whichever others either process has made."""
        if self._tracer:
            return self._tracer.follow(recipe, mode)
        assert self._chain
        return self._chain


def _chain(model: nn.Module, segments: list[ModuleSequence]) -> Graph:
    names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}

    def layer(number: int, segment: ModuleSequence) -> Layer:
        held = nn.ModuleList(segment.modules.values())
        parameters = tuple(names[id(tensor)] for tensor in held.parameters())
        buffers = tuple(names[id(tensor)] for tensor in held.buffers())
        wiring = (number,), (number + 1,)
        return Layer(segment.name, *wiring, parameters, buffers, lambda x: (segment(x),))

    def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        if len(values := (*args, *kwargs.values())) != 1:
            raise UsageError(
                f"the model is an nn.Sequential, which takes one input, but run.backward has "
                f"{len(values)} for it. Pass one, which may be a tuple or a dict."
            )
        return values

    layers = tuple(layer(*numbered) for numbered in enumerate(segments))
    return Graph(model, layers, (0,), (len(layers),), flatten, lambda values: values[0])
