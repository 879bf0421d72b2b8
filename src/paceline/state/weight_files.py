"""The safetensors files of `join(weights=)`, and which of their tensors is which of the model's."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.state import pretrained
from paceline.state.conversion import as_loaded
from paceline.state.stored import Stored, in_safetensors, read_into

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SAMPLE = 256  # bytes of each tensor, by which two machines' files are compared


class WeightFiles:
    """It reads only their headers. Of two tensors with one key, the later path's counts."""

    def __init__(self, paths: Paths, model: nn.Module) -> None:
        listed: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
        if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
            raise UsageError(
                "weights= must be the path of a safetensors file or of a folder, or a list of "
                f"those, not {type(paths).__name__}."
            )
        self.name = f"weights={', '.join(map(str, listed))}"
        self._stored: dict[str, Stored] = {}
        self._keys = pretrained.keys_in_files(model)
        wanted = {key for keys in self._keys.values() for key in keys}
        self.paths = [Path(path).expanduser() for path in listed]
        for path in self.paths:
            headers = map(_header, _files_at(path))
            tensors = {key: stored for header in headers for key, stored in header.items()}
            for transformer in pretrained.transformers_in(model):
                tensors = as_loaded(transformer, tensors, wanted)
            self._stored |= tensors
        self._unused = set(self._stored)

    def match(self, tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
        """Those that it has, by the same names. A tied tensor may be stored under any of its."""
        found = {}
        for name, tensor in tensors.items():
            if present := [key for key in self._keys[id(tensor)] if key in self._stored]:
                self._unused.difference_update(present)
                found[name] = self._fitting(present[0], tensor)
        return found

    def missing(self, names: Sequence[str]) -> UsageError:
        others = f" It has {_some(sorted(self._unused))} instead." if self._unused else ""
        return UsageError(
            f"{self.name} lacks {_some(names)}.{others} Build the model that the files were saved "
            "from. Make a new part, such as a head, outside the meta device, and it keeps its "
            "values."
        )

    def remarks(self) -> list[str]:
        if not self._unused:
            return []
        return [f"the model does not use {_some(sorted(self._unused))} of {self.name}"]

    def _fitting(self, key: str, tensor: Tensor) -> Stored:
        stored = self._stored[key]
        if stored.shape != tensor.shape:
            raise UsageError(
                f"{key} has the shape {list(stored.shape)} in {self.name}, and "
                f"{list(tensor.shape)} in the model. Build the model with the sizes that it was "
                "saved with."
            )
        quantized = stored.dtype.itemsize == 1 or not stored.dtype.is_floating_point
        if stored.dtype != tensor.dtype and quantized and tensor.is_floating_point():
            raise UsageError(
                f"{key} is {stored.dtype} in {self.name}, and {tensor.dtype} in the model. "
                "paceline cannot read quantized weights, so use files of 16 bits or more."
            )
        return stored


def sample_of(tensors: Mapping[str, Stored]) -> str:
    """A digest of a few bytes from the middle of each."""
    hasher = xxhash.xxh3_64()
    for name, stored in tensors.items():
        room = memoryview(bytearray(min(_SAMPLE, stored.nbytes)))
        read_into(stored.slices, room, (stored.nbytes - len(room)) // 2)
        hasher.update(name.encode() + room)
    return hasher.hexdigest()


def _files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(
            f"weights={path} does not exist on this machine. Give a safetensors file or a folder, "
            "which every machine must have. For a model on the Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    if path.is_dir():
        return _files_in(path)
    return _indexed(path) if path.suffix == ".json" else [path]


def _files_in(folder: Path) -> list[Path]:
    """In the order in which transformers looks."""
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if (folder / _INDEX).is_file():
        return _indexed(folder / _INDEX)
    if files := sorted(folder.glob("*.safetensors")):
        return files
    if pickles := sorted(path for path in folder.iterdir() if path.suffix in _PICKLES):
        raise _refusal_of_pickle(pickles[0])
    raise UsageError(f"weights={folder} holds no .safetensors file. Give the model's own folder.")


def _indexed(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_text())["weight_map"].values()
        return sorted({index.parent / name for name in names})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{index} is not an index of safetensors files. Download or save the model again."
        ) from None


def _header(file: Path) -> dict[str, Stored]:
    if file.suffix in _PICKLES:
        raise _refusal_of_pickle(file)
    try:
        return in_safetensors(file)
    except OSError as error:
        cause = f"it cannot be read ({error.strerror})"
    except ValueError as error:
        cause = f"that is no sound safetensors file ({error})"
    raise UsageError(f"weights= needs {file}, but {cause}. Download or copy it again.")


def _refusal_of_pickle(file: Path) -> UsageError:
    return UsageError(
        f"{file} is a pickle, which can run code when it is read, and weights= takes only "
        "safetensors. Convert it once, with safetensors.torch.save_file(torch.load(...), ...) or "
        "with from_pretrained and save_pretrained."
    )


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
