"""Keeps a model's traces, and finds one that is right for the inputs at hand.

A trace leaves open the batch size, the length of integer inputs, and any other size that has been
seen to vary. It serves all inputs that pass its guards. Other inputs get another trace, as does a
size of 1, which broadcasts.
"""

import json
import warnings
import zlib
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel.graph import Graph, Values
from paceline.parallel.traced.carving import carve
from paceline.parallel.traced.export import FIX, export
from paceline.state import tree

_KEPT = 256  # traces
_MANY = 20

Shapes = list[list[int]]


@dataclass(frozen=True)
class _Trace:
    graph: Graph
    outline: str
    shapes: Shapes
    fits: Callable[[list[int]], bool]


class Tracer:
    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        self._model = model
        self._device = device or next(model.parameters(), torch.empty(0)).device
        self._traces: OrderedDict[tuple[str, Hashable], _Trace] = OrderedDict()  # by use
        self._names: list[str] = []

    def graph(self, args: Sequence[Any], kwargs: Mapping[str, Any], mode: Hashable) -> Graph:
        tensors: list[Tensor] = []
        outline = json.dumps(_outline([tuple(args), kwargs], tensors))
        shapes = [list(tensor.shape) for tensor in tensors]
        sizes = [size for shape in shapes for size in shape]
        for (recipe, its_mode), trace in reversed(self._traces.items()):
            if trace.outline == outline and its_mode == mode and trace.fits(sizes):
                return self.follow(recipe, mode)
        seen = [trace.shapes for trace in self._traces.values() if trace.outline == outline]
        free = [
            [
                dim
                for dim, size in enumerate(tensor.shape)
                if size > 1
                and (
                    dim < (1 if tensor.is_floating_point() else 2)
                    or any(other[index][dim] != size for other in seen)
                )
            ]
            for index, tensor in enumerate(tensors)
        ]
        try:
            return self._trace(outline, shapes, free, mode)
        except UsageError:
            if not any(free):
                raise
        return self._trace(outline, shapes, [[] for _ in shapes], mode)

    def follow(self, recipe: str, mode: Hashable) -> Graph:
        if (recipe, mode) in self._traces:
            self._traces.move_to_end((recipe, mode))
            return self._traces[recipe, mode].graph
        outline, shapes, free, _ = json.loads(recipe)
        graph = self._trace(outline, shapes, free, mode)
        if graph.recipe != recipe:
            raise UsageError(
                "the model's forward takes different steps in two processes of one group. It must "
                "not depend on the process, nor on the kind of device."
            )
        return graph

    def _trace(self, outline: str, shapes: Shapes, free: Shapes, mode: Hashable) -> Graph:
        def example(dtype: torch.dtype) -> Tensor:
            tensors.append(torch.empty(shapes[len(tensors)], dtype=dtype, device=self._device))
            return tensors[-1]

        def arguments(given: Iterator[Tensor]) -> Any:
            return _filled(json.loads(outline), lambda dtype: next(given))

        tensors: list[Tensor] = []
        _filled(json.loads(outline), example)
        exported = export(self._model, tensors, free, arguments)
        layers, inputs, sizes, outputs, places = carve(self._model, exported)
        self._check_names([layer.name for layer in layers])
        rebuild = exported.rebuild

        def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
            given: list[Tensor] = []
            _outline([tuple(args), kwargs], given)
            return *given, *(given[index].shape[dim] for index, dim in sizes)

        def unflatten(values: Sequence[Any]) -> Any:
            return rebuild([place(values) for place in places])

        graph = Graph(self._model, layers, inputs, outputs, flatten, unflatten)
        wiring = [sizes, outputs, [(layer.name, layer.inputs, layer.outputs) for layer in layers]]
        recipe = json.dumps([outline, shapes, free, zlib.crc32(repr(wiring).encode())])
        graph = replace(graph, recipe=recipe)
        self._traces[recipe, mode] = _Trace(graph, outline, shapes, exported.fits)
        if len(self._traces) == _MANY:
            warnings.warn(
                f"the pipeline has traced the model {_MANY} times, which is slow. Either its "
                "forward fixes a size that varies, or an attribute or a plain argument keeps "
                "changing. Pad to a few lengths, and keep what changes in a buffer.",
                stacklevel=1,
            )
        if len(self._traces) > _KEPT:
            self._traces.popitem(last=False)
        return graph

    def _check_names(self, names: list[str]) -> None:
        self._names = self._names or names
        if names != self._names:
            odd = ", ".join(sorted(set(names) ^ set(self._names))) or "their order"
            raise UsageError(
                f"the model runs other layers than it did when it was split ({odd}). A pipeline "
                f"needs the same ones for every batch, in training and evaluation mode. {FIX}"
            )


def _outline(node: Any, tensors: list[Tensor]) -> Any:
    """Plain data for all but the tensors' shapes and elements. It appends the tensors."""

    def refuse(*_: object) -> NoReturn:
        raise UsageError(
            f"one of the model's inputs is a {type(node).__name__}, which a trace would take for a "
            "constant. Pass a tensor."
        )

    if isinstance(node, Tensor):
        tensors.append(node)
        return ["tensor", str(node.dtype).removeprefix("torch."), node.dim()]
    if isinstance(node, Mapping):
        return ["dict", [[_outline(part, tensors) for part in pair] for pair in node.items()]]
    if isinstance(node, list | tuple):
        items = [_outline(item, tensors) for item in node]
        if fields := getattr(node, "_fields", None):
            return ["named", fields, items]
        return ["list" if isinstance(node, list) else "tuple", items]
    return ["constant", tree.skeleton(node, "one of the model's inputs", refuse)]


def _filled(outline: Any, tensor: Callable[[torch.dtype], Tensor]) -> Any:
    match outline:
        case ["tensor", dtype, _]:
            return tensor(getattr(torch, dtype))
        case ["dict", pairs]:
            return {_filled(key, tensor): _filled(value, tensor) for key, value in pairs}
        case ["named", fields, items]:
            return namedtuple("Inputs", fields)(*(_filled(item, tensor) for item in items))
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_filled(item, tensor) for item in items)
    return tree.unflatten(outline[1], bytes, gpu=False)
