"""Which values pass between stages, and how they leave one autograd graph and enter another."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from paceline.parallel.graph import Graph, Layer
from paceline.parallel.pipeline import rounding
from paceline.parallel.placement.costs import DATA, LOSS, StagePlacement
from paceline.parallel.values import put_together, taken_apart

Parcel = list[Any]  # the value's form, its tensors, and a note for each
Slot = list[Tensor | None]  # where backward leaves one gradient

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


@dataclass(frozen=True)
class PipelineNode:
    """A stage or an end. Each value goes straight from its maker to every reader."""

    reads: dict[int, list[int]]  # values, by the stage that makes them
    gives: dict[int, list[int]]  # by the stage that reads them
    layers: list[tuple[Layer, list[int]]]  # each with the values that nothing needs after it

    def compute(self, values: dict[int, Any]) -> None:
        """Turn what it reads into what it gives."""
        for layer, spent in self.layers:
            values.update(
                zip(layer.outputs, layer(*(values[v] for v in layer.inputs)), strict=True)
            )
            for value in spent:
                del values[value]


def wire(graph: Graph, placement: StagePlacement) -> dict[int, PipelineNode]:
    layers = {s: graph.layers[start:stop] for s, (start, stop, _) in enumerate(placement.stages)}
    maker = dict.fromkeys(graph.inputs, DATA)
    maker |= {v: s for s, own in layers.items() for layer in own for v in layer.outputs}
    wanted = {s: [v for layer in own for v in layer.inputs] for s, own in layers.items()}
    parts = {s: PipelineNode({}, {}, []) for s in (DATA, *layers, LOSS)}
    for reader, values in (wanted | {LOSS: list(graph.outputs)}).items():
        for value in dict.fromkeys(values):
            if (source := maker[value]) != reader:
                parts[reader].reads.setdefault(source, []).append(value)
                parts[source].gives.setdefault(reader, []).append(value)
    for s, own in layers.items():
        given = {v for values in parts[s].gives.values() for v in values}
        last = {v: n for n, layer in enumerate(own) for v in (*layer.inputs, *layer.outputs)}
        spent = defaultdict(list)
        for value in last.keys() - given:
            spent[last[value]].append(value)
        parts[s].layers.extend((layer, spent[n]) for n, layer in enumerate(own))
    return parts


def needs(parts: dict[int, PipelineNode]) -> list[list[int]]:
    """For each stage, those that it reads from."""
    return [[s for s in part.reads if s != DATA] for stage, part in parts.items() if stage >= 0]


def wrap(
    value: Any, device: torch.device, count: Callable[[Tensor], Any] | None = None
) -> tuple[Parcel, list[GradientEdge]]:
    """Also gives the places where gradients come back in, which keep no output alive."""
    notes, edges = [], []

    def cut(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            edges.append(get_gradient_edge(tensor))
        order = None  # of its dims in memory, on which a later `view` or a kernel's speed depends
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=lambda dim: -(tensor.stride()[dim] or 2**62))
        stays = tensor.is_cpu and device.type != "cpu"
        notes.append([tensor.requires_grad, order, stays, count and count(tensor)])
        return tensor.detach().permute(order) if order else tensor.detach()

    form, tensors = taken_apart(value)
    return [form, [cut(tensor) for tensor in tensors], notes], edges


def unwrap(
    parcel: Parcel, device: torch.device, attach: Callable[[Tensor], Tensor], copy: bool = False
) -> Any:
    """`attach` gets each tensor whose gradient is awaited, in the order of `wrap`'s edges."""
    form, tensors, notes = parcel

    def restore(tensor: Tensor | rounding.Rounded, note: list[Any]) -> Tensor:
        awaited, order, stays, _ = note
        if not isinstance(tensor, Tensor):
            tensor = rounding.decode(tensor, torch.device("cpu") if stays else device)
        tensor = tensor.to(tensor.device if stays else device, copy=copy)
        if order:
            tensor = tensor.permute([order.index(dim) for dim in range(len(order))])
        return attach(tensor.detach()) if awaited else tensor.detach()

    return put_together(form, list(map(restore, tensors, notes)))


def rounded(parcel: Parcel, bits: int, gradients: bool) -> Parcel:
    """Only what is learned is rounded. Masks, positions and the batch's own values stay exact."""
    form, tensors, notes = parcel
    tensors = [
        rounding.encode(tensor, bits, gradients) if awaited or gradients else tensor
        for tensor, (awaited, *_) in zip(tensors, notes, strict=True)
    ]
    return [form, tensors, notes]


def counts_in(parcel: Parcel) -> list[Any]:
    """What `count` has said of each tensor whose gradient is awaited."""
    return [counts for awaited, *_, counts in parcel[2] if awaited]


def entered(tensor: Tensor, slots: list[Slot]) -> Tensor:
    """Unlike a leaf it may be overwritten, and it is freed unless a layer saves it."""
    slots.append([None])
    return StageInput.apply(_ANCHOR, [tensor], slots[-1])  # type: ignore[no-any-return, no-untyped-call]


class StageInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor], slot: Slot) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.slot = slot
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        # Its memory may be some `.grad`'s too, which will be added to while it travels.
        if gradient is not None:  # twice, if the loss reaches it through an object in the output
            ctx.slot[0] = gradient.clone() if ctx.slot[0] is None else ctx.slot[0] + gradient
        return None, None, None
