"""Tensors whose bytes are still in a file or a message, and go from there straight into place.

A file is read a chunk at a time and never mapped, so it takes none of the process's memory.
"""

import copy
import ctypes
import math
import mmap
import os
import struct
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

import msgspec
import torch
from torch import Tensor

from paceline.errors import Damaged
from paceline.state.devices import current_gpu
from paceline.state.layout import bytes_of

T = TypeVar("T")

CHUNK = 4 << 20  # bytes
LARGEST_HEADER = 100_000_000  # safetensors reads no more
METADATA = "__metadata__"
SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}

_SMALL = 4096  # bytes, which are not worth a read of their own
_GPU = "the GPU to load on"  # a key of `deepcopy`'s memo

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _OpenFile:
    """It is closed with its last extent, and can be read until then even if it is deleted."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.fd, self.name = os.dup(file.fileno()), name
        self.closing = weakref.finalize(self, os.close, self.fd)


@dataclass(frozen=True)
class Extent:
    """Bytes of a file."""

    file: _OpenFile
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def read_into(self, room: memoryview, offset: int) -> None:
        while room:
            try:
                count = os.preadv(self.file.fd, [room], self.start + offset)
            except OSError as error:
                raise Damaged(f"{self.file.name} cannot be read: {error.strerror}") from None
            if not count:
                raise Damaged(f"{self.file.name} has been cut short while it was being read")
            room, offset = room[count:], offset + count


Slice = bytes | Extent


@dataclass(frozen=True, eq=False)
class Stored:
    """A dense tensor, whose elements in row-major order are the bytes of `slices`."""

    dtype: torch.dtype
    shape: torch.Size
    slices: Sequence[Slice] = field(repr=False)
    on_gpu: bool = False  # when it was written

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.slices))

    def load(self, gpu: torch.device | None = None) -> Tensor:
        """A new tensor. One that left a GPU goes to `gpu`, or to the current one, if any."""
        gpu = gpu or current_gpu() or torch.device("cpu")
        tensor = torch.empty(self.shape, dtype=self.dtype, device=gpu if self.on_gpu else "cpu")
        self.copy_to(tensor)
        return tensor

    def copy_to(self, target: Tensor) -> None:
        """As `target.copy_` would: the target may have any device, strides and dtype."""
        target = target.detach()
        if target.shape != self.shape:
            raise ValueError(f"{list(self.shape)} elements cannot go into {list(target.shape)}")
        if type(target) is not Tensor:  # it may not be divisible
            target.copy_(self.load(torch.device("cpu")))
            return
        offset = 0
        for part in _chunks(target, CHUNK // self.dtype.itemsize):
            plain = part.is_contiguous() and not (part.is_conj() or part.is_neg())
            direct = plain and part.is_cpu and part.dtype == self.dtype
            room = part if direct else torch.empty(part.shape, dtype=self.dtype, device="cpu")
            read_into(self.slices, bytes_of(room), offset)
            offset += room.nbytes
            if not direct:
                part.copy_(room)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        return self.load(memo.get(_GPU))


def loaded(tree: T, gpu: torch.device | None = None) -> T:
    """A copy that shares nothing with the tree, and has a tensor in place of each `Stored`."""
    memo: dict[Any, Any] = {_GPU: gpu}
    return copy.deepcopy(tree, memo)


def holds_stored(tree: object) -> bool:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple | deque):
        return any(map(holds_stored, tree))
    return isinstance(tree, Stored)


def copy_into(target: Tensor, value: "Tensor | Stored") -> None:
    if isinstance(value, Stored):
        value.copy_to(target)
    else:
        target.copy_(value)


def read_into(slices: Sequence[Slice], room: memoryview, offset: int = 0) -> None:
    """Fill `room` with the bytes of the slices, from `offset` on."""
    for each in slices:
        if (count := min(len(each) - offset, len(room))) > 0:
            if isinstance(each, Extent):
                each.read_into(room[:count], offset)
            else:
                room[:count] = memoryview(each)[offset : offset + count]
            room = room[count:]
        offset = max(0, offset - len(each))


class Spool:
    """A temporary file for state that has to wait. If the disk is full, that stays in memory."""

    def __init__(self) -> None:
        self._file: _OpenFile | None = None
        self._size = 0

    def keep(self, data: bytes | memoryview) -> Slice:
        if len(data) > _SMALL:
            with suppress(OSError):
                self._file = self._file or _temporary_file()
                if os.pwrite(self._file.fd, data, self._size) == len(data):
                    self._size += len(data)
                    return Extent(self._file, self._size - len(data), len(data))
        return bytes(data)


def in_file(tensor: Tensor) -> Tensor:
    """A copy on the CPU whose memory is an unnamed file, which the system may page out.

    If the disk is full it is the tensor itself.
    """
    if tensor.nbytes > _SMALL and tensor.is_contiguous():
        with suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile() as file:
            file.write(bytes_of(tensor))
            file.flush()
            flat = torch.from_file(
                file.name, True, tensor.numel(), dtype=tensor.dtype, device="cpu"
            )
            return flat.view(tensor.shape).data
    return tensor


def drop_pages(mapped: Tensor) -> None:
    """Of a tensor from `in_file`. They are read again when it is next used."""
    address, size = ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(mapped.nbytes)
    ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[_Count]
    data_offsets: tuple[_Count, _Count]


def in_safetensors(path: Path) -> dict[str, Stored]:
    """Reads only the header. Raises `OSError`, or `ValueError` if the file is malformed."""
    with path.open("rb") as file:
        size, (length,) = (
            os.fstat(file.fileno()).st_size,
            struct.unpack("<Q", file.read(8).ljust(8)),
        )
        if length > min(size - 8, LARGEST_HEADER):
            raise ValueError(f"a header cannot have {length} bytes")
        header, source = file.read(length), _OpenFile(file, str(path))
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = {k: msgspec.json.decode(v, type=_Entry) for k, v in raw.items() if k != METADATA}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"its header is malformed: {error}") from None
    dtypes = {word: getattr(torch, name) for name, word in SAFETENSORS_DTYPES.items()}
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        (start, stop), dtype = entry.data_offsets, dtypes.get(entry.dtype)
        if dtype is None:
            raise ValueError(f"{name:.200} has the unknown type {entry.dtype:.20}")
        if start != end or stop - start != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"{name:.200} does not have its own bytes")
        extent, end = Extent(source, 8 + length + start, stop - start), stop
        tensors[name] = Stored(dtype, torch.Size(entry.shape), [extent])
    if 8 + length + end != size:
        raise ValueError(f"it has {size} bytes, and its header says {8 + length + end}")
    return tensors


def _chunks(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most so many elements, in row-major order."""
    if tensor.numel() <= most:
        yield tensor
    elif (row := tensor.numel() // len(tensor)) <= most:
        yield from tensor.split(most // row)
    else:
        for each in tensor:
            yield from _chunks(each, most)


def _temporary_file() -> _OpenFile:
    def release(fd: int, owner: int) -> None:
        if os.getpid() == owner:  # a loader's processes may still have it open
            os.ftruncate(fd, 0)
        os.close(fd)

    with tempfile.TemporaryFile(prefix="paceline-") as temporary:
        file = _OpenFile(temporary, f"a temporary file in {tempfile.gettempdir()}")
    file.closing.detach()
    weakref.finalize(file, release, file.fd, os.getpid())
    return file
