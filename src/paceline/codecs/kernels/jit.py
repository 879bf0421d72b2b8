"""How kernels are compiled, and the words that their signatures are written in.

Numba is not an extra, since on the CPU the plain encoders take 2 to 18 times as long. Its cache
does not notice an edit to a helper or a constant, so delete `__pycache__` here after one.
"""

import pickle
from collections.abc import Callable
from typing import Any

import numba

Loop = Callable[..., Any]

FLOAT, INT = numba.float32, numba.int64


def reads(dtype: str) -> Any:
    return numba.types.Array(getattr(numba, dtype), 1, "C", readonly=True)


def writes(dtype: str) -> Any:
    return numba.types.Array(getattr(numba, dtype), 1, "C")


def kernel(*arguments: Any) -> Callable[[Loop], Loop]:
    """Compile now, and for these types alone.

    Processes that fill the cache at once then write the same files, each of them atomically.
    """

    def build(function: Loop) -> Loop:
        jit: Any = numba.njit
        try:
            return jit(arguments, nogil=True, error_model="numpy", cache=True)(function)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            # No folder can be written to, the disk is full, or the cache is damaged.
            return jit(arguments, nogil=True, error_model="numpy")(function)

    return build


def part(function: Loop) -> Loop:
    """Compile into the kernels that call it. Their cache notices changes to their own file only."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


def unordered(function: Loop) -> Loop:
    """A part whose sums may be taken in any order, which vectorises them."""
    jit: Any = numba.njit
    return jit(error_model="numpy", fastmath={"reassoc"})(function)
