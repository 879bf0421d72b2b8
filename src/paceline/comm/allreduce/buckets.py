"""The stretches of memory in which a gradient is reduced."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from paceline.state.layout import Entry, Layout, aligned

_SMALLEST, _LARGEST = 256 << 10, 4 << 20  # bytes
_FEWEST = 8  # buckets, where tensors allow, so that the link does not wait long for the first
_LARGEST_GAP = 64 << 10  # that is cheaper to send than to leave out


@dataclass(frozen=True)
class Bucket:
    start: int
    stop: int
    dtype: torch.dtype
    indices: frozenset[int]  # the tensors that it waits for
    of_buffers: bool


def make_buckets(layout: Layout, indices: Sequence[int]) -> list[Bucket]:
    """In the order in which backward is likely to complete them.

    Small tensors are packed together and large ones are cut. Buckets shrink towards the first
    layers, since what leaves last has no computation to hide behind.
    """
    entries = [entry for entry in layout.in_memory_order(indices) if entry.averaged]
    runs: list[list[Entry]] = []
    remaining = sum(entry.size for entry in entries)
    limit, largest = 0, min(_LARGEST, remaining // _FEWEST)
    for entry in entries:
        if runs and _joins(runs[-1], entry, limit):
            runs[-1].append(entry)
        else:
            runs.append([entry])
            limit = max(_SMALLEST, min(largest, remaining // 2))
        remaining -= entry.size
    runs.sort(key=lambda run: (run[0].group is None, -min(entry.index for entry in run)))
    return [bucket for run in runs for bucket in _cut(run)]


def _joins(run: list[Entry], entry: Entry, limit: int) -> bool:
    last = run[-1]
    size = last.stop - run[0].start
    return (
        (entry.stop - run[0].start <= limit or size < _LARGEST_GAP)
        and entry.start - last.stop <= _LARGEST_GAP
        and (last.dtype, last.group is None) == (entry.dtype, entry.group is None)
    )


def _cut(run: list[Entry]) -> Iterator[Bucket]:
    start, stop = run[0].start, run[-1].stop
    size = aligned(math.ceil((stop - start) / math.ceil((stop - start) / _LARGEST)))
    indices = frozenset(entry.index for entry in run)
    for offset in range(start, stop, size):
        yield Bucket(offset, min(offset + size, stop), run[0].dtype, indices, run[0].group is None)
