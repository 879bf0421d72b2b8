"""Finds the tensors of a piece, and the dimension along which each has the rows."""

from typing import Any

import torch
from torch import Tensor

from paceline.worker.cutting.tape import is_plain
from paceline.worker.data.rows import RowFinder, UnclearRows, parse


def tensors_of(batch: Any) -> dict[str, Tensor]:
    return {node.name: node.value for node in parse(batch).walk() if is_plain(node.value)}


def inputs_of(batch: Any, rows: int) -> tuple[dict[str, Tensor], list[int | None], bool]:
    """Also whether it has other data, of which the body may make further tensors."""
    leaves, tensors = [node for node in parse(batch).walk() if not node.rebuild], tensors_of(batch)
    others = any(node.is_array or node.is_sequence for node in leaves if node.name not in tensors)
    try:
        found = RowFinder().rows(batch)
        columns = found.columns() if found.count == rows else {}
    except UnclearRows:
        columns = {}
    places = {
        name: (0 if name in columns else None) if columns else _only_place(tensor.shape, rows)
        for name, tensor in tensors.items()
    }
    if any(places[name] is None and tensor.ndim for name, tensor in tensors.items()):
        # Integers may be offsets into such a tensor, and must not go out of range.
        places = {
            name: places[name] if t.is_floating_point() else None for name, t in tensors.items()
        }
    return tensors, [*places.values()], others or not tensors


def _only_place(shape: torch.Size, rows: int) -> int | None:
    places = [place for place, size in enumerate(shape[:2]) if size == rows]
    return places[0] if len(places) == 1 else None
