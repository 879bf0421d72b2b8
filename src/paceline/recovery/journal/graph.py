"""A graph of the core's objects as MessagePack, with its shared references and cycles.

A plain value stands for itself. Anything else is a list that begins with its kind, and a mutable
object that has been met before is its number. Decoding imports nothing and runs none of the core's
code: it makes containers, and empty instances of classes of `paceline.coordinator`, and fills them.

The live coordinator goes on from the decoded copy of each snapshot, so that even the order of its
sets is that of a replay. The core may hold only plain containers, its own objects and their bound
methods.
"""

import enum
import functools
import inspect
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from types import MemberDescriptorType, MethodType
from typing import Any

import msgspec

from paceline.coordinator.packing import MALFORMED

_PACKAGES = ("paceline.coordinator.", "paceline.strategies.")
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = _MAPPINGS | {kind.__name__: kind for kind in (list, set, deque, int, float)}


def encode(root: object) -> bytes:
    """Raises `TypeError` for what is not data, such as a lambda or a generator."""
    return msgspec.msgpack.encode(_GraphEncoder().node(root))


def decode(data: bytes) -> Any:
    """Raises `ValueError` for what `encode` cannot have made."""
    try:
        return _GraphDecoder().value(msgspec.msgpack.decode(data))
    except (*MALFORMED, LookupError, AttributeError) as error:
        raise ValueError(f"not a snapshot: {error}") from None


class _GraphEncoder:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in (tuple, frozenset):
            return [kind.__name__, self._nodes(value)]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind is MethodType and getattr(value.__self__, value.__name__, None) == value:
            return ["method", self.node(value.__self__), value.__name__]
        if isinstance(value, enum.Enum):
            return ["member", _name(kind), value.name]
        if isinstance(value, tuple):
            return ["record", _name(kind), self._nodes(value)]
        if isinstance(value, msgspec.Struct) and value.__struct_config__.frozen:
            return ["frozen", _name(kind), self._nodes(msgspec.structs.astuple(value))]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        self._numbers[id(value)] = len(self._numbers)
        return self._mutable(value, kind)

    def _mutable(self, value: Any, kind: type) -> list[Any]:
        if kind in (list, set):
            return [kind.__name__, self._nodes(value)]
        if kind is deque:
            return ["deque", value.maxlen, self._nodes(value)]
        if kind in _MAPPINGS.values():
            return ["mapping", kind.__name__, self._nodes(chain(*value.items()))]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaults", value.default_factory.__name__, self._nodes(chain(*value.items()))]
        if kind is random.Random:
            return ["random", self.node(value.getstate())]
        name = _name(kind)
        if isinstance(value, msgspec.Struct):
            return ["struct", name, self._nodes(msgspec.structs.astuple(value))]
        fields = {slot: getattr(value, slot) for slot in _slots(kind) if hasattr(value, slot)}
        fields |= getattr(value, "__dict__", {})
        return ["object", name, list(fields), self._nodes(fields.values())]

    def _nodes(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _PLAIN else self.node(value) for value in values]


class _GraphDecoder:
    def __init__(self) -> None:
        self._made: list[Any] = []

    def value(self, node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        match node:
            case ["again", int(number)]:
                return self._made[number]
            case ["tuple", items]:
                return tuple(self._values(items))
            case ["frozenset", items]:
                return frozenset(self._values(items))
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["method", owner, str(name)]:
                return _method(self.value(owner), name)
            case ["member", name, member]:
                return _find(name, enum.Enum)[member]
            case ["record", name, items]:
                return tuple.__new__(_find(name, tuple), self._values(items))
            case ["frozen", name, items]:
                return _struct(name, self._values(items))
        return self._mutable(node)

    def _mutable(self, node: Any) -> Any:
        """It is numbered before it is filled, since what it holds may lead back to it."""
        match node:
            case ["list", items]:
                (made := self._number([])).extend(self._values(items))
            case ["set", items]:
                (made := self._number(set())).update(self._values(items))
            case ["deque", longest, items]:
                (made := self._number(deque(maxlen=longest))).extend(self._values(items))
            case ["mapping" | "defaults" as form, name, items]:
                empty: Any = (
                    _MAPPINGS[name]() if form == "mapping" else defaultdict(_FACTORIES[name])
                )
                made, flat = self._number(empty), self._values(items)
                for key, value in zip(flat[::2], flat[1::2], strict=True):
                    made[key] = value
            case ["random", state]:
                (made := self._number(random.Random(0))).setstate(self.value(state))
            case ["struct", name, items]:
                made = self._number(_struct(name, [None] * len(items)))
                for field, value in zip(made.__struct_fields__, self._values(items), strict=True):
                    setattr(made, field, value)
            case ["object", name, fields, items]:
                made = self._number(object.__new__(kind := _find(name, object)))
                for field, value in zip(fields, self._values(items), strict=True):
                    if field in _slots(kind):
                        object.__setattr__(made, field, value)
                    else:
                        vars(made)[sys.intern(field)] = value
            case _:
                raise TypeError("a node is of no known kind")
        return made

    def _number(self, made: Any) -> Any:
        self._made.append(made)
        return made

    def _values(self, nodes: list[Any]) -> list[Any]:
        return [node if type(node) in _PLAIN else self.value(node) for node in nodes]


def _name(kind: type) -> str:
    if not kind.__module__.startswith(_PACKAGES) or issubclass(kind, dict | list | set | deque):
        raise TypeError(
            f"the coordinator holds a {kind.__qualname__}, which cannot be journaled. Its state "
            "must be plain containers, the core's own objects and their bound methods."
        )
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(name: str, base: type) -> Any:
    module, _, attribute = name.partition(":")
    kind = vars(sys.modules[module])[attribute]
    if not (isinstance(kind, type) and issubclass(kind, base) and _name(kind) == name):
        raise TypeError(f"{name} is not a class of the core")
    return kind


def _struct(name: str, values: list[Any]) -> Any:
    kind = _find(name, msgspec.Struct)
    if hasattr(kind, "__post_init__"):
        raise TypeError(f"{name} runs code when it is made")
    return kind(**dict(zip(kind.__struct_fields__, values, strict=True)))


def _method(owner: object, name: str) -> MethodType:
    function = inspect.getattr_static(type(owner), name)
    if not (inspect.isfunction(function) and function.__module__.startswith(_PACKAGES)):
        raise TypeError(f"{name} is not a method of the core")
    return MethodType(function, owner)


@functools.cache
def _slots(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]
