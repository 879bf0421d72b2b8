"""Reads a loss from its autograd graph, as a sum of terms that each reduce over something."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from paceline.state.devices import Later, item_later, on_gpu

Node = Any
Kind = Literal["mean", "sum", "opaque", "custom", "compiled"]

_UNCHANGED = frozenset(
    [
        "Neg",
        "View",
        "UnsafeView",
        "ReshapeAlias",
        "Squeeze",
        "Unsqueeze",
        "Clone",
        "ToCopy",
        "Alias",
        "Expand",
        "Rsub",
    ]
)
_PASSED = _UNCHANGED | {"Add", "Sub", "MaskedFill", "Where", "Transpose", "Permute", "T"}
_LONGEST = 8  # nodes that are followed from a reduction towards the model


@dataclass(slots=True)
class Factor:
    """A number that a term is multiplied or divided by."""

    operand: Tensor | float
    divides: bool
    asked: Later[float] | None = None  # for `largest`, of a GPU

    @property
    def divisor(self) -> float:
        operand = (self.asked or self.largest())()
        return abs(operand) if self.divides else 1 / abs(operand) if operand else math.inf

    def largest(self) -> Later[float]:
        """Of an operand that has many elements, the largest stands for all."""
        operand = self.operand
        if not (isinstance(operand, Tensor) and operand.numel()):
            return lambda: 0 if isinstance(operand, Tensor) else operand
        signed = operand.is_signed() and operand.numel() > 1
        return item_later((operand.abs() if signed else operand).max())


@dataclass(slots=True)
class LossTerm:
    node: Node  # whose gradient takes the term's factor. If it is None, `total` takes that
    reduction: Node
    kind: Kind
    names: tuple[str, ...]
    factors: list[Factor]
    path: tuple[int, ...]  # terms that share all their factors have the same
    size: float = 1  # the product of the numbers of elements that its means are over
    total: Tensor | None = None  # in place of `size`, if labels have weights or may be ignored
    shape: tuple[int, ...] = ()  # of the last tensor that is reduced
    summed: list[int] = field(default_factory=list)  # the sizes of dimensions that sums remove
    source: Node = None  # at which the reading has stopped
    asked: Later[float] | None = None  # for `total`, of a GPU

    @property
    def denominator(self) -> float:
        return self.size if self.total is None else (self.asked or self.total.item)()

    def ask(self, for_factors: bool) -> bool:
        """Ask a GPU for the term's numbers, to read them later. False if it has none of them."""
        factors = [f for f in self.factors if for_factors and _is_on_gpu(f.operand)]
        for factor in factors:
            factor.asked = factor.largest()
        if self.total is not None and on_gpu(self.total):
            self.asked = item_later(self.total)
        return bool(factors or self.asked)

    def is_empty(self) -> bool:
        """Whether a mask has left nothing, in which case scripts divide by 1 and not by 0."""
        masks = [f for f in self.factors if isinstance(f.operand, Tensor) and f.operand.ndim]
        return not math.prod(self.shape) or any(not (m.asked or m.largest())() for m in masks)


def read(nodes: Sequence[Node]) -> list[list[LossTerm]]:
    """The terms in groups. Those of a group are alike, as when a loop has added them up."""
    if len(nodes) == 1 and hasattr(nodes[0], "_saved_reduction"):  # one of torch's losses
        return [[_term(nodes[0], _name(nodes[0]), [], ())]]
    groups: dict[object, list[LossTerm]] = {}
    seen = set()
    for term in _terms(nodes):
        if term.node not in seen:
            seen.add(term.node)
            groups.setdefault((term.names, term.path), []).append(term)
    return list(groups.values())


def reaches(nodes: Iterable[Node], wanted: frozenset[int]) -> bool:
    """Leaves of these identities. A reentrant checkpoint hides them, and is taken to reach them."""
    waiting, seen = list(nodes), set()
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        if id(getattr(node, "variable", None)) in wanted or "Checkpoint" in node.name():
            return True
        seen.add(node)
        waiting += _inputs(node)
    return False


