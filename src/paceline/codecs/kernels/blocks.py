"""To and from levels with a unit for each block. Memory is read only once, a chunk at a time."""

import numpy as np
from torch import Tensor

from paceline.codecs.formats import BLOCK, CURVES, LARGEST, LEAST_UNIT, Bytes
from paceline.codecs.kernels.jit import FLOAT, INT, kernel, part, reads, writes
from paceline.codecs.kernels.lanes import bits_of, clamp, extreme, float_of

_CHUNK = 16 * BLOCK


def to_blocks(
    gradient: Tensor, factor: float, residual: Tensor | None, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    size, feedback = len(gradient), residual is not None
    units = np.empty(-(-size // BLOCK), np.uint16)
    body = np.empty(-(-size * bits // 8), np.uint8)
    sums = np.empty(_CHUNK, np.float32) if residual is None else residual.numpy()
    _to_blocks(gradient.numpy(), factor, sums, feedback, bits, CURVES[bits], units, body)
    return units, body


def add_blocks(units: Bytes, body: Bytes, bits: int, out: Tensor, alpha: float) -> None:
    _add_blocks(units.view(np.uint16), body, bits, CURVES[bits], out.numpy(), alpha)


@part
def _level(code: np.int32, curve: np.float32) -> np.float32:
    number = np.float32(code)
    return number * (abs(number) + curve)


@part
def _round(sums: np.ndarray, half: np.float32, curve: np.float32, codes: np.ndarray) -> int:
    """Write one block's codes, leave its errors in `sums`, and return the bits of its unit."""
    word = bits_of(extreme(sums) / -_level(half, curve)) >> 16
    if abs(float_of(word << 16)) < LEAST_UNIT:
        word = 0
    unit = float_of(word << 16)
    inverse = np.float32(1) / unit if word else np.float32(0)
    square = (curve * curve - np.float32(1)) * np.float32(0.25)
    shift = (curve - np.float32(1)) * np.float32(0.5)
    for i in range(len(sums)):
        exact = sums[i] * inverse
        size = np.sqrt(abs(exact) + square) - shift
        limit = half if exact < 0 else half - np.float32(1)
        size = size if size < limit else limit  # a NaN has no whole number
        code = np.int32(-size if exact < 0 else size)
        codes[i] = code
        sums[i] -= _level(code, curve) * unit
    return word


@part
def _pack(codes: np.ndarray, bits: int, body: np.ndarray) -> None:
    if bits == 8:
        for i in range(len(body)):
            body[i] = codes[i]
    elif bits == 4:
        pairs = codes.view(np.uint16)
        for i in range(len(body)):
            body[i] = pairs[i] & 15 | pairs[i] >> 4 & 240
    else:
        fours = codes.view(np.uint32)
        for i in range(len(body)):
            four = fours[i]
            body[i] = four & 3 | four >> 6 & 12 | four >> 12 & 48 | four >> 18 & 192


@part
def _unpack(body: np.ndarray, bits: int, codes: np.ndarray) -> None:
    """Each code comes to lie in the highest bits of its byte, and those below it mean nothing."""
    if bits == 8:
        for i in range(len(body)):
            codes[i] = body[i]
    elif bits == 4:
        pairs = codes.view(np.uint16)
        for i in range(len(body)):
            pairs[i] = (body[i] & 15) << 4 | body[i] << 8
    else:
        fours = codes.view(np.uint32)
        for i in range(len(body)):
            byte = body[i]
            fours[i] = (byte & 3) << 6 | (byte & 12) << 12 | (byte & 48) << 18 | byte << 24


@kernel(
    reads("float32"), FLOAT, writes("float32"), INT, INT, FLOAT, writes("uint16"), writes("uint8")
)
def _to_blocks(
    gradient: np.ndarray,
    factor: float,
    residual: np.ndarray,
    feedback: int,
    bits: int,
    curve: np.float32,
    units: np.ndarray,
    body: np.ndarray,
) -> None:
    """Without feedback, the residual is only room for one chunk."""
    half, codes = np.float32(1 << bits - 1), np.empty(_CHUNK, np.int8)
    for start in range(0, len(gradient), _CHUNK):
        new = gradient[start : start + _CHUNK]
        if feedback:
            sums = residual[start : start + _CHUNK]
            for i in range(len(new)):
                sums[i] = clamp(sums[i] + new[i] * factor, np.float32(LARGEST))
        else:
            sums = residual[: len(new)]
            for i in range(len(new)):
                sums[i] = clamp(new[i] * factor, np.float32(LARGEST))
        for at in range(0, len(new), BLOCK):
            units[(start + at) // BLOCK] = _round(sums[at : at + BLOCK], half, curve, codes[at:])
        codes[len(new) :] = 0
        _pack(codes, bits, body[start // 8 * bits : (start + _CHUNK) // 8 * bits])


@kernel(reads("uint16"), reads("uint8"), INT, FLOAT, writes("float32"), FLOAT)
def _add_blocks(
    units: np.ndarray, body: np.ndarray, bits: int, curve: np.float32, out: np.ndarray, alpha: float
) -> None:
    codes, spare = np.empty(_CHUNK, np.int8), 8 - bits & 7
    for start in range(0, len(out), _CHUNK):
        _unpack(body[start // 8 * bits : (start + _CHUNK) // 8 * bits], bits, codes)
        for at in range(start, min(start + _CHUNK, len(out)), BLOCK):
            unit = float_of(np.int32(units[at // BLOCK]) << 16)
            block, own = out[at : at + BLOCK], codes[at - start :]
            for i in range(len(block)):
                block[i] += _level(np.int32(own[i] >> spare), curve) * unit * alpha
