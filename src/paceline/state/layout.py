"""Where each travelling tensor lies in a flat block of memory. The same in every process."""

import math
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from paceline import linux

_ALIGNMENT = 64
_MANY_HOLES = 32 << 20  # bytes


@dataclass(frozen=True, slots=True)
class Entry:
    """A parameter that an optimizer steps, or a buffer. Indices follow the model's order."""

    index: int
    name: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    group: int | None  # counted through all optimizers; None for a buffer
    start: int  # bytes
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def averaged(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def conform(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it, with this entry's type and order in memory."""
        if tensor.stride() == self.stride and tensor.dtype == self.dtype:
            return tensor
        copy = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=tensor.device)
        return copy.copy_(tensor)


class Layout:
    """Tensors of one kind lie together, last layer first, as backward produces their gradients."""

    def __init__(self, tensors: Sequence[tuple[str, Tensor, int | None]]) -> None:
        def place(index: int) -> tuple[bool, str, int, int]:
            _, tensor, group = tensors[index]
            return group is None, str(tensor.dtype), group or 0, -index

        self.size = 0
        entries = []
        for index in sorted(range(len(tensors)), key=place):
            name, tensor, group = tensors[index]
            stride = torch.empty_like(tensor, device="meta", layout=torch.strided).stride()
            stop = self.size + tensor.numel() * tensor.element_size()
            entries.append(
                Entry(
                    index, name, tuple(tensor.shape), stride, tensor.dtype, group, self.size, stop
                )
            )
            self.size = aligned(stop)
        self.size = max(self.size, _ALIGNMENT)
        self.entries = sorted(entries, key=lambda entry: entry.index)

    def in_memory_order(self, indices: Iterable[int]) -> list[Entry]:
        entries = [self.entries[index] for index in indices]
        return sorted([entry for entry in entries if entry.size], key=lambda entry: entry.start)


class Block:
    """Memory for one value of every entry."""

    def __init__(self, layout: Layout, memory: Tensor) -> None:
        self.memory = memory
        self._layout = layout
        self._bytes = memory.numpy().data if memory.is_cpu else None
        self.tensors = [self._view(entry) for entry in layout.entries]

    @classmethod
    def over(cls, layout: Layout, buffer: mmap.mmap, start: int = 0) -> Self:
        memory = torch.frombuffer(buffer, dtype=torch.uint8, count=layout.size, offset=start)
        return cls(layout, memory)

    @classmethod
    def private(cls, layout: Layout) -> Self:
        """Zeroed, and costing nothing until it is touched."""
        return cls.over(layout, mmap.mmap(-1, layout.size, mmap.MAP_PRIVATE))

    def raw(self, index: int) -> memoryview:
        assert self._bytes is not None
        entry = self._layout.entries[index]
        return self._bytes[entry.start : entry.stop]

    def flat(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return self.memory[start:stop].view(dtype)

    def _view(self, entry: Entry) -> Tensor:
        # Each view gets a storage and a version counter of its own. Otherwise saving a parameter
        # would save the block, and autograd would take a write to one tensor for a write to all.
        if self._bytes is None or not entry.size:
            flat = self.flat(entry.start, entry.stop, entry.dtype)
        else:
            flat = torch.frombuffer(self._bytes[entry.start : entry.stop], dtype=entry.dtype)
        return flat.as_strided(entry.shape, entry.stride).data


def aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return math.ceil(size / alignment) * alignment


def flattened(dense: Tensor) -> Tensor:
    """The elements of a tensor without gaps or overlaps, in their order in memory."""
    return dense.as_strided((dense.numel(),), (1,))


def bytes_of(dense: Tensor) -> memoryview:
    return flattened(dense.detach()).view(torch.uint8).numpy().data


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    tensor = torch.empty(list(shape), dtype=dtype, device="cpu")
    bytes_of(tensor)[:] = data
    return tensor


def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps twice as much at the top of its heap.

    Otherwise it returns each piece's activations and gradients, and the next faults them in again.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


class HeapHoles:
    """Counts freed bytes, and returns them whenever they are many.

    Torch asks glibc for aligned memory, which often does not fit where a tensor of that size has
    been. So each of a process's first gradients makes the heap grow, even if it is freed at once.
    """

    def __init__(self) -> None:
        self._freed = 0

    def add(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed >= _MANY_HOLES:
            self._freed = 0
            return_freed_memory()


def return_freed_memory() -> None:
    """After a model's worth of tensors has moved out of the heap, which glibc would keep."""
    linux.trim_heap()
