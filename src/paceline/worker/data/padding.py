"""How a `collate_fn` pads, so that a share can be padded as far as its whole batch is.

The function is tried on three copies of a short sample, and on two with a long one. Even if it
sorts them, the middle row is then the short sample's, with and without padding.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.state import tree
from paceline.worker.data.rows import Dimension, Node, RowFinder, UnclearRows, is_order, parse

_MOST_SAMPLES = 32  # from each end of a batch
_VERIFIED = 6  # further samples
_VALUE = -1  # in place of a dimension, for a field that is one whole number, such as a length

Attempt = Callable[..., Any]
"""From samples, and perhaps a seed, to their batch or to the error."""


class Pad(NamedTuple):
    left: bool
    fill: Any


@dataclass
class Padding:
    """It is false as long as the function has not been seen to pad."""

    pads: dict[Dimension, Pad] = field(default_factory=dict)
    common: set[str] = field(default_factory=set)  # fields without rows that follow the longest
    irregular: set[str] = field(default_factory=set)  # that must be cut out of the whole batch
    crops: bool = False  # some of those, which nothing can mask
    fixed: dict[Dimension, int] | None = None  # sizes that no sample has changed so far
    examples: list[tuple[Any, Any]] = field(default_factory=list)  # without and with padding
    masked: bool | None = None  # whether the gradient is the same for both, once that is asked

    def __bool__(self) -> bool:
        return bool(self.pads or self.irregular)

    @property
    def fields(self) -> set[str]:
        return {name for name, _ in self.pads} | self.common | self.irregular

    def learn(self, other: "Padding") -> None:
        """From other samples."""
        fixed = other.fixed or {}
        self.fixed = fixed if self.fixed is None else dict(self.fixed.items() & fixed.items())
        if other.pads.keys() - self.pads.keys() or other.irregular - self.irregular:
            self.pads, self.common = other.pads | self.pads, other.common | self.common
            self.irregular, self.crops = other.irregular | self.irregular, other.crops or self.crops
            self.examples, self.masked = self.examples + other.examples, None

    def surprises(self, batch: Any) -> bool:
        """Whether a size that was fixed has changed. It is then no longer taken to be."""
        if not self.fixed:
            return False
        sizes, before = _sizes(_fields(batch)), self.fixed
        self.fixed = {key: size for key, size in before.items() if sizes.get(key, size) == size}
        return self.fixed != before

    def extended(self, share: Any, whole: Any) -> Any:
        wanted = _fields(whole)

        def extend(name: str, value: Any) -> Any:
            if name in self.common:
                return wanted.get(name, value)
            for dim in range(getattr(value, "ndim", 0)) if name in wanted else ():
                if pad := self.pads.get((name, dim)):
                    value = _filled(value, dim, wanted[name].shape[dim], pad)
            return value

        return _mapped(parse(share), extend)


def examine(samples: list[Any], attempt: Attempt) -> Padding:
    ends = samples[:_MOST_SAMPLES] + samples[_MOST_SAMPLES:][-_MOST_SAMPLES:]
    alone = {n: attempt([sample] * 3) for n, sample in enumerate(ends)}
    sizes = {n: each for n, batch in alone.items() if (each := _sizes(_fields(batch)))}
    if not sizes:
        return Padding()
    first = min(sizes)
    rows = _row_dimensions(alone[first], attempt([ends[first]] * 6))
    mixed = cache(lambda short, long: attempt([ends[short], ends[short], ends[long]]))
    found, pairs = Padding(), {}
    fixed: dict[Dimension, int] = {}
    for key in [key for key in sizes[first] if key[0] in rows and key[1] != rows[key[0]]]:
        own = {n: each[key] for n, each in sizes.items() if key in each}
        short, long = min(own, key=own.__getitem__), max(own, key=own.__getitem__)
        has_rows = rows[key[0]] is not None
        if own[short] == own[long]:
            fixed |= {key: own[short]} if has_rows else {}
        elif (together := _sizes(_fields(mixed(short, long))).get(key)) != own[long]:
            if has_rows and together == own[short]:
                found.irregular.add(key[0])
                found.crops = True
        elif has_rows:
            pairs[key] = short, long
        else:
            found.common.add(key[0])
    found.fixed = fixed
    if not pairs:
        return found
    middles = {
        pair: (_middles(alone[pair[0]], rows), _middles(mixed(*pair), rows))
        for pair in pairs.values()
    }
    for key, pair in pairs.items():
        found.pads[key] = _pad(key, *middles[pair], [each for each in pairs if pairs[each] == pair])
    whole = attempt(samples)
    drawn = _drawn(whole, attempt(samples, 1))
    # The filling may be the sample's own, such as its last value.
    for short, long in [*middles, *product([*sizes][:_VERIFIED], {n for _, n in middles})]:
        made = found.extended(alone[short], mixed(short, long))
        found.irregular |= _differing(made, mixed(short, long), rows, drawn)
    found.irregular |= {k[0] for k in pairs if not _is_one_value(k, found, *middles[pairs[k]])}
    tried = {*middles, *[(n, p[1]) for key, p in pairs.items() for n in _shorter(sizes, key, p[1])]}
    if found.irregular:
        with suppress(UnclearRows):
            both = [(alone[short], mixed(short, long)) for short, long in sorted(tried)]
            found.examples = [(_middle_row(one), _middle_row(other)) for one, other in both]
    else:
        shorter = [alone[short] for short in sorted({short for short, _ in tried})]
        found.examples = [(each, found.extended(each, whole)) for each in shorter]
    return found


def _shorter(sizes: dict[int, dict[Dimension, int]], key: Dimension, long: int) -> list[int]:
    """Further samples that get padding, since on one alone it may have no effect by chance."""
    found = {own[key]: n for n, own in sizes.items() if own.get(key, math.inf) < sizes[long][key]}
    return [found[sorted(found)[place]] for place in (len(found) // 2, -1)]


def _middle_row(batch: Any) -> Any:
    return RowFinder().rows(batch).cut(1, 2)


def _pad(
    key: Dimension, short: dict[str, Tensor], long: dict[str, Tensor], others: list[Dimension]
) -> Pad:
    """Fields of one length are padded on one side, which a random one alone may not show."""

    def lengths(key: Dimension) -> tuple[int, int]:
        return short[key[0]].shape[key[1]], long[key[0]].shape[key[1]]

    def matches(left: bool) -> int:
        alike = [name for name, dim in others if lengths((name, dim)) == lengths(key)]
        corners = {
            name: tuple(slice(-n, None) if left and n else slice(n) for n in short[name].shape)
            for name in alike
        }
        return sum(int((long[name][each] == short[name]).sum()) for name, each in corners.items())

    left = matches(True) > matches(False)
    return Pad(left, long[key[0]].flatten()[0 if left else -1].item())


def _is_one_value(
    key: Dimension, found: Padding, short: dict[str, Tensor], long: dict[str, Tensor]
) -> bool:
    (name, dim), pad = key, found.pads[key]
    length = short[name].shape[dim]
    border = long[name].narrow(dim, 0 if pad.left else length, long[name].shape[dim] - length)
    return _close(border, torch.full_like(border, pad.fill))


def _differing(made: Any, real: Any, rows: dict[str, int | None], drawn: set[str]) -> set[str]:
    """The fields whose middle rows do, as a length would that is a part of the longest."""
    these, those = _fields(made), _fields(real)
    return {
        name
        for name, dim in rows.items()
        if dim is not None and name in these and name in those and name not in drawn
        if these[name].shape == those[name].shape and not is_order(those[name])
        if not _close(_middle(these[name], dim), _middle(those[name], dim))
    }


def _close(one: Tensor, other: Tensor) -> bool:
    if not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    return torch.allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True)


def _drawn(batch: Any, again: Any) -> set[str]:
    """The fields that depend on the seed."""
    others = _fields(again)
    return {n for n, v in _fields(batch).items() if tree.digest(v) != tree.digest(others.get(n))}


def _row_dimensions(batch: Any, doubled: Any) -> dict[str, int | None]:
    """Of the fields that the rows share. A list with an item for each row has none such."""
    lengths = {node.name: len(node.value) for node in _nodes(doubled) if node.is_sequence}
    lists = [n for n in _nodes(batch) if n.is_sequence and lengths.get(n.name) != len(n.value)]
    by_row, twice = tuple(f"{node.name}[" for node in lists), _sizes(_fields(doubled))
    found: dict[str, int | None] = {}
    for (name, dim), size in _sizes(_fields(batch)).items():
        if not name.startswith(by_row) and found.get(name) is None:
            found[name] = dim if dim != _VALUE and twice.get((name, dim)) == 2 * size > 0 else None
    return found


def _middles(batch: Any, rows: dict[str, int | None]) -> dict[str, Tensor]:
    fields = _fields(batch)
    return {n: _middle(v, dim) for n, v in fields.items() if (dim := rows.get(n)) is not None}


def _middle(value: Any, dim: int) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
    return tensor.narrow(dim, tensor.shape[dim] // 2, min(1, tensor.shape[dim]))


def _filled(value: Any, dim: int, size: int, pad: Pad) -> Any:
    if size <= value.shape[dim]:
        return value
    shape = (*value.shape[:dim], size - value.shape[dim], *value.shape[dim + 1 :])
    order = -1 if pad.left else 1
    if isinstance(value, Tensor):
        return torch.cat([value, value.new_full(shape, pad.fill)][::order], dim)
    return np.concatenate([value, np.full(shape, pad.fill, value.dtype)][::order], dim)


def _sizes(fields: dict[str, Any]) -> dict[Dimension, int]:
    return {
        (name, dim): size
        for name, value in fields.items()
        for dim, size in (
            enumerate(value.shape) if getattr(value, "ndim", 0) else [(_VALUE, int(value))]
        )
    }


def _fields(batch: Any) -> dict[str, Any]:
    return {node.name: node.value for node in _nodes(batch) if _is_field(node.value)}


def _is_field(value: Any) -> bool:
    if isinstance(value, Tensor):
        dense = value.layout == torch.strided and not value.is_nested
        return dense and (value.ndim > 0 or value.dtype in (torch.int32, torch.int64))
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return type(value) is int


def _nodes(batch: Any) -> Iterator[Node]:
    for node in () if isinstance(batch, Exception) else parse(batch).walk():
        yield from inner.walk() if (inner := _attributes(node)) else [node]


def _attributes(node: Node) -> Node | None:
    """Of an object of the script's own class."""
    opaque = not (node.rebuild or isinstance(node.value, Tensor | type))
    fields = getattr(node.value, "__dict__", None) if opaque else None
    return parse(fields, node.name) if type(fields) is dict else None


def _mapped(node: Node, change: Callable[[str, Any], Any], descends: bool = True) -> Any:
    """A container in which nothing changes stays the very object."""
    if _is_field(node.value):
        return change(node.name, node.value)
    if node.rebuild:
        values = [_mapped(child, change, descends) for child in node.children]
        same = all(new is child.value for new, child in zip(values, node.children, strict=True))
        return node.value if same else node.rebuild(values)
    inner = _attributes(node) if descends else None
    if not inner or (fields := _mapped(inner, change, descends=False)) is inner.value:
        return node.value
    vars(new := copy.copy(node.value)).update(fields)
    return new
