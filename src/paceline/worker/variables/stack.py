"""Tells the script's frames and classes from those of libraries, and reads and sets variables."""

import ctypes
import inspect
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"paceline", "torch"}
# Whatever has called the first is no part of the script. The second's callers keep their own state.
_OUTERMOST = ("paceline.launcher.script", "paceline.integrations.front_end")
_SNAPSHOTS = sys.version_info < (3, 13)  # `f_locals` is a copy of a function's variables


def script_frames() -> Iterator[FrameType]:
    """Those on the stack, innermost first.

    A package's function counts, since it may hold the training loop. A package's generator, such
    as a progress bar's, only passes the batches on.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")) not in _OUTERMOST:
        if not (passes_on(frame.f_code) or _is_library(module)):
            yield frame
        frame = frame.f_back


def frame_of(code: CodeType) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def passes_on(code: CodeType) -> bool:
    return is_generator(code) and _installed(code.co_filename)


def is_scripts(kind: type) -> bool:
    """Whether the user has written this class."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not (_is_library(kind.__module__) or _installed(file or ""))


def is_local(code: CodeType, name: str) -> bool:
    in_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    return in_function and name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def read(frame: FrameType, name: str, default: object, transient: Collection[str] = ()) -> Any:
    """Python's copy of a function's variables is rid of the `transient` ones afterwards, since it
    would keep their tensors alive."""
    local = frame.f_locals
    value = local.get(name, default)
    for each in transient if _SNAPSHOTS and frame.f_code.co_flags & inspect.CO_OPTIMIZED else ():
        local.pop(each, None)
    return value


def write(frame: FrameType, name: str, value: object) -> None:
    """As a debugger does it."""
    local, code = frame.f_locals, frame.f_code
    (local if is_local(code, name) else namespace_of(frame))[name] = value
    if _SNAPSHOTS:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def namespace_of(frame: FrameType) -> dict[str, Any]:
    """It has the variables that are not a function's own."""
    local = frame.f_globals if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_locals
    return local if isinstance(local, dict) else frame.f_globals


@lru_cache(maxsize=1024)
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("paceline.recipes")


def _installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file
