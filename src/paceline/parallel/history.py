"""Walks the graph that autograd has recorded."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(ends: Iterable[Any]) -> Iterator[Any]:
    """Those nodes, and each that backward would reach from them. An end may be None."""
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
