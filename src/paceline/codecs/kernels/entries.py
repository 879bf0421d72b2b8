"""Scattered entries: the gaps between them, and writing to them."""

import numpy as np
import torch
from torch import Tensor

from paceline.codecs.formats import Bytes, gap_width
from paceline.codecs.kernels.jit import FLOAT, INT, kernel, reads, writes
from paceline.codecs.memory import Memory
from paceline.errors import ProtocolError


def settle(saved: Memory, indices: Tensor, errors: Tensor) -> None:
    assert saved.residual is not None
    velocity = np.empty(0, np.float32) if saved.velocity is None else saved.velocity.numpy()
    _settle(saved.residual.numpy(), velocity, indices.numpy(), errors.numpy())


def to_gaps(indices: Tensor) -> tuple[int, np.ndarray]:
    short, long = _count_escapes(indices.numpy())
    width = gap_width(len(indices), short, long)
    body = np.empty(len(indices) + short if width == 8 else 2 * (len(indices) + long), np.uint8)
    _to_gaps(indices.numpy(), width // 8, body)
    return width, body


def from_gaps(body: Bytes, width: int, count: int, size: int, device: torch.device) -> Tensor:
    indices = np.empty(count, np.int64)
    if not _from_gaps(body, width // 8, size, indices):
        raise ProtocolError(f"a payload's gaps do not place {count} values among {size} entries")
    return torch.from_numpy(indices)


def add_entries(indices: Tensor, values: Tensor, out: Tensor, alpha: float) -> None:
    _add_entries(indices.numpy(), values.numpy(), out.numpy(), alpha)


def add_fp32(body: Bytes, out: Tensor, alpha: float) -> None:
    _add_fp32(body.view(np.float32), out.numpy(), alpha)


@kernel(writes("float32"), writes("float32"), reads("int64"), reads("float32"))
def _settle(
    residual: np.ndarray, velocity: np.ndarray, indices: np.ndarray, errors: np.ndarray
) -> None:
    for i in range(len(indices)):
        residual[indices[i]] = errors[i]
        if len(velocity):
            velocity[indices[i]] = 0


@kernel(reads("int64"))
def _count_escapes(indices: np.ndarray) -> tuple[int, int]:
    short, long, last = 0, 0, -1
    for i in range(len(indices)):
        gap, last = indices[i] - last - 1, indices[i]
        if gap >= 0xFF:
            short, long = short + gap // 0xFF, long + gap // 0xFFFF
    return short, long


@kernel(reads("int64"), INT, writes("uint8"))
def _to_gaps(indices: np.ndarray, length: int, body: np.ndarray) -> None:
    """A code has `length` bytes, 1 or 2."""
    escape, at, last = (1 << 8 * length) - 1, 0, -1
    for i in range(len(indices)):
        gap, last, code = indices[i] - last - 1, indices[i], escape
        while code == escape:
            code = min(gap, escape)
            body[at + length - 1] = code >> 8
            body[at] = code
            gap, at = gap - code, at + length


@kernel(reads("uint8"), INT, INT, writes("int64"))
def _from_gaps(body: np.ndarray, length: int, size: int, indices: np.ndarray) -> bool:
    """Whether the codes give exactly as many indices as are wanted, and all below `size`."""
    escape, count, position, code = (1 << 8 * length) - 1, 0, 0, 0
    for at in range(0, len(body) - length + 1, length):
        code = body[at] + (256 * body[at + 1] if length == 2 else 0)
        position += code
        if code != escape:
            if count == len(indices):
                return False
            indices[count] = position
            count, position = count + 1, position + 1
    return count == len(indices) and position <= size and code != escape


@kernel(reads("int64"), reads("float32"), writes("float32"), FLOAT)
def _add_entries(indices: np.ndarray, values: np.ndarray, out: np.ndarray, alpha: float) -> None:
    for i in range(len(indices)):
        out[indices[i]] += values[i] * alpha


@kernel(reads("float32"), writes("float32"), FLOAT)
def _add_fp32(values: np.ndarray, out: np.ndarray, alpha: float) -> None:
    for i in range(len(out)):
        out[i] += values[i] * alpha
