"""Buffers in an allreduce. Floats are averaged, and the rest go through the coordinator."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from paceline.coordinator.rounds import Apply
from paceline.state.devices import copy_all, moved
from paceline.state.layout import bytes_of, from_bytes
from paceline.state.replica import Replica

_CPU = torch.device("cpu")


def exact_bytes(replica: Replica, buffers: Mapping[int, Tensor]) -> dict[int, bytes]:
    """Those that are not averaged, for a `GradientReady`."""
    counts = [index for index in buffers if not replica.layout.entries[index].averaged]
    values = moved([buffers[index] for index in counts], [_CPU] * len(counts))
    return {i: bytes(bytes_of(v.contiguous())) for i, v in zip(counts, values, strict=True)}


def load_buffers(
    replica: Replica, update: Apply, floats: Mapping[int, Tensor] | Sequence[Tensor]
) -> list[int]:
    """Overwrite the committed ones that it touches, and return those. It scales no `floats`."""
    buffers = [index for index in update.touched if index >= replica.buffers.start]
    targets = [replica.committed[index] for index in buffers]
    values = [
        from_bytes(update.exact[i], target.dtype, target.shape) if i in update.exact else floats[i]
        for i, target in zip(buffers, targets, strict=True)
    ]
    copy_all(targets, values)
    return buffers
