"""Finds the tensors within a value, and those behind it in the graph that autograd has recorded.

What one layer hands the next is taken apart, so that it can travel. A *nest*, which is a model's
arguments or output under a split by tensors, is walked with torch's pytree.
"""

import copy
import dataclasses
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from paceline.errors import UsageError
from paceline.torch_internals import in_backward, tree_map

_CLASSES: dict[tuple[str, ...], type] = {}

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def taken_apart(value: Any) -> tuple[Any, list[Tensor]]:
    """The value's form, which is plain data, and its tensors, each listed once.

    A class travels as its name. The reader looks for that among the classes that it has already,
    and imports nothing. An object of another kind stays in the form as it is.
    """
    found: dict[int, tuple[int, Tensor]] = {}
    return _form(value, found), [tensor for _, tensor in found.values()]


def put_together(form: Any, tensors: Sequence[Tensor]) -> Any:
    """No `__init__` of the script's is called."""
    if isinstance(form, int):
        return tensors[form]
    if isinstance(form, list):
        return [put_together(item, tensors) for item in form]
    if len(form) == 1:
        return form[0]
    name, items, fields = form
    kind: Any = class_named(name)
    if issubclass(kind, tuple):
        builtin = kind is torch.Size or hasattr(kind, "n_sequence_fields")  # such as max's result
        parts = put_together(items, tensors)
        value = kind(parts) if builtin else tuple.__new__(kind, parts)
    else:
        value = kind.__new__(kind)
        for item in items if issubclass(kind, dict) else ():
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            base.__setitem__(value, item[0], put_together(item[1], tensors))
        if issubclass(kind, list | deque):
            value.extend(put_together(items, tensors))
    for key, item in fields.items():
        object.__setattr__(value, key, put_together(item, tensors))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    return taken_apart(value)[1]


def mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    form, tensors = taken_apart(value)
    return put_together(form, [change(tensor) for tensor in tensors])


def _form(node: Any, found: dict[int, tuple[int, Tensor]]) -> Any:
    if isinstance(node, Tensor):
        return found.setdefault(id(node), (len(found), node))[0]
    if type(node) is list:
        return [_form(item, found) for item in node]
    if isinstance(node, Mapping):
        items = [[key, _form(item, found)] for key, item in node.items()]
    elif isinstance(node, list | tuple | deque):
        items = [_form(item, found) for item in node]
    elif isinstance(node, SimpleNamespace) or dataclasses.is_dataclass(type(node)):
        items = []
    else:
        return (node,)
    kind = dict if isinstance(node, Mapping) and not isinstance(node, dict) else type(node)
    fields = {} if kind is dict else _fields(node)
    return class_name(kind), items, {key: _form(item, found) for key, item in fields.items()}


def _fields(node: Any) -> dict[str, Any]:
    if hasattr(type(node), "__slots__") and dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return getattr(node, "__dict__", {})


def class_name(kind: type) -> tuple[str, ...]:
    _CLASSES[name := _name(kind)] = kind
    return name


def class_named(name: tuple[str, ...]) -> type:
    return _CLASSES.get(name) or _CLASSES.setdefault(name, _find(name))


def _name(kind: type) -> tuple[str, ...]:
    fields = getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()
    depth = str(len(kind.__mro__))  # for `class Pair(namedtuple("Pair", ...))`
    return str(getattr(kind, "__module__", "")), kind.__qualname__, depth, *fields


def _find(name: tuple[str, ...]) -> type:
    pending: list[type] = [object]
    seen: set[int] = set()
    while pending:
        kind = pending.pop()
        if kind.__qualname__ == name[1] and _name(kind) == name:
            return kind
        derived: list[type] = type.__subclasses__(kind)
        pending += (each for each in derived if id(each) not in seen)
        seen.update(map(id, derived))
    if name[3:]:  # a forward may make its namedtuple's class
        return namedtuple(name[1].rpartition(".")[2], name[3:], rename=True)
    raise UsageError(
        f"a layer hands on a {name[0]}.{name[1]}, and the next stage's process has no such class. "
        "Define or import it before join, or use a tuple or a dict."
    )


def map_nest(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Unlike `mapped`, it enters only pytrees and dataclasses, and changes each occurrence."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_nest(change, getattr(leaf, field.name)))
        return leaf

    return tree_map(visit, nest)


def nest_tensors(nest: Any) -> list[Tensor]:
    """In the order of `map_nest`. Unlike `tensors_in`, it lists a tensor as often as it occurs."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_nest(note, nest)
    return found


_RECOMPUTED = (
    "pipeline:recompute keeps nothing from forward, but a layer calls backward within it, or hands "
    "on a tensor inside some object. Use tuples and dicts, or leave recompute out."
)


def forgetting(refusal: str = _RECOMPUTED) -> saved_tensors_hooks:
    """Around a forward pass whose graph can be read but not run. It keeps only single numbers."""

    def pack(tensor: Tensor) -> Tensor | torch.Size:
        return tensor.detach() if tensor.numel() == 1 or tensor.is_nested else tensor.shape

    def unpack(saved: Tensor | torch.Size) -> Tensor:
        if in_backward():
            raise UsageError(refusal)
        return saved if isinstance(saved, Tensor) else torch.ones((), device="cpu").expand(saved)

    return saved_tensors_hooks(pack, unpack)


def nodes_behind(ends: Iterable[Any]) -> Iterator[Any]:
    """Those autograd nodes, and each that backward would reach from them. An end may be None."""
    waiting, seen = list(ends), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def leaves_behind(ends: Iterable[Tensor]) -> set[Tensor]:
    """The tensors, other than these, to which backward from these would give a gradient."""
    nodes = nodes_behind(end.grad_fn for end in ends)
    return {node.variable for node in nodes if hasattr(node, "variable")}
