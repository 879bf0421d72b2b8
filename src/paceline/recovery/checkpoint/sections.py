"""One process's part of a checkpoint: a skeleton in NAME.json, its leaves in NAME.safetensors.

`freeze` copies the leaves straight into an image of the safetensors file, which the library's own
writer cannot do. `write` then has one call to hash it and one to write it, both without the GIL.
"""

import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint import files
from paceline.state.stored import LARGEST_HEADER, METADATA, SAFETENSORS_DTYPES, in_safetensors
from paceline.state.tree import DAMAGE, Leaf, Place, skeleton, unflatten

_LINE = 64


@dataclass(frozen=True)
class FrozenSection:
    """The contents of a section's two files."""

    json: bytes
    safetensors: memoryview

    def files(self, name: str) -> dict[str, bytes | memoryview]:
        json, tensors = _paths(Path(), name)
        return {json.name: self.json, tensors.name: self.safetensors}


def freeze(tree: object, name: str) -> FrozenSection:
    """Raises `UsageError`, naming the place within `name`, for what cannot be stored."""
    leaves: dict[str, Leaf] = {}

    def put(leaf: Leaf, place: Place) -> str:
        key = "/".join(map(_word, place[1:])) if len(place) > 1 else "value"
        while key in leaves or key == METADATA:
            key += f"#{len(leaves)}"
        leaves[key] = leaf
        return key

    text = msgspec.json.encode(skeleton(tree, name, put)) + b"\n"
    # The format allows no gaps, so only this order aligns every tensor.
    leaves = dict(sorted(leaves.items(), key=lambda item: -_alignment(item[1])))
    header = _header(leaves)
    if len(text) > files.LARGEST_JSON or len(header) > LARGEST_HEADER:
        raise UsageError(
            f"{name} has too many separate values for a checkpoint: {len(text)} bytes of JSON and "
            f"{len(leaves)} tensors. Gather them into a few arrays or tensors."
        )
    return FrozenSection(text, _image(header, list(leaves.values())))


def write(frozen: FrozenSection, folder: Path, name: str) -> dict[str, str]:
    """Returns each file's checksum. After an `OSError`, nothing of the section is left."""
    contents = {folder / file: data for file, data in frozen.files(name).items()}
    folder.mkdir(exist_ok=True)
    try:
        for path, data in contents.items():
            files.write_durably(path, data)
    except BaseException:
        for path in contents:
            with suppress(OSError):
                path.unlink()
        raise
    return {path.name: files.checksum(data) for path, data in contents.items()}


def read(folder: Path, name: str, lazy: bool = False) -> Any:
    """Raises `Damaged` for what is malformed. It does not verify checksums.

    Tensors come on the CPU. If it is `lazy`, each dense one is a `Stored`, and stays in the file.
    """
    json, tensors = _paths(folder, name)
    text = files.read_json_text(json)
    try:
        with files.reading(tensors):
            unused = in_safetensors(tensors)
        tree = unflatten(msgspec.json.decode(text), lambda key: unused.pop(key).slices, False, lazy)
    except (msgspec.DecodeError, *DAMAGE) as error:
        raise Damaged(f"{folder / name} is malformed: {error!r:.200}") from None
    if unused:
        raise Damaged(f"{json} has no place for the tensor {min(unused)!r:.200}")
    return tree


def _paths(folder: Path, name: str) -> tuple[Path, Path]:
    if not files.is_section_file(f"{name}.json"):
        raise ValueError(f"a section cannot be called {name!r}")
    return folder / f"{name}.json", folder / f"{name}.safetensors"


def _word(key: object) -> str:
    if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63):
        return str(key).encode(errors="backslashreplace").decode()
    return type(key).__name__


def _dtype(leaf: Leaf) -> str | None:
    return SAFETENSORS_DTYPES.get(str(leaf.dtype).removeprefix("torch."))


def _alignment(leaf: Leaf) -> int:
    return leaf.itemsize if isinstance(leaf, Tensor) or _dtype(leaf) else 1


def _header(leaves: dict[str, Leaf]) -> bytes:
    entries: dict[str, Any] = {METADATA: {"format": "pt"}}
    start = 0
    for key, leaf in leaves.items():
        dtype, shape = _dtype(leaf), list(leaf.shape)
        if dtype is None:  # safetensors has no such type, so each element is a row of bytes
            dtype, shape = "U8", [*shape, leaf.itemsize]
        stop = start + leaf.nbytes
        entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = msgspec.json.encode(entries)
    text += b" " * (-(8 + len(text)) % _LINE)
    return struct.pack("<Q", len(text)) + text


def _image(header: bytes, leaves: list[Leaf]) -> memoryview:
    size = len(header) + sum(leaf.nbytes for leaf in leaves)
    memory = np.empty(size + _LINE, np.uint8)  # NumPy asks for huge pages, which fault less often
    image = memory[-memory.ctypes.data % _LINE :][:size].data
    start = len(header)
    image[:start] = header
    for leaf in leaves:
        if room := image[start : start + leaf.nbytes]:
            if isinstance(leaf, Tensor):
                torch.frombuffer(room, dtype=leaf.dtype).view(leaf.shape).copy_(leaf.detach())
            else:
                np.frombuffer(room, leaf.dtype).reshape(leaf.shape)[...] = leaf
        start += len(room)
    return image
