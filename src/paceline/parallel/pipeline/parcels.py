"""Values on their way between stages: out of one autograd graph, and into another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from paceline.parallel.history import nodes_behind
from paceline.parallel.values import put_together, taken_apart

Parcel = list[Any]  # the value's form, its tensors, and a note for each
Slot = list[Tensor | None]  # where backward leaves one gradient

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def wrap(value: Any, device: torch.device) -> tuple[Parcel, list[GradientEdge]]:
    """Also gives the places where gradients come back in, which keep no output alive."""
    notes, edges = [], []

    def cut(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            edges.append(get_gradient_edge(tensor))
        order = None  # of its dims in memory, on which a later `view` or a kernel's speed depends
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=lambda dim: -(tensor.stride()[dim] or 2**62))
        notes.append([tensor.requires_grad, order, tensor.is_cpu and device.type != "cpu"])
        return tensor.detach().permute(order) if order else tensor.detach()

    form, tensors = taken_apart(value)
    return [form, [cut(tensor) for tensor in tensors], notes], edges


def unwrap(
    parcel: Parcel, device: torch.device, attach: Callable[[Tensor], Tensor], copy: bool = False
) -> Any:
    """`attach` gets each tensor whose gradient is awaited, in the order of `wrap`'s edges."""
    form, tensors, notes = parcel

    def restore(tensor: Tensor, note: list[Any]) -> Tensor:
        awaited, order, stays = note
        tensor = tensor.to(tensor.device if stays else device, copy=copy)
        if order:
            tensor = tensor.permute([order.index(dim) for dim in range(len(order))])
        return attach(tensor.detach()) if awaited else tensor.detach()

    return put_together(form, list(map(restore, tensors, notes)))


def entered(tensor: Tensor, slots: list[Slot]) -> Tensor:
    """Unlike a leaf it may be overwritten, and it is freed unless a layer saves it."""
    slots.append([None])
    return _Entry.apply(_ANCHOR, [tensor], slots[-1])  # type: ignore[no-any-return, no-untyped-call]


def repeatable(edges: list[GradientEdge]) -> bool:
    """Whether backward may run twice. A function in Python, or a compiled one, may mind that."""
    nodes = nodes_behind(edge.node for edge in edges)
    return all(getattr(node, "_forward_cls", _Entry) is _Entry for node in nodes)


def fill_slots(edges: list[GradientEdge], gradients: list[Tensor]) -> None:
    """A backward pass that leaves out the parameters, and keeps the graph."""
    if edges:
        torch.autograd.backward(edges, gradients, retain_graph=True, inputs=[_ANCHOR])


class _Entry(torch.autograd.Function):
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
