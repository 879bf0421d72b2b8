"""Finds initialisation of a model on the meta device that leaves no trace in its tensors.

Version counters show most writes. They miss one through `.data`, `trunc_normal_`, which returns at
once on that device, and a layer's parameter that was replaced. So the script's source is read.
"""

import linecache
import math
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from paceline.state.frames import variables_of

_INITIALIZERS = "|".join(name for name in dir(nn.init) if re.fullmatch(r"[a-z]\w*_", name))
_UNTRACED = re.compile(
    rf"(?<!grad)\.data\b.*\.({_INITIALIZERS}|fill_|zero_|copy_|mul_|div_)\("
    rf"|\b({_INITIALIZERS})\(.*\.data\b"
    r"|\btrunc_normal_\("
    r"|\.(weight|bias)\.data(\[.*\])? *[-+*/]?=(?!=)"
    r"|(?<!self)\.(weight|bias) *= *[\w.]*Parameter\("
)
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parent.parent}/")


def untraced_write(constructors: Iterable[FunctionType]) -> str | None:
    """The place of one in these, in the lines that have led to this call, or in a function that any
    of those names."""
    pending: list[tuple[CodeType, Mapping[str, Any], float]]
    pending = [
        (frame.f_code, variables_of(frame), line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_LIBRARIES)
    ]
    pending += [(each.__code__, each.__globals__, math.inf) for each in constructors]
    seen = set()
    for code, variables, last in pending:
        if code in seen or code.co_filename.startswith(_LIBRARIES):
            continue
        seen.add(code)
        inner = {each.co_name: each for each in code.co_consts if isinstance(each, CodeType)}
        for number, text in _lines(code, last):
            if _UNTRACED.search(text):
                return f"line {number} of {code.co_filename}"
            for name in re.findall(r"(?<![\w.])(?<!def )\w+", text):
                if type(function := variables.get(name)) is FunctionType:
                    pending.append((function.__code__, function.__globals__, math.inf))
                elif name in inner and name not in variables:
                    pending.append((inner[name], variables, math.inf))
    return None


def _lines(code: CodeType, last: float) -> Iterator[tuple[int, str]]:
    for number in sorted({line for _, _, line in code.co_lines() if line and line < last}):
        yield number, linecache.getline(code.co_filename, number).partition("#")[0]
