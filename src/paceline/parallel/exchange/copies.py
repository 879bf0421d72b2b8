"""Describes an attribute's value as plain data, and makes another process's copy equal to it.

Objects have names, so that one which both processes have is refilled in place. A class or a
function travels as its name too. The reader imports nothing, and calls no `__init__`.
"""

import enum
import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Container, Hashable
from functools import partial, reduce
from pathlib import PurePath
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel import objects
from paceline.parallel.objects import COMPOSITES, CONTAINERS, SCALARS, fields_of, items_of
from paceline.parallel.values import class_name, class_named
from paceline.state import tree

_ATOMS = (np.generic, bytes, complex, range, torch.dtype, torch.device, PurePath)


class Unsendable(Exception):
    """It cannot travel. The text says what it is."""


class Copies:
    """`common` has, by name, the objects that every process had at `join`.

    The ids in `fixed` are those of the model's modules and state, which travel by other means.
    Those in `trained` are of tensors that an optimizer steps, though they are not the model's.
    """

    def __init__(
        self, common: dict[str, Any], fixed: Container[int], trained: Container[int], position: int
    ) -> None:
        self._common, self._fixed, self._trained = common, fixed, trained
        self._common_names = {id(node): name for name, node in reversed(common.items())}
        self._named: dict[Hashable, dict[str, Any]] = {}  # what each attribute last held
        self._fresh = map(f"{position}:{{}}".format, itertools.count())

    def describe(self, place: Hashable, value: Any) -> tuple[list[str], Any]:
        """The names of its objects, and its form, which is equal for equal values."""
        earlier = {id(node): name for name, node in self._named.get(place, {}).items()}
        named: dict[str, Any] = {}
        numbers: dict[int, int] = {}

        def form(node: Any) -> Any:
            kind = type(node)
            if kind in SCALARS:
                return node
            if isinstance(node, _ATOMS) and tree.encodable(node):
                return ["atom", node]
            if id(node) in numbers:
                return ["again", numbers[id(node)]]
            common = self._common_names.get(id(node))
            if id(node) in self._trained:
                raise Unsendable("a trained tensor that is not a parameter of the model")
            if id(node) in self._fixed:
                return ["common", common]
            if isinstance(node, enum.Enum):
                return ["member", class_name(kind), form(node.value)]
            if isinstance(node, COMPOSITES):
                return ["composite", class_name(kind), [form(item) for item in items_of(node)]]
            sparse = kind is Tensor and node.is_sparse
            array, generator = objects.is_array(node) or sparse, objects.is_generator(node)
            if not (array or generator or isinstance(node, CONTAINERS) or objects.has_fields(kind)):
                return ["common", common] if common else ["global", *_global_name(node)]
            number = numbers[id(node)] = len(named)
            named[earlier.get(id(node)) or common or next(self._fresh)] = node
            if array:
                learns = isinstance(node, Tensor) and node.is_leaf and node.requires_grad
                return ["array", number, node, kind is nn.Parameter, learns]
            if generator:
                return ["generator", number, class_name(kind), objects.generator_state(node)]
            items = [form(item) for item in items_of(node)]
            fields = {key: form(item) for key, item in fields_of(node).items()}
            longest = node.maxlen if isinstance(node, deque) else None
            return ["object", number, class_name(kind), items, fields, longest]

        try:
            described = form(value)
        except RecursionError:
            raise Unsendable("objects that are nested too deeply") from None
        self._named[place] = named
        return list(named), described

    def rebuild(self, place: Hashable, names: list[str], form: Any, overwrite: bool) -> Any:
        """`overwrite` writes into the tensors and arrays that are here, for their aliases."""
        earlier = self._named.get(place, {})
        named: dict[str, Any] = {}

        def here(number: int) -> Any:
            return earlier.get(names[number], self._common.get(names[number]))

        def value(form: Any) -> Any:
            match form:
                case ["atom", atom]:
                    return atom
                case ["again", number]:
                    return named[names[number]]
                case ["common", name] if name in self._common:
                    return self._common[name]
                case ["common", _]:
                    raise Unsendable("an object that this process did not have at join")
                case ["global", module, name]:
                    if (found := _global(module, name)) is None:
                        raise Unsendable(f"{name}, which was defined or imported after join")
                    return found
                case ["member", kind, member]:
                    return _class(kind)(value(member))
                case ["composite", kind, items]:
                    return _composite(_class(kind), [value(item) for item in items])
                case ["array", number, new, parameter, learns]:
                    if not (overwrite and _overwritten(node := here(number), new)):
                        node = nn.Parameter(new, False) if parameter else new
                        node = node.requires_grad_() if learns else node
                    return named.setdefault(names[number], node)
                case ["generator", number, kind, state]:
                    if type(node := here(number)) is not (kind := _class(kind)):
                        node = np.random.default_rng() if kind is np.random.Generator else kind()
                    objects.set_generator_state(node, state)
                    return named.setdefault(names[number], node)
                case ["object", number, kind, items, fields, longest]:
                    if class_name(type(node := here(number))) != kind:
                        node = _blank(_class(kind))
                    named[names[number]] = node
                    fields = {key: value(item) for key, item in fields.items()}
                    _refill(node, [value(item) for item in items], fields, longest)
                    return node
            return form

        try:
            rebuilt = value(form)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Unsendable(f"an object that cannot be copied ({error})") from None
        self._named[place] = named
        return rebuilt


