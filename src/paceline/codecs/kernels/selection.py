"""Adding a gradient to what is saved up and finding the large sums, in one pass over memory.

To find the largest, a strided sample gives a floor that somewhat more than enough should exceed,
and exactly the largest are taken from those. A misleading sample costs a second look, and never
changes the result.
"""

import math

import numpy as np
import torch
from torch import Tensor

from paceline.codecs import plain
from paceline.codecs.formats import LARGEST
from paceline.codecs.kernels import lanes
from paceline.codecs.kernels.jit import FLOAT, INT, kernel, part, reads, writes
from paceline.codecs.memory import FAINTEST, Memory

_CHUNK = 512
_NONE = np.empty(0, np.float32)


def above(gradient: Tensor, factor: float, saved: Memory, theta: float) -> tuple[Tensor, Tensor]:
    indices, values = _advance(_arrays(gradient, factor, saved), factor, saved, theta)
    return torch.from_numpy(indices), torch.from_numpy(values)


def largest(gradient: Tensor, factor: float, saved: Memory, count: int) -> tuple[Tensor, Tensor]:
    if not count:
        return plain.largest(gradient, factor, saved, count)
    arrays = new, residual, _ = _arrays(gradient, factor, saved)
    stride = min(max(count // 32, 32), 256)
    while math.gcd(stride, len(new)) > 1:  # or it would see only some columns
        stride += 1
    sample = [array[::stride].copy() for array in arrays]
    sizes = np.abs(_advance(sample, factor, saved, 0.0)[1])
    rank = int(count / stride + 3 * math.sqrt(count / stride)) + 2
    floor = _floor(sizes, rank)
    indices, values = _advance(arrays, factor, saved, floor)
    while len(indices) < count and floor:
        rank *= 4
        floor = _floor(sizes, rank)
        sums = residual if len(residual) else new
        indices, values = _advance([sums, _NONE, _NONE], 1.0, Memory(), floor)
    if len(indices) > count:
        sizes = np.abs(values)
        sizes.partition(-count)
        ties = np.count_nonzero(sizes[-count:] == sizes[-count])
        _keep(indices, values, sizes[-count], ties)
    return torch.from_numpy(indices[:count]), torch.from_numpy(values[:count])


def _arrays(gradient: Tensor, factor: float, saved: Memory) -> list[np.ndarray]:
    if saved.residual is None and factor != 1:
        gradient = gradient * factor
    return [_NONE if t is None else t.numpy() for t in (gradient, saved.residual, saved.velocity)]


def _floor(sizes: np.ndarray, rank: int) -> float:
    """Just below the rank-th largest, so that its equals pass too."""
    if rank > len(sizes):
        return 0.0
    sizes.partition(-rank)
    return float(np.nextafter(sizes[-rank], np.float32(0)))


def _advance(
    arrays: list[np.ndarray], factor: float, saved: Memory, floor: float
) -> tuple[np.ndarray, np.ndarray]:
    # Room for all, of which only the pages that are written take memory.
    indices, values = np.empty(len(arrays[0]), np.int64), np.empty(len(arrays[0]), np.float32)
    count = _sweep(*arrays, factor, saved.momentum, saved.nesterov, floor, indices, values)
    return indices[:count], values[:count]


@part
def _saturate(value: np.float32) -> np.float32:
    return lanes.clamp(value, np.float32(LARGEST))


@part
def _decay(velocity: np.float32, momentum: np.float32) -> np.float32:
    return (np.float32(0) if abs(velocity) <= np.float32(FAINTEST) else velocity) * momentum


@part
def _collect(
    sums: np.ndarray, start: int, floor: float, indices: np.ndarray, values: np.ndarray, count: int
) -> int:
    whole = len(sums) // lanes.SCAN * lanes.SCAN
    for first in range(0, whole, lanes.SCAN):
        mask = lanes.beyond(sums, first, floor)
        while mask:
            i = first + lanes.lowest_bit(mask)
            indices[count], values[count] = start + i, _saturate(sums[i])
            count, mask = count + 1, mask & mask - 1
    for i in range(whole, len(sums)):
        if abs(sums[i]) > floor:
            indices[count], values[count] = start + i, _saturate(sums[i])
            count += 1
    return count


@kernel(
    *(reads("float32"), writes("float32"), writes("float32")),
    *(FLOAT, FLOAT, INT, FLOAT, writes("int64"), writes("float32")),
)
def _sweep(
    gradient: np.ndarray,
    residual: np.ndarray,
    velocity: np.ndarray,
    factor: float,
    momentum: float,
    nesterov: int,
    floor: float,
    indices: np.ndarray,
    values: np.ndarray,
) -> int:
    """An empty array is one that the encoder does not keep. Returns how many exceed the floor."""
    if not len(residual):
        return _collect(gradient, 0, floor, indices, values, 0)
    count = 0
    for start in range(0, len(gradient), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        h, u, v = gradient[chunk], velocity[chunk], residual[chunk]
        if not len(velocity):
            for i in range(len(h)):
                v[i] = _saturate(v[i] + h[i] * factor)
        elif nesterov:
            for i in range(len(h)):
                step = h[i] * factor
                u[i] = speed = _decay(_saturate(u[i] + step), momentum)
                v[i] = _saturate(v[i] + (step + speed))
        else:
            for i in range(len(h)):
                u[i] = speed = _saturate(_decay(u[i], momentum) + h[i] * factor)
                v[i] = _saturate(v[i] + speed)
        count = _collect(v, start, floor, indices, values, count)
    return count


@kernel(writes("int64"), writes("float32"), FLOAT, INT)
def _keep(indices: np.ndarray, values: np.ndarray, least: float, ties: int) -> None:
    """Move to the front those above `least`, and the first `ties` of those equal to it."""
    count = 0
    for i in range(len(values)):
        size = abs(values[i])
        indices[count], values[count] = indices[i], values[i]
        tied = size == least
        count += (size > least) | (tied & (ties > 0))
        ties -= tied
