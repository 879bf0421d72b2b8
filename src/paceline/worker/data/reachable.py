"""Finds the objects that a dataset or a sampler holds, however deeply they are nested."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_MOST_OBJECTS = 10_000
_MOST_ITEMS = 500  # of one container. A longer one holds samples, and only its start is searched
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "paceline", "torch"})
_LEAVES = (str, bytes, int, float, type(None), Tensor, np.ndarray, np.generic, ModuleType, CodeType)


def reachable(
    roots: Iterable[object],
    kinds: tuple[type, ...],
    stop_at: tuple[type, ...] = (),
    code: bool = False,
) -> list[Any]:
    """The instances of `kinds` among the roots and their attributes and items, nearest first.

    Args:
        stop_at: the search does not enter instances of these.
        code: also search class attributes, closures, and the globals that functions name.
    """
    queue, found = deque(roots), []
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        node = queue.popleft()
        kind = type(node)  # `isinstance` would wake lazy proxies
        if id(node) in seen or issubclass(kind, _LEAVES + stop_at):
            continue
        seen.add(id(node))
        if issubclass(kind, kinds):
            found.append(node)
        elif not issubclass(kind, type | FunctionType):
            queue.extend(_held_by(node))
        elif code and _package(node) not in _LIBRARIES:
            queue.extend(_named_by(node))
    return found


def _held_by(node: Any) -> Iterable[object]:
    kind = type(node)
    if _package(kind) in ("paceline", "logging") or kind.__name__ in ("frame", "traceback"):
        return ()  # these lead to everything in the process
    if issubclass(kind, dict) and dict.__len__(node) > _MOST_ITEMS:
        return islice(dict.values(node), 8)
    if kind in (list, tuple, set, frozenset, deque) and len(node) > _MOST_ITEMS:
        return islice(node, 8)
    return gc.get_referents(node)[: 2 * _MOST_ITEMS]


def _named_by(node: Any) -> Iterable[object]:
    if isinstance(node, type):
        return [*vars(node).values(), *node.__bases__]
    names = [node.__globals__.get(name) for name in _names_in(node.__code__)]
    return [*names, node.__closure__, node.__defaults__, node.__kwdefaults__]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]
