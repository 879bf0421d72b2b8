"""Reads a loss that lies inside a compiled function, from what it was when it ran eagerly.

The function's graph is one closed node. But its backward pass must divide by the loss's counts, so
it has usually saved them, as tensors of one number.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from paceline.worker.cutting.readings import Reading
from paceline.worker.cutting.rules import Rule, Unclear
from paceline.worker.cutting.terms import Factor, Term

_OUTSIDE = "and lie inside a compiled function. Compute the loss outside that function"


class Eager(NamedTuple):
    signature: tuple[tuple[str, ...], ...]
    order: list[int]  # in which the groups of terms were computed
    rules: list[Rule]
    reading: Reading


def aligned(groups: list[list[Term]], eager: Eager, rows: int) -> list[list[Term]] | None:
    """The terms in the places that they had eagerly, if they fit. Raises `Unclear`."""
    visible = [group for group in groups if group[0].kind != "compiled"]
    places: list[list[Term]] = []
    for names in eager.signature:
        fits = visible and visible[0][0].names[:2] == names[:2]
        places.append(visible.pop(0) if fits else [])
    closed = [term for group in groups for term in group if term.kind == "compiled"]
    hidden = [place for place in eager.order if not places[place]]
    if visible or bool(closed) != bool(hidden):
        return None
    for place, terms in _stand_ins(closed[0], eager, hidden, rows).items() if closed else ():
        places[place] = terms
    return places


def _stand_ins(term: Term, eager: Eager, hidden: list[int], rows: int) -> dict[int, list[Term]]:
    rules, groups = eager.rules, eager.reading.groups
    if len({rules[place].degree for place in hidden}) > 1:
        raise Unclear(f"some of its terms are sums and some are not, {_OUTSIDE}")
    with_rows = [place for place in hidden if not rules[place].free]
    counted = [place for place in with_rows if _has_saved_count(eager, place)]
    first = (counted or with_rows or hidden)[0]
    saved = _saved_counts(term, eager, counted) if counted else []
    per_row = rules[first].count(groups[first].members[0]) / eager.reading.rows
    if not saved:  # the compiler computes a count again if that is over very few elements
        if not all(_was_full(eager, place) for place in counted):
            raise Unclear(f"its terms have counts that cannot be read, {_OUTSIDE}")
        return {first: [_with_count(term, eager, first, per_row * rows, rows)]}
    counts = [each.item() for each in saved]
    members = [place for place in counted for _ in range(groups[place].count)]
    by_labels = all(groups[place].weighted and not rules[place].factors for place in with_rows)
    if by_labels and 1 < len(members) == len(saved) and all(t.is_floating_point() for t in saved):
        found: dict[int, list[Term]] = {place: [] for place in counted}
        for place, total in zip(members, saved, strict=True):
            stand_in = _with_count(term, eager, place, total.item(), rows)
            found[place].append(replace(stand_in, node=None, total=total))
        return found
    eagerly = [rules[place].count(each) for place in counted for each in groups[place].members]
    if len(saved) < len(members) and max(eagerly) > 1.01 * min(eagerly):
        # The others are over a few rows. They can only have been whole if no label is ignored.
        if not all(_was_full(eager, place) for place in counted) or any(c % rows for c in counts):
            raise Unclear(f"some of its terms have counts that cannot be read, {_OUTSIDE}")
    elif counted == with_rows and max(counts) <= 1.01 * min(counts):
        return {first: [_with_count(term, eager, first, counts[0], rows)]}
    if all(count % rows == 0 for count in counts):
        return {first: [_with_count(term, eager, first, counts[0], rows)]}
    raise Unclear(f"its terms have different denominators, {_OUTSIDE}")


def _saved_counts(term: Term, eager: Eager, counted: list[int]) -> list[Tensor]:
    """Other single numbers may have been saved too, such as a temperature or a constant 0."""
    saved = [each for each in term.node.saved_tensors if each is not None and not each.ndim]
    saved = [each for each in saved if not each.requires_grad]
    groups = [eager.reading.groups[place] for place in counted]
    if not all(group.weighted for group in groups):
        saved = [each for each in saved if each.item() or not each.is_floating_point()]
    whole = [each for each in saved if float(each.item()).is_integer()]
    counts = [
        eager.rules[place].count(g.members[0]) for place, g in zip(counted, groups, strict=True)
    ]
    expects_whole = all(float(count).is_integer() for count in counts)
    return whole if expects_whole and (whole or _was_full(eager, counted[0])) else saved


def _was_full(eager: Eager, place: int) -> bool:
    group = eager.reading.groups[place]
    return eager.rules[place].count(group.members[0]) == math.prod(group.shape)


def _has_saved_count(eager: Eager, place: int) -> bool:
    rule, group = eager.rules[place], eager.reading.groups[place]
    if group.weighted or rule.factors:
        return rule.counted
    if rule.own and not rule.steady and eager.reading.rows not in group.shape:
        raise Unclear(f"its terms are means over a selection of elements, {_OUTSIDE}")
    return False


def _with_count(term: Term, eager: Eager, place: int, count: float, rows: int) -> Term:
    rule, member = eager.rules[place], eager.reading.groups[place].members[0]
    factors = [Factor(1.0, True) for _ in member.divisors]
    if rule.factors and not rule.own:
        factors[rule.factors[0]] = Factor(count, True)
    shape = (round(count),) if count % rows == 0 else (rows,)
    return replace(term, factors=factors, size=count, shape=shape)
