"""Tells of each use of chosen attributes of modules, through a property on their class."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Listener = Callable[[bool], None]  # told whether the attribute is read, or else set or deleted

_LISTENERS: dict[tuple[int, str], Listener | None] = {}
_MISSING: Any = object()


def listen(module: nn.Module, key: str, listener: Listener) -> None:
    """The listener must keep the module alive."""
    kind = type(module)
    if not inspect.isdatadescriptor(default := inspect.getattr_static(kind, key, _MISSING)):
        setattr(kind, key, _reporting(key, default))
    _LISTENERS[id(module), key] = listener


@contextmanager
def striking_off(unread: set[tuple[nn.Module, str]]) -> Iterator[None]:
    """Meanwhile an attribute that is used is taken out of the set."""
    before = {(id(module), key): _LISTENERS.get((id(module), key)) for module, key in unread}
    for place in list(unread):
        listen(*place, lambda reads, place=place: unread.discard(place))  # type: ignore[misc]
    try:
        yield
    finally:
        _LISTENERS.update(before)


def _reporting(key: str, default: Any) -> property:
    def own(module: nn.Module, reads: bool) -> dict[str, Any]:
        if listener := _LISTENERS.get((id(module), key)):
            listener(reads)
        return module.__dict__

    def get(module: nn.Module) -> Any:
        if (value := own(module, True).get(key, _MISSING)) is not _MISSING:
            return value
        if default is _MISSING:
            raise AttributeError(key)  # so `nn.Module` looks among the buffers
        return default.__get__(module, type(module)) if hasattr(default, "__get__") else default

    def put(module: nn.Module, value: Any) -> None:
        own(module, False)[key] = value

    def delete(module: nn.Module) -> None:
        if own(module, False).pop(key, _MISSING) is _MISSING:
            raise AttributeError(key)

    return property(get, put, delete)
