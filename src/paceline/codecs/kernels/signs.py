"""To and from signs with two means, a block at a time, so that memory is read only once."""

from typing import Any

import numpy as np
from torch import Tensor

from paceline.codecs.formats import LARGEST, Bytes
from paceline.codecs.kernels import lanes
from paceline.codecs.kernels.jit import FLOAT, INT, kernel, part, reads, unordered, writes

_RUN = 4096  # the most entries that are summed in float32


def to_signs(
    gradient: Tensor, factor: float, residual: Tensor | None, block: int, best: bool
) -> tuple[np.ndarray, np.ndarray]:
    size, feedback = len(gradient), residual is not None
    means = np.empty(2 * -(-size // block), np.float32)
    bits = np.empty(-(-size // 8), np.uint8)
    sums = np.empty(min(block, size), np.float32) if residual is None else residual.numpy()
    _to_signs(gradient.numpy(), factor, sums, feedback, block, best, means, bits)
    return means, bits


def add_signs(means: Bytes, bits: Bytes, block: int, out: Tensor, alpha: float) -> None:
    _add_signs(means.view(np.float32), bits, block, out.numpy(), alpha)


@unordered
def _totals(values: np.ndarray, pivot: float, zero: Any) -> tuple[float, float, np.int32]:
    """Of the entries below the pivot and of the others, in the type of `zero`; and the others."""
    low, high, count = zero, zero, np.int32(0)
    for i in range(len(values)):
        value = values[i]
        low += np.float32(0) if value >= pivot else value
        high += value if value >= pivot else np.float32(0)
        count = np.int32(count + (value >= pivot))
    return low, high, count


@part
def _means(values: np.ndarray, pivot: float) -> tuple[np.float32, np.float32, float]:
    """The two means, and the sum of squares that they account for."""
    lows, highs, count = 0.0, 0.0, 0
    for start in range(0, len(values), _RUN):
        run = values[start : start + _RUN]
        below, above, number = _totals(run, pivot, np.float32(0))
        if not (np.isfinite(below) and np.isfinite(above)):
            below, above, number = _totals(run, pivot, 0.0)
        lows, highs, count = lows + below, highs + above, count + number
    low, high = lows / max(1, len(values) - count), highs / max(1, count)
    return np.float32(low), np.float32(high), low * lows + high * highs


@part
def _pack(values: np.ndarray, pivot: float, bits: np.ndarray) -> None:
    whole = len(values) // 8
    for i in range(whole):
        bits[i] = lanes.at_least(values, 8 * i, pivot)
    if len(values) % 8:
        bits[whole] = 0
        for i in range(8 * whole, len(values)):
            bits[whole] |= (values[i] >= pivot) << i % 8


@part
def _add(bits: np.ndarray, low: float, high: float, out: np.ndarray) -> None:
    whole = len(out) // 8
    for i in range(whole):
        lanes.add_either(out, 8 * i, bits[i], low, high)
    for i in range(8 * whole, len(out)):
        out[i] += high if bits[whole] >> i % 8 & 1 else low


@kernel(
    reads("float32"), FLOAT, writes("float32"), INT, INT, INT, writes("float32"), writes("uint8")
)
def _to_signs(
    gradient: np.ndarray,
    factor: float,
    residual: np.ndarray,
    feedback: int,
    block: int,
    best: int,
    means: np.ndarray,
    bits: np.ndarray,
) -> None:
    """Without feedback, the residual is only room for one block."""
    for number in range(len(means) // 2):
        start = number * block
        new = gradient[start : start + block]
        if feedback:
            sums = residual[start : start + block]
            for i in range(len(new)):
                sums[i] = lanes.clamp(sums[i] + new[i] * factor, np.float32(LARGEST))
        else:
            sums = residual[: len(new)]
            for i in range(len(new)):
                sums[i] = lanes.clamp(new[i] * factor, np.float32(LARGEST))
        pivot = np.float32(0)
        low, high, energy = _means(sums, pivot)
        if best:
            other = lanes.extreme(sums) * np.float32(0.5)
            other_low, other_high, other_energy = _means(sums, other)
            if other_energy > energy:
                pivot, low, high = other, other_low, other_high
        means[2 * number], means[2 * number + 1] = low, high
        _pack(sums, pivot, bits[start // 8 :])
        if feedback:
            for i in range(len(sums)):
                error = sums[i] - (high if sums[i] >= pivot else low)
                sums[i] = lanes.clamp(error, np.float32(LARGEST))


@kernel(reads("float32"), reads("uint8"), INT, writes("float32"), FLOAT)
def _add_signs(
    means: np.ndarray, bits: np.ndarray, block: int, out: np.ndarray, alpha: float
) -> None:
    for number in range(len(means) // 2):
        start, low, high = number * block, means[2 * number], means[2 * number + 1]
        _add(bits[start // 8 :], low * alpha, high * alpha, out[start : start + block])
