"""A few numbers that tell whether two processes have loaded the same batch, up to rounding.

Labels, tokens and text must be equal. Floats and images need only be close, because processors
round differently and image libraries decode differently. Checkpoints store summaries, so neither
the fields' names nor the arithmetic here may change.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.coordinator.data_agreement import COLUMNS
from paceline.coordinator.messages import Field, Summary

_SKETCH = 31  # numbers. The distance between two sketches estimates that between their values
_MOST_VALUES = _SKETCH * 2048  # that are read of one field
_MOST_COLUMNS = 1024
_DEEPEST = 6
_HUGE = 1e30
_IMAGES, _FLOATS, _ROUNDING = 0.05, 0.01, 1e-6  # tolerances: two of the spread, one of the size


def summarize(batch: Any) -> Summary:
    fields = defaultdict(list)
    for name, leaf in _leaves(batch, "batch", 0):
        fields[name].append(leaf)
        if (columns := _columns(leaf)) is not None:
            fields[COLUMNS + name].append(columns)
    return {name: _field(leaves) for name, leaves in fields.items()}


def _leaves(node: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Below the top level, the items of a list belong to one field, as a column of samples does."""
    if isinstance(node, Tensor | np.ndarray | np.generic | str | bytes | PurePath | int | float):
        yield name, node
    elif depth > _DEEPEST:
        return
    elif isinstance(node, Mapping):
        for key, value in node.items():
            label = repr(key) if isinstance(key, str | int) else type(key).__name__
            yield from _leaves(value, f"{name}[{label}]", depth + 1)
    elif isinstance(node, list | tuple):
        for index, value in enumerate(node):
            yield from _leaves(value, name if depth else f"{name}[{index}]", depth + 1)
    elif hasattr(node, "__array_interface__"):  # an image of Pillow's
        yield name, np.asarray(node)
    else:
        for key in [*getattr(node, "__dict__", ()), *getattr(node, "__slots__", ())]:
            yield from _leaves(getattr(node, key, None), f"{name}.{key}", depth + 1)


def _columns(leaf: Any) -> np.ndarray | None:
    """A table of floats with each column at one scale, so that a large one hides no other."""
    if not (isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.is_nested):
        return None
    if leaf.layout != torch.strided or leaf.ndim != 2 or not 1 < leaf.shape[1] <= _MOST_COLUMNS:
        return None
    table = leaf.detach().cpu().double().nan_to_num(0, 0, 0).numpy().clip(-_HUGE, _HUGE)
    sizes = np.abs(table).max(0, initial=0)
    scaled: np.ndarray = table / (sizes + min(1e-4 * sizes.max(), 1.0) + 1e-30)
    return scaled


def _field(leaves: list[Any]) -> Field:
    hasher, parts, tolerance = hashlib.sha256(), [], _FLOATS
    read: dict[int, tuple[list[int], np.ndarray]] = {}  # a tensor may be in a batch many times
    for leaf in leaves:
        if isinstance(leaf, str | bytes | PurePath):
            hasher.update(_text(leaf) + b"\0")
            continue
        if id(leaf) not in read:
            read[id(leaf)] = _values(leaf, max(_SKETCH, _MOST_VALUES // len(leaves)))
        shape, values = read[id(leaf)]
        hasher.update(str(shape).encode())
        image = len(shape) > 2 or (len(shape) == 2 and values.dtype == np.uint8)
        if values.dtype.kind == "f" or (image and values.dtype.kind in "biu"):
            parts.append(values)
            tolerance = _IMAGES if image else tolerance
        elif values.dtype.kind != "O":
            hasher.update(
                (values.astype("<i8") if values.dtype.kind in "biu" else values).tobytes()
            )
    if not sum(map(len, parts)):
        return hasher.hexdigest()[:16], "", 0.0
    values = np.concatenate(parts, dtype=np.float64)
    values = values[:: -(-len(values) // _MOST_VALUES)]
    if not (ordinary := np.abs(values) < _HUGE).all():  # a mask's infinities would hide the rest
        hasher.update(np.packbits(ordinary).tobytes())
        values = np.where(ordinary, values, 0.0)
    rows = np.zeros(-(-len(values) // _SKETCH) * _SKETCH)
    rows[: len(values)] = values * _signs()[: len(values)]
    spread, size = np.linalg.norm(values - values.mean()), np.linalg.norm(values)
    sketch = rows.reshape(-1, _SKETCH).sum(0).astype("<f8").tobytes().hex()
    return hasher.hexdigest()[:16], sketch, float(tolerance * spread + _ROUNDING * size)


def _text(leaf: str | bytes | PurePath) -> bytes:
    """Machines may keep the same files in different folders."""
    if isinstance(leaf, bytes):
        return leaf
    text = str(leaf)
    return (os.path.basename(text) if os.path.isabs(text) else text).encode(errors="replace")


def _values(leaf: Any, most: int) -> tuple[list[int], np.ndarray]:
    """Its shape, and at most about so many of its elements."""
    if not isinstance(leaf, Tensor):
        flat = np.asarray(leaf).reshape(-1)
        return list(np.shape(leaf)), flat[:: len(flat) // most | 1]
    tensor = leaf.detach()
    if tensor.is_nested:
        return [], _values(torch.cat([part.flatten() for part in tensor.unbind()]), most)[1]
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    some = tensor.reshape(-1)[:: tensor.numel() // most | 1].cpu()
    return list(leaf.shape), (some.double() if some.is_floating_point() else some).numpy()


@cache
def _signs() -> np.ndarray:
    """NumPy promises that `RandomState` gives the same numbers in every release."""
    return np.random.RandomState(0).randint(2, size=_MOST_VALUES) * 2.0 - 1
