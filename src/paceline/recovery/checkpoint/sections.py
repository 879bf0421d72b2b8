"""One process's part of a checkpoint: a skeleton in NAME.json, its leaves in NAME.safetensors.

`freeze` copies the leaves straight into an image of the safetensors file, so that training
can go on. `write` then has one call to hash it and one to write it, both without the GIL. `stream`
needs no memory for a copy.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import torch

from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint import files
from paceline.state import tensor_files
from paceline.state.free_memory import has_room
from paceline.state.stored import LARGEST_HEADER, METADATA, copy_into, in_safetensors
from paceline.state.tensor_files import LINE
from paceline.state.tree import DAMAGE, Leaf, Place, skeleton, unflatten


@dataclass(frozen=True)
class FrozenSection:
    """The contents of a section's two files."""

    json: bytes
    safetensors: memoryview

    def files(self, name: str) -> dict[str, bytes | memoryview]:
        json, tensors = _paths(Path(), name)
        return {json.name: self.json, tensors.name: self.safetensors}


def freeze(tree: object, name: str) -> FrozenSection:
    """Raises `UsageError`, naming the place within `name`, for what cannot be stored.

    Raises `MemoryError` if the copy would take too much of the memory that is free.
    """
    text, header, leaves = _lay_out(tree, name)
    return FrozenSection(text, _image(header, leaves))


def stream(tree: object, name: str, create: Callable[[str], BinaryIO]) -> dict[str, BinaryIO]:
    """Write it straight from its leaves, into files by name. Raises `UsageError` too."""
    text, header, leaves = _lay_out(tree, name)
    opened = {path.name: create(path.name) for path in _paths(Path(), name)}
    json, tensors = opened.values()
    json.write(text)
    json.flush()
    tensor_files.write(tensors, header, leaves)
    return opened


def _lay_out(tree: object, name: str) -> tuple[bytes, bytes, list[Leaf]]:
    leaves: dict[str, Leaf] = {}

    def put(leaf: Leaf, place: Place) -> str:
        key = "/".join(map(_word, place[1:])) if len(place) > 1 else "value"
        while key in leaves or key == METADATA:
            key += f"#{len(leaves)}"
        leaves[key] = leaf
        return key

    text = msgspec.json.encode(skeleton(tree, name, put)) + b"\n"
    header, ordered = tensor_files.lay_out(leaves)
    if len(text) > files.LARGEST_JSON or len(header) > LARGEST_HEADER:
        raise UsageError(
            f"{name} has too many separate values for a checkpoint: {len(text)} bytes of JSON and "
            f"{len(leaves)} tensors. Gather them into a few arrays or tensors."
        )
    return text, header, ordered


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


def _image(header: bytes, leaves: list[Leaf]) -> memoryview:
    size = len(header) + sum(leaf.nbytes for leaf in leaves)
    if not has_room(size, torch.device("cpu")):
        raise MemoryError
    memory = np.empty(size + LINE, np.uint8)  # NumPy asks for huge pages, which fault less often
    image = memory[-memory.ctypes.data % LINE :][:size].data
    start = len(header)
    image[:start] = header
    for leaf in leaves:
        if room := image[start : start + leaf.nbytes]:
            if isinstance(leaf, np.ndarray):
                np.frombuffer(room, leaf.dtype).reshape(leaf.shape)[...] = leaf
            else:
                with torch.no_grad():
                    copy_into(torch.frombuffer(room, dtype=leaf.dtype).view(leaf.shape), leaf)
        start += len(room)
    return image
