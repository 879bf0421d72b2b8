"""Replaces functions in a process that exists only for the check, so nothing is put back."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from types import ModuleType
from typing import Any

Wrapper = Callable[..., Any]
"""Is given the function that it replaces, and then the call's arguments."""

_BUILT_IN = ("posix", "_io")  # through which Python imports


def wrap(owner: object, name: str, wrapper: Wrapper) -> tuple[Any, Any]:
    original = getattr(owner, name)

    @wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
    return original, replacement


def wrap_everywhere(patches: Iterable[tuple[object, str, Wrapper]]) -> None:
    """Also in the modules that have imported the function by name."""
    pairs = [wrap(*patch) for patch in patches]
    replacements = {id(original): replacement for original, replacement in pairs}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in _BUILT_IN:
            names = vars(module)
            found = [key for key, value in names.items() if id(value) in replacements]
            names.update({key: replacements[id(names[key])] for key in found})
