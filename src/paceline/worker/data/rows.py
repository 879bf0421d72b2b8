"""Finds the rows of a batch that has been collated, so that it can be cut and joined.

The rows lie along the first dimension of every tensor and array, and along every list of plain
values. A single number or string belongs to the whole batch, and every part gets it.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from enum import Enum
from itertools import chain
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from paceline.coordinator.messages import Span
from paceline.torch_internals import pytree

_TEXT = (str, bytes, PurePath)
_NUMBERS = (Number, np.generic)
_PLAIN = (*_TEXT, *_NUMBERS, type(None), Enum, torch.dtype, torch.device)
_FEW = 4  # the most items that are taken for the fields of a batch, or for a shape

Dimension = tuple[str, int]
"""A field of a batch, and one of its dimensions. A list has one."""


class UnclearRows(Exception):
    """Its text says what keeps a batch from being cut."""


class Node(NamedTuple):
    name: str  # such as batch['labels']
    value: Any
    children: list["Node"]
    rebuild: Callable[[list[Any]], Any] | None  # from its children's values. None for a leaf

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, Tensor | np.ndarray) and self.value.ndim > 0

    @property
    def is_sequence(self) -> bool:
        return type(self.value) in (list, tuple)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def parse(value: Any, name: str = "batch") -> Node:
    """A long list of plain values is a leaf, since it may have thousands."""
    plain = type(value) in (list, tuple) and all(isinstance(each, _PLAIN) for each in value)
    if plain or isinstance(value, (Tensor, np.ndarray, PackedSequence, torch.Size, *_PLAIN)):
        return Node(name, value, [], None)
    calls = iter([False])  # only the first call is for the value itself
    items, spec = pytree.tree_flatten(value, lambda _: next(calls, True))
    if not spec.is_leaf():
        labels = _labels(value, len(items))
        return _branch(name, value, labels, items, lambda new: pytree.tree_unflatten(new, spec))
    if isinstance(value, MutableMapping):  # pytree knows neither of these two by itself
        labels, items = _labels(value, len(value)), list(value.values())
        if encodings := getattr(value, "_encodings", None):  # of a BatchEncoding, for `word_ids`
            labels, items = [*labels, ".encodings"], [*items, encodings]
        return _branch(name, value, labels, items, lambda new: _with_items(value, new))
    if dataclasses.is_dataclass(value):
        keys = [each.name for each in dataclasses.fields(value)]
        keys += [key for key in getattr(value, "__dict__", ()) if key not in keys]
        labels, items = [f".{key}" for key in keys], [getattr(value, key, None) for key in keys]
        return _branch(name, value, labels, items, lambda new: _with_fields(value, keys, new))
    return Node(name, value, [], None)


class Rows:
    """A batch whose rows are known."""

    def __init__(self, root: Node, columns: set[str], count: int) -> None:
        self.count = count
        self._root = root
        self._columns = columns  # the nodes that have an item for each row

    def cut(self, start: int, stop: int) -> Any:
        """A copy of those rows."""
        return joined([(self, start, stop)])

    def fits(self, other: "Rows") -> bool:
        """Whether the rows of the two can be in one batch."""
        return self._outline(self._root) == other._outline(other._root)

    def columns(self) -> dict[str, Any]:
        """The tensors, arrays and lists that have an item for each row, by name."""
        return {node.name: node.value for node in self._root.walk() if node.name in self._columns}

    def _outline(self, node: Node) -> object:
        value = node.value
        if node.name in self._columns:
            return node.name, (value.dtype, value.shape[1:]) if node.is_array else None
        if node.rebuild:
            return node.name, type(value), [self._outline(child) for child in node.children]
        return node.name, value.tolist() if hasattr(value, "tolist") else value


def joined(parts: Sequence[tuple[Rows, int, int]]) -> Any:
    """A new batch from these rows of batches that fit each other."""
    ranges = [slice(start, stop) for _, start, stop in parts]
    return _joined([rows._root for rows, _, _ in parts], ranges, parts[0][0]._columns)


def _joined(nodes: Sequence[Node], ranges: list[slice], columns: set[str]) -> Any:
    first = nodes[0]
    if first.name not in columns:
        children = zip(*(node.children for node in nodes), strict=True)
        values = [_joined(alike, ranges, columns) for alike in children]
        return first.rebuild(values) if first.rebuild else first.value
    pieces = [node.value[rows] for node, rows in zip(nodes, ranges, strict=True)]
    if isinstance(first.value, Tensor):
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()
    if isinstance(first.value, np.ndarray):
        return np.concatenate(pieces)
    return copied(type(first.value)(chain.from_iterable(pieces)))


def copied(batch: Any) -> Any:
    """Unlike `deepcopy`, it copies no more of a tensor's storage than the tensor shows."""

    def build(node: Node) -> Any:
        if node.rebuild:
            return node.rebuild([*map(build, node.children)])
        if isinstance(node.value, Tensor):
            return node.value.clone()
        return node.value.copy() if isinstance(node.value, np.ndarray | list) else node.value

    return build(parse(batch))


