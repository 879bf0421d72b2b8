"""To and from 16-bit floats, rounding ties to even. Integer arithmetic does it on any processor."""

import numpy as np
from torch import Tensor

from paceline.codecs.formats import LARGEST_BF16, Bytes
from paceline.codecs.kernels.jit import FLOAT, kernel, reads, writes
from paceline.codecs.kernels.lanes import bits_of, clamp, float_of

_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16
_LEAST_NORMAL = 2.0**-14


def to_fp16(values: Tensor, factor: float, scale: float, limit: float) -> np.ndarray:
    halves = np.empty(len(values), np.uint16)
    _to_fp16(values.numpy(), factor, scale, limit, halves)
    return halves


def add_fp16(body: Bytes, unit: float, out: Tensor, alpha: float) -> None:
    _add_fp16(body.view(np.uint16), unit, out.numpy(), alpha)


def to_bf16(values: Tensor, factor: float) -> np.ndarray:
    halves = np.empty(len(values), np.uint16)
    _to_bf16(values.numpy(), factor, halves)
    return halves


def add_bf16(body: Bytes, out: Tensor, alpha: float) -> None:
    _add_bf16(body.view(np.uint16), out.numpy(), alpha)


@kernel(reads("float32"), FLOAT, FLOAT, FLOAT, writes("uint16"))
def _to_fp16(
    values: np.ndarray, factor: float, scale: float, limit: float, halves: np.ndarray
) -> None:
    for i in range(len(values)):
        value = clamp(values[i] * factor * scale, limit)
        size = abs(value)
        bits = bits_of(size)
        normal = np.int32(bits - _REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13
        denormal = bits_of(size + np.float32(0.5)) - 0x3F000000  # the addition does the rounding
        half = np.int32(denormal) if size < np.float32(_LEAST_NORMAL) else np.int32(normal)
        half = half if size == size else np.int32(0x7E00)
        halves[i] = half | (bits_of(value) >> 16 & 0x8000)


@kernel(reads("uint16"), FLOAT, writes("float32"), FLOAT)
def _add_fp16(halves: np.ndarray, unit: float, out: np.ndarray, alpha: float) -> None:
    for i in range(len(out)):
        half = np.int32(halves[i] & 0x7FFF)
        normal = float_of((half << 13) + (_REBIAS if half < 0x7C00 else 2 * _REBIAS))
        size = np.float32(half) * np.float32(2.0**-24) if half < 0x400 else normal
        out[i] += float_of(bits_of(size) | np.int32(halves[i] & 0x8000) << 16) * unit * alpha


@kernel(reads("float32"), FLOAT, writes("uint16"))
def _to_bf16(values: np.ndarray, factor: float, halves: np.ndarray) -> None:
    for i in range(len(values)):
        value = clamp(values[i] * factor, np.float32(LARGEST_BF16))
        bits = bits_of(value)
        rounded = np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        halves[i] = rounded if value == value else 0x7FC0


@kernel(reads("uint16"), writes("float32"), FLOAT)
def _add_bf16(halves: np.ndarray, out: np.ndarray, alpha: float) -> None:
    for i in range(len(out)):
        out[i] += float_of(np.int32(halves[i]) << 16) * alpha
