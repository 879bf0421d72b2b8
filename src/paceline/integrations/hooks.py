"""Wraps a framework's methods, and refuses a release in which they have moved."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any
from unittest import mock

from paceline.errors import UsageError


class Hooks(ExitStack):
    """They last until it is closed."""

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the method, and then the arguments of the call."""
        method = getattr(owner, name)
        self.replace(owner, name, update_wrapper(partial(wrapper, method), method))

    def replace(self, owner: object, name: str, value: object) -> None:
        self.enter_context(mock.patch.object(owner, name, value))


def require_hooks(owner: object, package: str, tested: str, needed: Mapping[str, str]) -> None:
    """`needed` has the path of each attribute, and for a method the names of its arguments."""
    for path, arguments in needed.items():
        try:
            found = attrgetter(path)(owner)
            given = inspect.signature(found).parameters if arguments else {}
        except AttributeError:
            missing = path
        else:
            open_ended = any(each.kind is each.VAR_KEYWORD for each in given.values())
            absent = [name for name in arguments.split() if name not in given and not open_ended]
            missing = f"{path}({absent[0]}=)" if absent else ""
        if missing:
            raise UsageError(
                f"{package} {sys.modules[package].__version__} has no {missing}, which paceline "
                f"needs to share training among the workers. Run: pip install '{package}=={tested}'"
            )


def bound(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, by name."""
    return dict(inspect.signature(method).bind(*args, **kwargs).arguments)
