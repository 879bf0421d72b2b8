"""Writes safetensors files, one tensor at a time, which the library's own writer cannot do."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import msgspec
import numpy as np

from paceline.state.stored import METADATA, SAFETENSORS_DTYPES
from paceline.state.tree import Leaf, memory_of

LINE = 64  # bytes, to which the first tensor is aligned


def dtype_of(leaf: Leaf) -> str | None:
    """Its type's name in the format, if it has one."""
    return SAFETENSORS_DTYPES.get(str(leaf.dtype).removeprefix("torch."))


def lay_out(leaves: Mapping[str, Leaf]) -> tuple[bytes, list[Leaf]]:
    """The file's header, and the leaves in the order in which their bytes follow it."""
    # The format allows no gaps, so only this order aligns every tensor.
    leaves = dict(sorted(leaves.items(), key=lambda item: -_alignment(item[1])))
    entries: dict[str, Any] = {METADATA: {"format": "pt"}}
    start = 0
    for key, leaf in leaves.items():
        dtype, shape = dtype_of(leaf), list(leaf.shape)
        if dtype is None:  # safetensors has no such type, so each element is a row of bytes
            dtype, shape = "U8", [*shape, leaf.dtype.itemsize]
        stop = start + leaf.nbytes
        entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = msgspec.json.encode(entries)
    text += b" " * (-(8 + len(text)) % LINE)
    return struct.pack("<Q", len(text)) + text, list(leaves.values())


def write(file: BinaryIO, header: bytes, leaves: Iterable[Leaf]) -> None:
    file.write(header)
    for leaf in leaves:
        file.write(memory_of(leaf))
    file.flush()


def _alignment(leaf: Leaf) -> int:
    return 1 if isinstance(leaf, np.ndarray) and not dtype_of(leaf) else leaf.dtype.itemsize