def _global_name(node: Any) -> tuple[str, str]:
    """Of a function or a class."""
    module = str(getattr(node, "__module__", ""))
    for name in (getattr(node, "__qualname__", ""), getattr(node, "__name__", "")):
        if name and _global(module, name) is node:
            return module, name
    what = "a lambda or an inner function" if callable(node) else f"a {type(node).__name__}"
    raise Unsendable(f"{what} that was made after join")


def _global(module: str, name: str) -> Any:
    def within(owner: Any, key: str) -> Any:
        return getattr(owner, "__dict__", {}).get(key)

    return reduce(within, name.split("."), sys.modules.get(module))


def _class(name: tuple[str, ...]) -> Any:
    try:
        return class_named(name)
    except UsageError:
        raise Unsendable(f"a {name[1]}, whose class was defined or imported after join") from None


def _composite(kind: Any, items: list[Any]) -> Any:
    if kind is MethodType:
        return getattr(*items)
    if issubclass(kind, partial):
        return kind(items[0], *items[1], **items[2])
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def _blank(kind: type) -> Any:
    """Raises `TypeError` if the class has a part that is not written in Python."""
    builtin = (each for each in kind.__mro__ if not objects.has_fields(each))
    base = next(each for each in builtin if issubclass(each, CONTAINERS) or each is object)
    native = next((each for each in kind.__mro__ if each is SimpleNamespace), base)
    return native.__new__(kind)  # type: ignore[call-overload]


def _refill(node: Any, items: list[Any], fields: dict[str, Any], longest: int | None) -> None:
    if isinstance(node, dict):
        base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
        base.clear(node)
        for pair in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            base.__setitem__(node, *pair)
    elif isinstance(node, deque):
        deque.__init__(node, items, longest)
    elif isinstance(node, list):
        list.__init__(node, items)
    elif isinstance(node, set):
        set.__init__(node, items)
    objects.set_fields(node, fields)


def _overwritten(old: Any, new: Any) -> bool:
    if not (objects.is_array(old) and (old.shape, old.dtype) == (new.shape, new.dtype)):
        return False
    if isinstance(old, Tensor):
        writable = 0 not in old.stride() and old.is_leaf and not old.is_inference()
    else:
        writable = old.flags.writeable
    if writable:
        (old.detach() if isinstance(old, Tensor) else old)[...] = new
    return writable
