"""Steps between floats and bits that the compiler does not vectorise by itself.

They are LLVM's portable vector operations. Bit i of a mask belongs to entry `start + i`.
"""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.codecs.kernels.jit import part

SCAN = 32


@part
def clamp(value: np.float32, limit: np.float32) -> np.float32:
    """Leaves a NaN as it is."""
    value = limit if value > limit else value
    return -limit if value < -limit else value


@part
def bits_of(value: np.float32) -> np.int32:
    return np.float32(value).view(np.int32)


@part
def float_of(bits: int) -> np.float32:
    return np.int32(bits).view(np.float32)


@part
def extreme(values: np.ndarray) -> np.float32:
    """The entry of the largest magnitude. Floats of one sign are ordered as their bits are."""
    most = least = np.int32(0)
    for i in range(len(values)):
        bits = bits_of(values[i])
        most, least = max(most, bits), max(least, np.int32(bits ^ -(2**31)))
    return float_of(most) if most >= least else -float_of(least)


def _at_least(typing: Any, array: Any, start: Any, pivot: Any) -> Any:
    """The mask of which of 8 entries are not below the pivot."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_address(context, builder, signature.args, arguments, 8), align=4)
        passed = builder.fcmp_ordered(">=", values, _repeat(builder, arguments[2], 8))
        return builder.bitcast(passed, ir.IntType(8))

    return types.uint8(array, types.intp, types.float32), emit


def _add_either(typing: Any, array: Any, start: Any, mask: Any, low: Any, high: Any) -> Any:
    """To each of 8 entries add `high` if its bit is set, and `low` if not."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature.args, arguments, 8)
        chosen = builder.select(
            builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), 8)),
            _repeat(builder, arguments[4], 8),
            _repeat(builder, arguments[3], 8),
        )
        builder.store(builder.fadd(builder.load(address, align=4), chosen), address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.uint8, types.float32, types.float32), emit


def _beyond(typing: Any, array: Any, start: Any, limit: Any) -> Any:
    """The mask of which of SCAN entries exceed the limit in magnitude."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_address(context, builder, signature.args, arguments, SCAN), align=4)
        words = ir.VectorType(ir.IntType(32), SCAN)
        sizes = builder.and_(builder.bitcast(values, words), words([2**31 - 1] * SCAN))
        limits = _repeat(builder, arguments[2], SCAN)
        passed = builder.fcmp_ordered(">", builder.bitcast(sizes, values.type), limits)
        return builder.zext(builder.bitcast(passed, ir.IntType(SCAN)), ir.IntType(64))

    return types.int64(array, types.intp, types.float32), emit


def _spread(typing: Any, body: Any, at: Any, bits: Any, levels: Any, start: Any) -> Any:
    """Write the 8 signed numbers of `bits` that begin at a byte. It reads `bits // 2 + 8` bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        body, at, bits, levels, start = arguments
        words, shorts = ir.VectorType(bits.type, 4), ir.VectorType(ir.IntType(16), 4)
        spare = builder.trunc(_repeat(builder, builder.sub(bits.type(16), bits), 4), shorts)
        for first in (0, 4):
            offset = builder.mul(bits, bits.type(first))
            byte = builder.add(at, builder.lshr(offset, bits.type(3)))
            source = _address(context, builder, signature.args[:1], [body, byte], 8)
            word = builder.load(builder.bitcast(source, bits.type.as_pointer()), align=1)
            word = builder.lshr(word, builder.and_(offset, bits.type(7)))
            places = builder.mul(_repeat(builder, bits, 4), words([0, 1, 2, 3]))
            four = builder.trunc(builder.lshr(_repeat(builder, word, 4), places), shorts)
            place = [levels, builder.add(start, start.type(first))]
            target = _address(context, builder, signature.args[3:], place, 4)
            builder.store(builder.ashr(builder.shl(four, spare), spare), target, align=2)
        return context.get_dummy_value()

    return types.none(body, types.intp, types.int64, levels, types.intp), emit


def _lowest_bit(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), emit


at_least: Any = intrinsic(_at_least)
add_either: Any = intrinsic(_add_either)
beyond: Any = intrinsic(_beyond)
spread: Any = intrinsic(_spread)
lowest_bit: Any = intrinsic(_lowest_bit)


def _address(context: Any, builder: Any, kinds: Any, arguments: Any, lanes: int) -> Any:
    """Of a vector in the first argument, at the index that is the second."""
    array, start = context.make_array(kinds[0])(context, builder, arguments[0]), arguments[1]
    if context.enable_boundscheck:
        for index in (start, builder.add(start, start.type(lanes - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    vector = ir.VectorType(context.get_data_type(kinds[0].dtype), lanes)
    return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer())


def _repeat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))
