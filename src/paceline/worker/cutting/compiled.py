"""Reads a loss that lies inside a compiled function, from what it was when it ran eagerly.

The function's graph is one closed node. But its backward pass must divide by the loss's counts, so
it has usually saved them, as tensors of one number.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from paceline.worker.cutting.readings import Reading, TermReading
from paceline.worker.cutting.rules import TermRule, Unclear
from paceline.worker.cutting.terms import Factor, LossTerm

_FEW = 64
_OUTSIDE = "and lie inside a compiled function. Compute the loss outside that function"


class Eager(NamedTuple):
    signature: tuple[tuple[str, ...], ...]
    order: list[int]  # in which the groups of terms were computed
    rules: list[TermRule]
    reading: Reading
    standing: list[UntypedStorage]  # of single numbers that are no counts


def aligned(groups: list[list[LossTerm]], eager: Eager, rows: int) -> list[list[LossTerm]] | None:
    """The terms in the places that they had eagerly, if they fit. Raises `Unclear`."""
    visible = [group for group in groups if group[0].kind != "compiled"]
    places: list[list[LossTerm]] = []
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


def _stand_ins(
    term: LossTerm, eager: Eager, hidden: list[int], rows: int
) -> dict[int, list[LossTerm]]:
    rules, groups = eager.rules, eager.reading.groups
    if len({rules[place].degree for place in hidden}) > 1:
        raise Unclear(f"some of its terms are sums and some are not, {_OUTSIDE}")
    with_rows = [place for place in hidden if not rules[place].free]
    members = [(place, each) for place in with_rows for each in groups[place].members]
    counted = [(place, each) for place, each in members if _has_saved_count(eager, place)]
    saved = _saved_counts(term, eager, [place for place, _ in counted]) if counted else []
    counts = [each.item() for each in saved]
    eagerly = [rules[place].count(each) for place, each in counted]

    def by_rows(place: int, member: TermReading) -> LossTerm:
        return _with_count(
            term, eager, place, rules[place].count(member) * rows / eager.reading.rows, rows
        )

    alike = len(counted) == len(members) and all(
        max(c) <= 1.01 * min(c) for c in (counts, eagerly) if c
    )
    if len(saved) < len(counted) and not (saved and alike):
        recomputed = [pair for pair in counted if _is_recomputed(eager, *pair)]
        if any(
            _leaves_some_out(term, each.size * rows / eager.reading.rows) for _, each in recomputed
        ):
            raise Unclear(
                f"its terms have counts over so few elements that none is saved, {_OUTSIDE}"
            )
        counted = [pair for pair in counted if pair not in recomputed]
    if not counted:
        first = members[0] if members else (hidden[0], groups[hidden[0]].members[0])
        return {first[0]: [by_rows(*first)]}
    by_labels = all(groups[place].weighted and not rules[place].factors for place, _ in counted)
    can_scale = (
        by_labels and rules[hidden[0]].degree == 1 and all(t.is_floating_point() for t in saved)
    )
    if len(members) > 1 and len(saved) == len(counted) and can_scale:
        # Each term gets its factor through its own count.
        found: dict[int, list[LossTerm]] = {place: [] for place in with_rows}
        totals = {id(member): total for (_, member), total in zip(counted, saved, strict=True)}
        for place, member in members:
            total = totals.get(id(member))
            one = (
                by_rows(place, member)
                if total is None
                else _with_count(term, eager, place, total.item(), rows)
            )
            found[place].append(replace(one, node=None, total=total))
        return found
    if saved and (alike or (len(saved) >= len(counted) and not any(c % rows for c in counts))):
        return {counted[0][0]: [_with_count(term, eager, counted[0][0], counts[0], rows)]}
    raise Unclear(f"its terms have denominators that cannot be told apart or read, {_OUTSIDE}")


def _is_recomputed(eager: Eager, place: int, member: TermReading) -> bool:
    """The compiler does not save a count over very few elements. It is then taken to stay that of
    all elements, if it was so eagerly."""
    return eager.rules[place].count(member) == member.size <= _FEW


def _leaves_some_out(term: LossTerm, size: float) -> bool:
    """The compiler has saved the mask or the labels in place of such a count. Another tensor of
    their size may have been saved too, so one that has left nothing out suffices."""
    saved = [each for each in term.node.saved_tensors if each is not None and each.numel() == size]
    masks = [each for each in saved if bool(((each == 0) | (each == 1)).all())]
    full = [bool(each.all()) or not each.any() for each in masks if each.dtype != torch.int64]
    full += [bool((each >= 0).all()) for each in saved if each.dtype == torch.int64 and not full]
    return bool(full) and not any(full)


def _saved_counts(term: LossTerm, eager: Eager, counted: list[int]) -> list[Tensor]:
    """Other single numbers may have been saved too, such as a temperature or a constant 0."""
    saved = [each for each in term.node.saved_tensors if each is not None and not each.ndim]
    standing = {each.data_ptr() for each in eager.standing}
    saved = [
        t for t in saved if not (t.requires_grad or t.untyped_storage().data_ptr() in standing)
    ]
    groups = [eager.reading.groups[place] for place in counted]
    if not all(group.weighted for group in groups):
        saved = [each for each in saved if each.item() or not each.is_floating_point()]
    whole = [each for each in saved if float(each.item()).is_integer()]
    counts = [
        eager.rules[place].count(g.members[0]) for place, g in zip(counted, groups, strict=True)
    ]
    expects_whole = all(float(count).is_integer() for count in counts)
    were_full = counts == [group.members[0].size for group in groups]
    return whole if expects_whole and (whole or were_full) else saved


def _has_saved_count(eager: Eager, place: int) -> bool:
    rule, group = eager.rules[place], eager.reading.groups[place]
    if group.weighted or rule.factors:
        return rule.counted
    if rule.own and not rule.steady and eager.reading.rows not in group.shape:
        raise Unclear(f"its terms are means over a selection of elements, {_OUTSIDE}")
    return False


def _with_count(term: LossTerm, eager: Eager, place: int, count: float, rows: int) -> LossTerm:
    rule, member = eager.rules[place], eager.reading.groups[place].members[0]
    factors = [Factor(1.0, True) for _ in member.divisors]
    if rule.factors and not rule.own:
        factors[rule.factors[0]] = Factor(count, True)
    shape = (round(count),) if count % rows == 0 else (rows,)
    return replace(term, factors=factors, size=count, shape=shape)
