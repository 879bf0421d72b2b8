"""The layout of payloads, and the checks that let everything else trust their lengths.

A payload is a header and a body, both little-endian. Entries are in the order of `flatten()`.

FP32, BF16  the values.
FP16        the values, in units of 2**exponent.
FIXED       two's complement numbers of `width` bits, lowest bit first, in units of 2**exponent.
SIGNS       for each `block` of entries the float32 that a 0 and a 1 stand for; then the bits.
BLOCKS      for each 128 entries a unit in bfloat16; then numbers as in FIXED, of 2, 4 or 8 bits.
            The number k stands for k * (|k| + CURVES[width]) units.
SPARSE      a payload of one of the other formats with the values; then for each the number of
            entries skipped before it, in `width` bits. All ones skip that many and have no value.
            If all entries are there, the width is 0.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.errors import ProtocolError

Bytes = NDArray[np.uint8]

LARGEST = float(np.finfo(np.float32).max)
"""Sums saturate here, since one infinity in a residual would stay for ever."""

LARGEST_BF16 = float.fromhex("0x1.fep127")
EXPONENTS = range(-149, 128)

BLOCK = 128
CURVES = {2: 2.0, 4: 7.0, 8: 63.0}
"""By width. The less it is, the closer the levels lie near zero. Each is a compromise between the
least squared error on normal values and that on heavy-tailed ones."""

LEAST_UNIT = 2.0**-126
"""A block whose unit would be less is sent as zeros, since the reciprocal might overflow."""

_HEADER = struct.Struct("<BBhIQ")


class Format(IntEnum):
    FP32 = 1
    FP16 = 2
    BF16 = 3
    FIXED = 4
    SIGNS = 5
    SPARSE = 6
    BLOCKS = 7


class Header(NamedTuple):
    format: int
    size: int
    width: int = 0
    exponent: int = 0
    block: int = 0

    def before(self, *body: bytes | np.ndarray) -> bytes:
        header = _HEADER.pack(self.format, self.width, self.exponent, self.block, self.size)
        return b"".join([header, *(p if isinstance(p, bytes) else p.data for p in body)])

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block)


class Payload(NamedTuple):
    header: Header
    body: Bytes
    """Of the right length if the format is dense. Gaps are checked as they are read."""

    values: "Payload | None" = None
    """If the format is sparse."""


def parse(payload: bytes, size: int) -> Payload:
    """Take apart a payload that must be for `size` entries."""
    header, body = _split(np.frombuffer(payload, np.uint8))
    if header.size != size:
        raise ProtocolError(f"a payload has {header.size} entries, but its tensor has {size}")
    if header.format != Format.SPARSE:
        if len(body) != (length := _length(header)):
            raise ProtocolError(f"a payload has {len(body)} bytes of values, but needs {length}")
        return Payload(header, body)
    inner, rest = _split(body)
    length = _length(inner)
    values, gaps = rest[:length], rest[length:]
    if header.width in (8, 16):
        fits = inner.size <= size and len(gaps) % (header.width // 8) == 0
    else:
        fits = header.width == 0 and inner.size == size and len(gaps) == 0
    if not fits or len(values) < length or header.exponent or header.block:
        raise ProtocolError(
            f"a sparse payload for {size} entries cannot have {inner.size} values and gaps of "
            f"{header.width} bits in {len(rest)} bytes"
        )
    return Payload(header, gaps, Payload(inner, values))


def cut(payload: bytes, size: int, start: int, stop: int) -> bytes:
    """Some of the `size` entries of a payload, from a multiple of BLOCK. Not of SIGNS or SPARSE."""
    header, body, _ = parse(payload, size)
    if header.format == Format.BLOCKS:
        units = body[2 * (start // BLOCK) : 2 * -(-stop // BLOCK)]
        codes = body[2 * header.blocks :][start * header.width // 8 : -(-stop * header.width // 8)]
        return header._replace(size=stop - start).before(units, codes)
    first, last = (_length(header._replace(size=end)) for end in (start, stop))
    return header._replace(size=stop - start).before(body[first:last])


def gap_width(count: int, escapes_8: int, escapes_16: int) -> int:
    """The width at which the gaps before `count` values take the fewest bytes."""
    return 8 if count + escapes_8 <= 2 * (count + escapes_16) else 16


def _split(data: Bytes) -> tuple[Header, Bytes]:
    if len(data) < _HEADER.size:
        raise ProtocolError(f"a payload ends {len(data)} bytes into a header of {_HEADER.size}")
    kind, width, exponent, block, size = _HEADER.unpack_from(data.data)
    return Header(kind, size, width, exponent, block), data[_HEADER.size :]


def _length(header: Header) -> int:
    match header:
        case (Format.FP32, size, 0, 0, 0):
            return 4 * size
        case (Format.BF16, size, 0, 0, 0):
            return 2 * size
        case (Format.FP16, size, 0, exponent, 0) if exponent in EXPONENTS:
            return 2 * size
        case (Format.FIXED, size, width, exponent, 0) if 2 <= width <= 16 and exponent in EXPONENTS:
            return -(-size * width // 8)
        case (Format.SIGNS, size, 0, 0, block) if block and block % 8 == 0:
            return 8 * header.blocks + -(-size // 8)
        case (Format.BLOCKS, size, width, 0, block) if width in CURVES and block == BLOCK:
            return 2 * header.blocks + -(-size * width // 8)
    raise ProtocolError(f"a payload's values are in no known format: {header}")
