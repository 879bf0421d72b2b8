"""Tells the script's frames and classes from those of libraries, and reads and sets variables."""

import ctypes
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"paceline", "torch"}
_SNAPSHOTS = sys.version_info < (3, 13)  # `f_locals` is a copy of a function's variables


def script_frames() -> Iterator[FrameType]:
    """Those on the stack, innermost first.

    A package's function counts, since it may hold the training loop. A package's generator, such
    as a progress bar's, only passes the batches on.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        passes_on = is_generator(code) and _installed(code.co_filename)
        if not (passes_on or _is_library(frame.f_globals.get("__name__", ""))):
            yield frame
        frame = frame.f_back


def frame_of(code: CodeType) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def is_scripts(kind: type) -> bool:
    """Whether the user has written this class."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not (_is_library(kind.__module__) or _installed(file or ""))


def is_local(code: CodeType, name: str) -> bool:
    in_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    return in_function and name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def read(frame: FrameType, names: Collection[str], transient: Collection[str]) -> dict[str, Any]:
    """Those of the variables that are bound.

    Python's copy of them is rid of the `transient` ones, or it would keep their tensors alive.
    """
    local, code = frame.f_locals, frame.f_code
    found = {n: s[n] for s in (frame.f_globals, local) for n in names if n in s}
    if _SNAPSHOTS and code.co_flags & inspect.CO_OPTIMIZED:
        for name in transient:
            local.pop(name, None)
    return found


def write(frame: FrameType, values: Mapping[str, Any]) -> None:
    """As a debugger does it."""
    local, code = frame.f_locals, frame.f_code
    in_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    for name, value in values.items():
        (frame.f_globals if in_function and not is_local(code, name) else local)[name] = value
    if _SNAPSHOTS and in_function:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("paceline.recipes")


def _installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file
