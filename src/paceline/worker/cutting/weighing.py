"""From the rules of a loss to the weight of a piece, and to a factor for each term.

The batch's gradient is the mean of the pieces' gradients by their weights. For one mean the weight
is its denominator, and nothing more is needed. Any other term has its gradient multiplied first.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.worker.cutting.readings import Reading, TermReading, member
from paceline.worker.cutting.rules import TermRule, sizes_by_rows
from paceline.worker.cutting.terms import LossTerm


class Piece(NamedTuple):
    rows: int
    planned: int  # more than `rows` if a `collate_fn` has dropped some
    batch: int  # the planned rows of the whole batch


@dataclass(slots=True)
class Weighed:
    """A term that depends on the rows."""

    term: LossTerm
    count: float | None
    power: int
    steady: bool  # it has no count, or one that is the same for every row


@dataclass
class Weighing:
    weight: float
    factors: list[tuple[LossTerm, float]] = field(default_factory=list)  # of those that have rows
    free: bool = False  # whether there are others
    by_rows: bool = False  # the weights of all pieces are in proportion to their rows

    @property
    def factor(self) -> float | None:
        """That of all terms with rows, if it is the same."""
        if len(self.factors) == 1:
            return self.factors[0][1]
        first, *others = [factor for _, factor in self.factors] or [1.0]
        return first if all(math.isclose(first, each, rel_tol=1e-4) for each in others) else None

    def in_place_of(self, applied: "Weighing") -> float | None:
        """What turns a gradient that was made under another weighing into this one's, if any."""
        if self.factor is None or not applied.factor:
            return None
        ratio = self.factor / applied.factor
        return ratio if applied.factor == 1 or not self.free or math.isclose(ratio, 1) else None

    def apply(self) -> list[torch.utils.hooks.RemovableHandle]:
        """Before the backward pass."""
        hooks = []
        for term, factor in self.factors:
            if factor != 1 and term.node:
                hooks.append(term.node.register_prehook(partial(_scaled, factor)))
            elif factor != 1 and term.total is not None:  # which a compiled function divides by
                term.total.data.fill_(term.denominator / factor if factor else 1)
        return hooks


def weighed(groups: list[list[LossTerm]], rules: list[TermRule], rows: int) -> list[Weighed]:
    found = []
    for terms, rule in zip(groups, rules, strict=True):
        for term in () if rule.free else terms:
            numbers = member(term) if rule.factors else TermReading(term.denominator, [], False)
            count = rule.count(numbers) if rule.counted else None
            steady = count is None or (rule.steady and count % rows == 0)
            found.append(Weighed(term, count, rule.power, steady))
    return found


def alone(terms: Sequence[Weighed], piece: Piece, weight: float | None = None) -> Weighing:
    """If `always_alike` or `alike_here` holds. `weight` is that of an earlier backward pass."""
    if len(terms) == 1 and weight is None and (only := terms[0]).count and not only.power:
        return Weighing(float(only.count), [(only.term, 1.0)], by_rows=only.steady)  # one mean
    counts = [each.count for each in terms if each.count is not None]
    if weight is None:
        summed = bool(terms) and all(each.power == 0 for each in terms)
        weight = counts[0] if counts else piece.planned if summed else piece.rows
    share = piece.planned / piece.batch
    factors = [(each.term, share ** _excess(each)) for each in terms]
    return Weighing(float(weight), factors, by_rows=all(each.steady for each in terms))


def always_alike(terms: Sequence[Weighed], piece: Piece) -> bool:
    """Whether one weight fits all terms, in this piece and by their form in all others."""
    if len(terms) == 1:
        return True
    if all(each.steady for each in terms):
        return piece.rows == piece.planned or len(set(map(_excess, terms))) <= 1
    first, *others = terms
    return all(_close(each, first) and _same_count(each.term, first.term) for each in others)


def alike_here(terms: Sequence[Weighed], piece: Piece) -> bool:
    """Whether one weight fits all terms, provided that this holds for the other pieces too."""
    if len(terms) == 1 or all(_close(each, terms[0]) for each in terms):
        return True
    by_rows = [replace(each, steady=each.steady or is_full(each, piece.rows)) for each in terms]
    return all(each.steady for each in by_rows) and always_alike(by_rows, piece)


def is_full(each: Weighed, rows: int) -> bool:
    """Whether its count is that of all its elements or places, with none ignored."""
    return each.count in sizes_by_rows(each.term.shape, rows)


def together(
    groups: list[list[LossTerm]], rules: list[TermRule], own: Reading, readings: Iterable[Reading]
) -> Weighing:
    """From the readings of all pieces of the batch. The weight is the piece's rows."""
    readings, factors = list(readings), []
    share = own.rows / sum(reading.rows for reading in readings)
    for number, (terms, rule) in enumerate(zip(groups, rules, strict=True)):
        for place, term in enumerate(() if rule.free else terms):
            factor = share ** (rule.power - (not rule.steady))
            if rule.counted and not rule.steady:
                members = (reading.groups[number].members[place:][:1] for reading in readings)
                total = sum(rule.count(each) for some in members for each in some)
                factor *= rule.count(own.groups[number].members[place]) / total if total else 0.0
            factors.append((term, factor))
    return Weighing(float(own.rows), factors, by_rows=True)


def _excess(each: Weighed) -> int:
    """The power of the rows by which it is divided, beyond that of a mean."""
    return each.power - (each.count is None)


def _close(one: Weighed, other: Weighed) -> bool:
    """Two sums of the same class weights may have been rounded differently."""
    if one.count is None or other.count is None:
        return False
    total = one.term.total if other.term.total is None else other.term.total
    rounding = 1e-9 if total is None else 8 * torch.finfo(total.dtype).eps
    return math.isclose(one.count, other.count, rel_tol=rounding)


def _same_count(one: LossTerm, other: LossTerm) -> bool:
    """As with label smoothing, several heads on the same labels, or one mask for several terms."""
    smooths = one.source is other.source and "MaskedFill" in one.names + other.names
    return smooths or _origin(one) == _origin(other) != []


def _origin(term: LossTerm) -> list[object]:
    if term.total is not None and hasattr(node := term.reduction, "_saved_target"):
        weight = node._saved_weight
        return [node._saved_target.data_ptr(), weight is not None and weight.data_ptr()]
    operands = [factor.operand for factor in term.factors if factor.divides]
    return [each.data_ptr() for each in operands if isinstance(each, Tensor)]


def _scaled(factor: float, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """The gradient of a mean of nothing may be infinite."""
    return tuple(
        each if each is None else each * factor if factor else torch.zeros_like(each)
        for each in gradients
    )
