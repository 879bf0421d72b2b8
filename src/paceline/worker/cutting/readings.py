"""What a piece has shown of its loss, in plain numbers that can go to other workers."""

import math

from msgspec import Struct
from torch import Tensor

from paceline.worker.cutting import origins
from paceline.worker.cutting.tape import Level, Tape, TensorView
from paceline.worker.cutting.terms import Factor, Kind, LossTerm


class Facts(Struct, array_like=True):
    """Of a term, from a tape."""

    level: int
    counts: list[int]  # its factors that are counts over the rows, such as `mask.sum()`
    by_value: bool  # one of those is a Python number, which may equal a count by chance
    metrics: list[int]  # those of them that equal only a count that may just be logged
    selects: bool  # the number of its elements may depend on values
    divides: bool  # the operations of an opaque term take a mean


class TermReading(Struct, array_like=True):
    denominator: float
    divisors: list[float]  # of its factors
    empty: bool
    size: int = 0  # of what it reduces


class TermGroup(Struct, array_like=True):
    """Terms that are alike. What is said of one term is said of the first."""

    kind: Kind
    count: int
    members: list[TermReading]
    shape: list[int]
    summed: list[int]
    weighted: bool  # its denominator depends on the labels
    facts: Facts | None

    @property
    def is_full(self) -> bool:
        """Whether it is a mean over labels, none of which is ignored or weighted."""
        return self.weighted and self.members[0].denominator == self.members[0].size


class Reading(Struct, array_like=True):
    batch: int  # the run's steps before it
    rows: int
    groups: list[TermGroup]


def member(term: LossTerm) -> TermReading:
    divisors = [factor.divisor for factor in term.factors]
    return TermReading(
        term.denominator, divisors, 1 in divisors and term.is_empty(), math.prod(term.shape)
    )


def group(terms: list[LossTerm], tape: Tape | None) -> TermGroup:
    if not terms:  # they are inside a compiled function
        return TermGroup("compiled", 0, [], [], [], False, None)
    first, members = terms[0], [member(term) for term in terms]
    weighted, facts = first.total is not None, _facts(first, tape) if tape else None
    return TermGroup(first.kind, len(terms), members, [*first.shape], first.summed, weighted, facts)


def _facts(term: LossTerm, tape: Tape) -> Facts:
    operations = tape.of_node(term.reduction)[: None if term.kind == "custom" else 1]
    levels = [view.storage.level for each in operations for view in each.reads]
    found = {place: counted(term, factor, tape) for place, factor in enumerate(term.factors)}
    counts = [place for place, views in found.items() if views]
    by_value = [place for place in counts if not tape.find(term.factors[place].operand)]
    metrics = [
        p for p in by_value if all(origins.may_be_a_metric(tape, v.storage) for v in found[p])
    ]
    divides = term.kind in ("opaque", "custom") and origins.divides(tape, operations)
    selects = origins.follows_a_selection(operations)
    level = max(levels, default=Level.FREE)
    if level == Level.SIZED and tape.gathered and tape.rows not in term.shape:
        level = Level.FREE
    return Facts(int(level), counts, bool(by_value), metrics, selects, divides)


def counted(term: LossTerm, factor: Factor, tape: Tape) -> list[TensorView]:
    """The counts over the rows that a factor of the term may be, if any."""
    kinds = ("sum", "mean") if term.kind == "mean" else ("sum",)
    return [view for view in _views(factor, tape) if origins.count_of(view.storage) in kinds]


def _views(factor: Factor, tape: Tape) -> list[TensorView]:
    """The values on the tape that it may be. A Python number can only be told by its value."""
    operand = factor.operand
    if isinstance(operand, Tensor) and operand.numel() != 1:
        return []
    if view := tape.find(operand):
        return [view]
    divisor = factor.divisor
    return [
        view
        for value, view in tape.items
        if view.dtype.itemsize > 1
        and isinstance(value, int | float)
        and any(math.isclose(max(value, 1), each, rel_tol=1e-5) for each in _both_ways(divisor))
    ]


def _both_ways(divisor: float) -> tuple[float, float]:
    return divisor, 1 / divisor if divisor else math.inf
