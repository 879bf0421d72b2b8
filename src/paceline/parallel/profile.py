"""Measures a graph's layers one at a time, so it holds one layer's gradients and activations."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from paceline.parallel.graph import Graph, Layer, Values
from paceline.parallel.pipeline import halves
from paceline.parallel.pipeline.wiring import entered
from paceline.parallel.placement.costs import LayerCost, ModelProfile
from paceline.parallel.undoing import undone, unwritten
from paceline.parallel.values import leaves_behind, mapped, tensors_in
from paceline.state import randomness
from paceline.state.absent import is_absent, made_up
from paceline.state.devices import synchronize

_FEWEST, _MOST = 2, 5  # timed passes, after a cold one
_ENOUGH = 0.05  # seconds of them, for one layer

Pace = Callable[[float], None] | None
SetAside = Callable[[Iterable[Tensor]], None]


def profile(
    graph: Graph, values: Sequence[Any], pace: Pace = None, halved: bool = False
) -> ModelProfile:
    """`values` are the graph's inputs for one micro-batch. `pace` is called as the runner calls it.

    If `halved`, it also times each backward pass in two halves. The weights, `.grad`, the buffers,
    the inputs and the random streams stay as they are.
    """
    model = graph.model
    parameters = dict(model.named_parameters())
    device = next(model.parameters(), torch.empty(0)).device
    last_use = {number: layer for layer in graph.layers for number in layer.inputs}
    live: dict[int, Any] = {}
    sizes: dict[int, int] = {}
    constants: set[int] = set()
    counted: set[int] = set()  # values that an earlier layer has saved
    costs = []

    def note(numbers: Sequence[int], results: Sequence[Any]) -> None:
        for number, value in zip(numbers, results, strict=True):
            tensors = tensors_in(value)
            sizes[number] = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
            if not any(tensor.requires_grad for tensor in tensors):
                constants.add(number)
            if number in last_use:
                live[number] = mapped(_leaf, value)

    def cold(layer: Layer, inputs: Values, set_aside: SetAside) -> int:
        """One pass, for the outputs. Returns the bytes that it saves for backward."""
        saved: dict[int, int] = {}

        def pack(tensor: Tensor) -> Tensor:
            if memory := _memory(tensor):
                saved[memory] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        copies = _copies(inputs)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            results = layer(*copies)
        known = {_memory(t) for t in (*model.parameters(), *model.buffers()) if not is_absent(t)}
        for number, value in zip(layer.inputs + layer.outputs, copies + results, strict=True):
            memories = set(map(_memory, tensors_in(value)))
            if number in counted:
                known |= memories
            if memories and memories <= known | saved.keys():
                counted.add(number)
        note(layer.outputs, results)
        set_aside(leaves_behind(tensors_in(results)))  # it may reach other weights than its own
        halves.backward(*_ends(results))
        return sum(size for memory, size in saved.items() if memory not in known)

    note(graph.inputs, values)
    with randomness.preserved(), undone(model), torch.enable_grad():
        for layer in graph.layers:
            inputs = tuple(live[number] for number in layer.inputs)
            with _untouched(model, layer) as set_aside:
                activations = cold(layer, inputs, set_aside)
                forward, backward, *parts = _times(layer, inputs, device, pace, halved)
            weights = {name: parameters[name].nbytes for name in layer.parameters}
            wiring = layer.inputs, layer.outputs
            cost = LayerCost(layer.name, forward, backward, weights, activations, *wiring)
            shares = tuple(part / (backward or 1) for part in parts)
            costs.append(replace(cost, halves=shares or cost.halves))
            for number in layer.inputs:
                if last_use[number] is layer:
                    del live[number]
    frozen = frozenset(name for name, tensor in parameters.items() if not tensor.requires_grad)
    return ModelProfile(
        tuple(costs), sizes, graph.inputs, graph.outputs, frozenset(constants), frozen
    )


def _times(
    layer: Layer, inputs: Values, device: torch.device, pace: Pace, halved: bool
) -> list[float]:
    """Forward and backward, and then the two halves of that."""

    def now() -> float:
        synchronize([device])
        return time.perf_counter()

    def timed(job: Callable[..., Any], *args: Any) -> tuple[Any, float]:
        start = now()
        result = job(*args)
        if pace:
            pace(now() - start)
        return result, now() - start

    def whole() -> tuple[float, float]:
        results, forward = timed(layer, *_copies(inputs))
        return forward, timed(halves.backward, *_ends(results))[1]

    def in_halves() -> tuple[float, float]:
        results = layer(*_copies(inputs))
        forks, first = timed(halves.first_half, *_ends(results))
        return first, timed(halves.second_half, forks)[1]

    def least(one: Callable[[], tuple[float, float]]) -> list[float]:
        passes = [one() for _ in range(_FEWEST)]
        while len(passes) < _MOST and sum(map(sum, passes)) < _ENOUGH:
            passes.append(one())
        return list(map(min, zip(*passes, strict=True)))

    return least(whole) + (least(in_halves) if halved else [])


def _ends(results: Values) -> tuple[list[GradientEdge], list[Tensor]]:
    ends = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    return list(map(get_gradient_edge, ends)), list(map(torch.ones_like, ends))


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _copies(inputs: Values) -> Values:
    """As a stage gets them."""

    def copy(tensor: Tensor) -> Tensor:
        own = tensor.detach().clone()
        return entered(own, []) if tensor.requires_grad else own

    return tuple(mapped(copy, each) for each in inputs)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


@contextmanager
def _untouched(model: nn.Module, layer: Layer) -> Iterator[SetAside]:
    """Puts back its weights, buffers and `.grad`, and the `.grad` of any others set aside.

    Meanwhile its absent weights have made-up values.
    """
    gradients: dict[Tensor, Tensor | None] = {}

    def set_aside(tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            gradients.setdefault(tensor, tensor.grad)
            tensor.grad = None

    weights = [model.get_parameter(name) for name in layer.parameters]
    with unwritten([*weights, *map(model.get_buffer, layer.buffers)]), made_up(weights, dense=True):
        set_aside(weights)
        try:
            yield set_aside
        finally:
            for tensor, gradient in gradients.items():
                tensor.grad = gradient