def is_order(column: Any) -> bool:
    """Whether it numbers the rows, as the indices that undo a sort do."""
    flat = getattr(column, "ndim", 0) == 1 and "int" in str(column.dtype)
    return flat and sorted(column.tolist()) == list(range(len(column)))


def scaled(span: Span, planned: int, rows: int) -> tuple[int, int]:
    """The rows that a span stands for, if it was planned for a batch of another size.

    Spans that adjoin still do. Rows go in pairs, because batch norm cannot train on one.
    """
    if rows == planned:
        return span.start, span.stop
    pairs = rows // 2
    start, stop = (
        rows if edge >= planned else 2 * min(round(edge * pairs / planned), max(0, pairs - 1))
        for edge in (span.start, span.stop)
    )
    return start, stop


class RowFinder:
    """For the batches of one loader or stream.

    A list inside a batch may have an item for each row, as boxes for each image, or fields that
    each have all rows, as two views do. If a batch allows both readings, the earlier ones decide.

    Args:
        time_first: a layer of the model that takes the rows along its second dimension, if any.
    """

    def __init__(self, time_first: str | None = None) -> None:
        self._time_first = time_first
        self._by_row: dict[str, bool] = {}

    def rows(self, batch: Any) -> Rows:
        """Raises `UnclearRows`."""
        root = parse(batch)
        if isinstance(batch, list) and _may_be_samples(root.children):
            raise UnclearRows(
                f"it is a list of {len(batch)} similar items, which may be its rows or its fields"
            )
        if _is_table(root):
            return Rows(root, {each.name for each in root.children}, len(root.children[0].value))
        certain, doubtful = _sorted([root], is_root=True)
        if not certain:
            raise UnclearRows(
                f"{doubtful[0].name} may be a list of rows or of fields, and nothing else shows "
                "how many rows there are"
                if doubtful
                else f"it is a {type(batch).__name__} with no tensor, array or list in it"
            )
        count = len(certain[0].value)
        rows = Rows(root, self._columns(certain, doubtful, count, certain[0]), count)
        if self._time_first:
            seconds = {getattr(each, "shape", ())[1:2] for each in rows.columns().values()}
            if len(seconds) == 1 and () not in seconds:
                raise UnclearRows(
                    f"the model's {self._time_first} has batch_first=False, so they may lie along "
                    "the second dimension. If they lie along the first, add a field with one value "
                    "for each row, such as torch.arange(len(x))"
                )
        return rows

    def _columns(
        self, certain: list[Node], doubtful: list[Node], count: int, witness: Node
    ) -> set[str]:
        for node in certain:
            if len(node.value) != count:
                raise UnclearRows(
                    f"{witness.name} has {count} rows, and {node.name} has {len(node.value)}"
                )
        columns = {node.name for node in certain}
        for node in doubtful:
            try:
                inner = self._columns(*_sorted(node.children), count, witness)
            except UnclearRows:
                if len(node.value) != count:
                    raise
                by_row = self._by_row[node.name] = True
            else:
                by_row = self._choose(node, count, has_rows=bool(inner))
            columns |= {node.name} if by_row else inner
        return columns

    def _choose(self, node: Node, count: int, has_rows: bool) -> bool:
        """Whether it has an item for each row, given that it could also be read as fields."""
        if len(node.value) != count:
            if isinstance(node.value, list) and node.value and not has_rows:
                raise UnclearRows(f"it has {count} rows, and {node.name} has {len(node.value)}")
            self._by_row[node.name] = False
        elif node.name not in self._by_row:
            may_be_shape = isinstance(node.value, tuple) and count <= _FEW and not node.children
            if count > 1 and (has_rows or may_be_shape):
                raise UnclearRows(
                    f"{node.name} has as many items as the batch has rows, and they may be its "
                    "rows or its fields"
                )
            if count == 1:
                return not has_rows
            self._by_row[node.name] = True
        return self._by_row[node.name]


