"""A backward pass in two halves: the gradients of a stage's inputs, and later those of its weights.

Only the first half holds up the stage before (Qi et al., 2023, "Zero Bubble Pipeline Parallelism").
A *fork* is a node of the autograd graph that leads both to the inputs and to weights, as a dense
layer's does. The first half notes the gradient that reaches each fork, and the second runs each
fork again, for its weights alone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from paceline.parallel.pipeline.wiring import StageInput
from paceline.parallel.values import nodes_behind

Node = Any
Gradients = tuple[Tensor | None, ...]


class Fork:
    """`weights` are the nodes that accumulate the gradients which it alone makes."""

    def __init__(self, node: Node, weights: list[Node]) -> None:
        self._node, self._weights = node, weights
        self._noted: list[Gradients] = []
        node.register_prehook(_first_of(self._noted))

    def finish(self) -> None:
        given = {
            n: each for noted in self._noted for n, each in enumerate(noted) if each is not None
        }
        edges = [GradientEdge(self._node, n) for n in given]
        backward(edges, list(given.values()), self._weights)


def backward(
    edges: list[GradientEdge],
    gradients: list[Tensor],
    leaves: Iterable[Node] | None = None,
    keep: bool = False,
) -> None:
    if edges:
        inputs = None if leaves is None else [GradientEdge(leaf, 0) for leaf in leaves]
        torch.autograd.backward(edges, gradients, retain_graph=keep, inputs=inputs)


def first_half(edges: list[GradientEdge], gradients: list[Tensor]) -> list[Fork]:
    """It also makes the gradients that cannot wait, such as that of a weight with two uses."""
    roots = [edge.node for edge in edges]
    earlier = {
        node: [each for each, _ in node.next_functions if each is not None]
        for node in nodes_behind(roots)
    }
    waiting = _forks(roots, earlier)
    forks = [Fork(node, weights) for node, weights in waiting.items()]
    later = {weight for weights in waiting.values() for weight in weights}
    now = [node for node, own in earlier.items() if not own and node not in later]
    backward(edges, gradients, now if forks else None, keep=bool(forks))
    return forks


def second_half(forks: list[Fork]) -> None:
    """It empties the list, so that each fork's tensors are freed in turn."""
    while forks:
        forks.pop().finish()


def _forks(roots: list[Node], earlier: dict[Node, list[Node]]) -> dict[Node, list[Node]]:
    """None if there is a function in Python, or a compiled one, which may mind a second pass."""
    functions = [node for node in earlier if hasattr(node, "_forward_cls")]
    if any(node._forward_cls is not StageInput for node in functions):
        return {}
    readers = defaultdict(list)
    for node, own in earlier.items():
        for each in own:
            readers[each].append(node)
    path, pending = dict[Node, None](), list(functions)  # the nodes that lead to an input
    while pending:
        if (node := pending.pop()) not in path:
            path[node] = None
            pending += readers[node]

    def leaves(nodes: list[Node]) -> list[Node]:
        aside = nodes_behind(node for node in nodes if node not in path)
        return [node for node in aside if not earlier[node]]

    found = {node: leaves(earlier[node]) for node in path if node not in functions}
    uses = Counter(leaf for own in (leaves(roots), *found.values()) for leaf in own)
    alone = {node: [leaf for leaf in own if uses[leaf] == 1] for node, own in found.items()}
    return {node: own for node, own in alone.items() if own and not _has_hooked_tensors(node)}


def _first_of(noted: list[Gradients]) -> Any:
    """A tensor's hooks run before this one in both halves, and must count only once."""

    def hook(gradients: Gradients) -> Gradients:
        noted[:] = noted or [gradients]
        return noted[0]

    return hook


def _has_hooked_tensors(node: Node) -> bool:
    """Under `torch.utils.checkpoint`, each fork would repeat the forward pass of its block."""
    kind: type = type(node)
    saved = (getattr(node, name) for name in _saved_by(kind))
    return any(getattr(each, "unpack_hook", None) for each in saved)


@cache
def _saved_by(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
