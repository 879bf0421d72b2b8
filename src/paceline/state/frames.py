"""Reads the variables of a running function of the script."""

import inspect
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    variables = frame.f_globals | dict(own)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict:
        own.clear()  # before Python 3.13 the frame keeps this copy, and so all that is in it
    return variables
