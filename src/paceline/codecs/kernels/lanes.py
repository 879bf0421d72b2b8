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


def _at_least(typing: Any, array: Any, start: Any, pivot: Any) -> Any:
    """The mask of which of 8 entries are not below the pivot."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_address(context, builder, signature, arguments, 8), align=4)
        passed = builder.fcmp_ordered(">=", values, _repeat(builder, arguments[2], 8))
        return builder.bitcast(passed, ir.IntType(8))

    return types.uint8(array, types.intp, types.float32), emit


def _add_either(typing: Any, array: Any, start: Any, mask: Any, low: Any, high: Any) -> Any:
    """To each of 8 entries add `high` if its bit is set, and `low` if not."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, 8)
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
        values = builder.load(_address(context, builder, signature, arguments, SCAN), align=4)
        words = ir.VectorType(ir.IntType(32), SCAN)
        sizes = builder.and_(builder.bitcast(values, words), words([2**31 - 1] * SCAN))
        limits = _repeat(builder, arguments[2], SCAN)
        passed = builder.fcmp_ordered(">", builder.bitcast(sizes, values.type), limits)
        return builder.zext(builder.bitcast(passed, ir.IntType(SCAN)), ir.IntType(64))

    return types.int64(array, types.intp, types.float32), emit


def _lowest_bit(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), emit


at_least: Any = intrinsic(_at_least)
add_either: Any = intrinsic(_add_either)
beyond: Any = intrinsic(_beyond)
lowest_bit: Any = intrinsic(_lowest_bit)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, lanes: int) -> Any:
    array, start = (
        context.make_array(signature.args[0])(context, builder, arguments[0]),
        arguments[1],
    )
    if context.enable_boundscheck:
        for index in (start, builder.add(start, start.type(lanes - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    vector = ir.VectorType(ir.FloatType(), lanes)
    return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer())


def _repeat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))
