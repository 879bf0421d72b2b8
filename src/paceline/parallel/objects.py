"""Looks into what a module's attributes hold: containers, the script's objects, and tensors."""

import argparse
import copyreg
import enum
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container
from functools import cache, partial
from operator import is_
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from paceline.state import tree

SCALARS = {type(None), bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64}
CONTAINERS = (dict, list, set, deque)
COMPOSITES = (tuple, frozenset, MethodType, partial)  # they cannot change, but their parts can
GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
SHORT = 4096  # items in an attribute's containers and objects

_SMALL = 1 << 16  # bytes
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"paceline", "torch", "numpy"}
_TORCHS_OPEN = (nn.Module, torch.distributions.Distribution, torch.optim.lr_scheduler.LRScheduler)


def flat(value: Any) -> bool:
    """Whether it is a number, a string or None, or a tuple of such."""
    return type(value) in SCALARS or (type(value) is tuple and all(map(flat, value)))


def _has_fields(kind: type) -> bool:
    """Whether its instances are looked into. A file, a logger or an optimizer is not."""
    if issubclass(kind, type | enum.Enum | Tensor | torch.optim.Optimizer):
        return False
    if issubclass(kind, (SimpleNamespace, argparse.Namespace, *_TORCHS_OPEN)):
        return True
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


has_fields: Callable[[type], bool] = cache(_has_fields)


def fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, defaultdict):
        return {"default_factory": value.default_factory}
    if not has_fields(type(value)):
        return {}
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    own: dict[str, Any] = getattr(value, "__dict__", {})
    return own | {key: getattr(value, key) for key in slots if hasattr(value, key)}


def set_fields(value: Any, fields: dict[str, Any]) -> None:
    """Past any `__setattr__` or property of its class."""
    own = getattr(value, "__dict__", {})
    for key in fields_of(value).keys() - fields.keys():
        own.pop(key) if key in own else object.__delattr__(value, key)
    for key, item in fields.items():
        if isinstance(getattr(type(value), key, None), MemberDescriptorType):
            object.__setattr__(value, key, item)
        else:
            own[key] = item


def items_of(value: Any) -> list[Any]:
    """A dict's keys come before its values."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, MethodType):
        return [value.__self__, getattr(value, "__name__", "")]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return list(value) if isinstance(value, (*CONTAINERS, tuple, frozenset)) else []


def is_array(value: Any) -> bool:
    if type(value) in (Tensor, nn.Parameter):
        return value.layout == torch.strided and not (value.is_meta or value.is_quantized)
    return type(value) is np.ndarray and value.dtype.kind in "biufcSU"


def is_generator(value: Any) -> bool:
    return type(value) in GENERATORS


def generator_state(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) else value.get_state()


def set_generator_state(value: Any, state: Any) -> None:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    else:
        (value.setstate if isinstance(value, random.Random) else value.set_state)(state)


class ValueWatch:
    """Notices changes in place within a value, apart from the objects whose ids are `skipped`.

    Unless it is `thorough` it is quick. It then knows a large tensor by its version, and looks at
    only the first `SHORT` items, and at the lengths of the containers that follow.
    """

    def __init__(self, value: Any, skipped: Container[int], thorough: bool = False) -> None:
        self.value = value
        self.paths: dict[str, Any] = {}  # to all that is not flat
        self.nbytes = 0  # of its tensors and arrays
        self.long = self.large = self.attached = False  # the last, to a graph of autograd's
        self._contents: list[tuple[Any, list[Any]]] = []
        self._marks: list[tuple[Any, Callable[[Any], object], object]] = []
        waiting, seen, room = deque([("", value)]), set(), SHORT
        while waiting:
            path, node = waiting.popleft()
            if id(node) in seen or id(node) in skipped:
                continue
            seen.add(id(node))
            self.paths[path] = node
            if isinstance(node, Tensor) or is_array(node):
                self._add_array(node, thorough)
                continue
            if is_generator(node):
                self._add(node, _drawn)
                continue
            sized = isinstance(node, (*CONTAINERS, tuple, frozenset))
            room -= (len(node) if sized else 0) + len(fields := fields_of(node))
            self.long = room < 0
            if self.long and not thorough:
                if sized:
                    self._add(node, len)
                continue
            if isinstance(node, CONTAINERS) or has_fields(type(node)):
                self._contents.append((node, _contents(node)))
            for key, child in (*enumerate(items_of(node)), *fields.items()):
                if type(child) not in SCALARS:
                    waiting.append((f"{path}.{key}", child))

    def changed(self) -> set[int]:
        """The ids of the objects that have."""
        found = {id(node) for node, old in self._contents if not same_items(old, _contents(node))}
        return found | {id(node) for node, mark, old in self._marks if mark(node) != old}

    def _add(self, node: Any, mark: Callable[[Any], object]) -> None:
        self._marks.append((node, mark, mark(node)))

    def _add_array(self, node: Any, thorough: bool) -> None:
        if isinstance(node, Tensor) and node.grad_fn is not None:
            self.attached = True
        elif is_array(node):
            self.nbytes += node.nbytes
            self.large |= (large := node.nbytes > _SMALL)
            self._add(node, version_of if large and not thorough else _digest)
        else:
            self._add(node, version_of)


def same_items(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))


def version_of(node: Any) -> object:
    return node._version if isinstance(node, Tensor) and not node.is_inference() else 0


def _contents(node: Any) -> list[Any]:
    fields = fields_of(node)
    return [*items_of(node), *fields, *fields.values()]


def _digest(node: Any) -> object:
    data: Any = tree.flat_bytes(node).numpy() if isinstance(node, Tensor) else node.tobytes()
    return node.dtype, node.shape, xxhash.xxh3_64_intdigest(data)


def _drawn(generator: Any) -> object:
    state = generator_state(generator)
    return state if isinstance(generator, random.Random) else tree.digest(state)