def _terms(nodes: Iterable[Node]) -> Iterator[LossTerm]:
    """Follows the arithmetic on single numbers."""
    waiting: list[tuple[Node, list[Factor], tuple[int, ...]]] = [(n, [], ()) for n in nodes]
    while waiting:
        node, factors, path = waiting.pop()
        name, inputs = _name(node), _inputs(node)
        if name in ("Add", "Sub") or name in _UNCHANGED or _is_mean_of_copies(node, name):
            pass
        elif name in ("Mul", "Div") and (factor := _factor(node, name)):
            factors, path = [*factors, factor], (*path, id(node))
        elif name in ("Mean", "Sum") and (parts := _numbers_under(node)):
            if name == "Mean":
                factors, path = [*factors, Factor(len(parts), True)], (*path, id(node))
            inputs = parts
        else:
            yield _term(node, name, factors, path)
            continue
        waiting += [(each, factors, path) for each in reversed(inputs)]


def _term(node: Node, name: str, factors: list[Factor], path: tuple[int, ...]) -> LossTerm:
    if name in ("Mul", "Div") and (scaled := _scaled_by_a_parameter(node)):
        scaled.node, scaled.factors = node, factors + scaled.factors
        return scaled
    term = LossTerm(node, node, "opaque", (f"{len(factors)}", name), list(factors), path)
    if name in ("Mean", "Sum"):
        _follow(term)
    elif reduction := getattr(node, "_saved_reduction", 0):
        term.kind, term.shape = "mean" if reduction == 1 else "sum", node._saved_target.shape
        term.source, term.names = _inputs(node)[0], (term.names[0], f"{name} {term.kind}")
        if reduction == 1:
            term.size, term.total = (
                math.prod(term.shape),
                getattr(node, "_saved_total_weight", None),
            )
    elif isinstance(node, BackwardCFunction):
        term.kind = "compiled" if name == "CompiledFunction" else "custom"
    elif name == "AccumulateGrad":
        term.kind = "mean"
    return term


def _follow(term: LossTerm) -> None:
    """Through the linear operations before a reduction, which may divide as well."""
    node, names = term.node, []
    term.kind = "sum"
    for _ in range(_LONGEST):
        name = _name(node)
        if name in ("Mean", "Sum"):
            term.shape = shape = node._saved_self_sym_sizes
            dims = getattr(node, "_saved_dim", None) or range(len(shape))
            sizes = [shape[dim if dim < 2**63 else dim - 2**64] for dim in dims] if shape else []
            if name == "Mean":
                term.kind, term.size = "mean", term.size * math.prod(sizes)
            else:
                term.summed += sizes
        elif name in ("Mul", "Div") and (factor := _factor(node, name)):
            term.factors.append(factor)
        elif name not in _PASSED:
            break
        names.append(name)
        node = _inputs(node)[0]
    term.source = node
    term.names = (term.names[0], *names, *[_name(each) for each in (node, *_inputs(node))])


def _scaled_by_a_parameter(node: Node) -> LossTerm | None:
    """As when the weights of several losses are learned."""
    first, second = _inputs(node) if len(_inputs(node)) == 2 else (None, None)
    options = [(first, second), (second, first)][: 2 if _name(node) == "Mul" else 1]
    for loss, scale in options if first else ():
        if _is_parameter(scale) and len(terms := list(_terms([loss]))) == 1:
            return terms[0]
    return None


def _is_parameter(node: Node, depth: int = 6) -> bool:
    """Or a short function of some, with no reduction."""
    if (name := _name(node)) == "AccumulateGrad":
        return True
    reduces = name in ("Mean", "Sum") or hasattr(node, "_saved_reduction")
    return not reduces and depth > 0 and all(_is_parameter(n, depth - 1) for n in _inputs(node))


def _factor(node: Node, name: str) -> Factor | None:
    first, *second = [each for each, _ in node.next_functions]
    if first and not any(second):
        return Factor(node._saved_other, name == "Div")
    return Factor(node._saved_self, False) if name == "Mul" and not first else None


def _is_mean_of_copies(node: Node, name: str) -> bool:
    """Of one number, which a script has expanded to stand among losses for each row."""
    below: Node = _inputs(node)[0] if name == "Mean" else None
    return _name(below) == "Expand" and not below._saved_self_sym_sizes


def _numbers_under(node: Node) -> list[Node]:
    """If it reduces one number, or several that have been stacked."""
    shape, (below,) = node._saved_self_sym_sizes, _inputs(node)
    if not shape:
        return [below]
    stacked = _name(below) == "Stack" and len(shape) == 1
    return _inputs(below) if stacked and len(_inputs(below)) == shape[0] else []


def _is_on_gpu(operand: Tensor | float) -> bool:
    return isinstance(operand, Tensor) and on_gpu(operand)


def _inputs(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each]


def _name(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]