def time_first_layer(model: nn.Module) -> str | None:
    layers = (each for each in model.modules() if getattr(each, "batch_first", True) is False)
    return next((type(layer).__name__ for layer in layers), None)


def _sorted(nodes: list[Node], is_root: bool = False) -> tuple[list[Node], list[Node]]:
    """The nodes in these that surely have an item for each row, and the lists that may."""
    certain: list[Node] = []
    doubtful: list[Node] = []
    for node in nodes:
        value = node.value
        if node.is_array:
            if isinstance(value, Tensor) and (value.is_nested or value.layout != torch.strided):
                raise UnclearRows(f"{node.name} is a sparse or nested tensor")
            certain.append(node)
        elif node.is_sequence and not node.children:
            text = all(isinstance(each, _TEXT) for each in value)
            (certain if value and (text or isinstance(value, list)) else doubtful).append(node)
        elif node.is_sequence and not is_root:
            doubtful.append(node)
        elif node.rebuild:
            inner = _sorted(node.children)
            certain, doubtful = certain + inner[0], doubtful + inner[1]
        elif not isinstance(value, (Tensor, np.ndarray, torch.Size, *_PLAIN)):
            raise UnclearRows(f"{node.name} is a {type(value).__name__}, whose rows are unknown")
    return certain, doubtful


def _is_table(root: Node) -> bool:
    """A dict of equally long lists with no tensor in them, as Hugging Face's `datasets` yields.
    Fields that `default_collate` has made are tensors or tuples."""
    columns = [each.value for each in root.children]
    if not (isinstance(root.value, MutableMapping) and all(type(c) is list for c in columns)):
        return False
    collated = any(node.is_array or type(node.value) is tuple for node in root.walk())
    return not collated and len({*map(len, columns)}) == 1 and bool(columns[0])


def _may_be_samples(items: list[Node]) -> bool:
    def kind(node: Node) -> object:
        if node.is_array:
            return node.value.dtype, node.value.ndim
        return type(node.value), [*map(kind, node.children)]

    alike = len(items) > 1 and all(kind(item) == kind(items[0]) for item in items)
    return alike and (len(items) > _FEW or not items[0].is_array)


def _labels(container: Any, count: int) -> list[str]:
    if hasattr(container, "_fields"):
        return [f".{name}" for name in container._fields]
    keyed = isinstance(container, MutableMapping) and len(container) == count
    return [f"[{key!r}]" for key in (container if keyed else range(count))]


def _branch(
    name: str, value: Any, labels: list[str], items: list[Any], rebuild: Callable[[list[Any]], Any]
) -> Node:
    children = [parse(item, name + label) for label, item in zip(labels, items, strict=True)]
    return Node(name, value, children, rebuild)


def _with_items(mapping: Any, values: list[Any]) -> Any:
    new = copy.copy(mapping)
    if not isinstance(new, dict):  # or the two would share the dict that holds their items
        vars(new).update({k: v.copy() for k, v in vars(new).items() if isinstance(v, dict)})
    for key, value in zip(list(mapping), values, strict=False):
        new[key] = value
    if len(values) > len(mapping):
        new._encodings = values[-1]
    return new


def _with_fields(instance: Any, names: list[str], values: list[Any]) -> Any:
    new = copy.copy(instance)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(new, name, value)  # it may be frozen
    return new
