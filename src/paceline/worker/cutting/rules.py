"""Learns from readings how each term of a loss depends on the size of its piece.

The graph tells a mean from a sum, but not `total / len(x)` from `total / 16`. Pieces of two sizes
do. Where there has been only one size, the likelier reading is taken, and is checked later.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

from paceline.worker.cutting.readings import Facts, Reading, TermGroup, TermReading
from paceline.worker.cutting.tape import Level


class Unclear(Exception):
    """Its text says why a loss cannot be weighed."""


@dataclass(frozen=True)
class TermRule:
    """A term is a sum over the rows, divided by its count and by a power of the number of rows."""

    free: bool = False  # it does not depend on the rows at all
    own: bool = False  # its count includes the denominator of its mean
    factors: tuple[int, ...] = ()  # and these of its factors
    power: int = 0
    steady: bool = False  # its count is the same for every row

    @property
    def counted(self) -> bool:
        return self.own or bool(self.factors)

    @property
    def degree(self) -> int:
        """0 for a sum, and 1 for a mean or a term that any weights leave as it is."""
        return 1 if self.free else self.power + self.counted

    def count(self, member: TermReading) -> float:
        count = math.prod([member.divisors[place] for place in self.factors])
        return 0.0 if member.empty else count * (member.denominator if self.own else 1)


def learn(readings: Sequence[Reading]) -> list[TermRule]:
    """The latest come last. Raises `Unclear`."""
    return [_rule(_Evidence(readings, number)) for number in range(len(readings[-1].groups))]


def sizes_by_rows(shape: Sequence[int], rows: int) -> set[int]:
    """What a count over a tensor may be if no label is ignored: its rows, places or elements."""
    return {size for size in (rows, *accumulate(shape, mul)) if size % rows == 0}


def needs_two_sizes(reading: Reading) -> bool:
    return any(_Evidence([reading], number).doubtful for number in range(len(reading.groups)))


class _Evidence:
    """All that has been seen of one group of terms."""

    def __init__(self, readings: Sequence[Reading], number: int) -> None:
        seen = [each for each in readings if each.groups[number].kind != "compiled"]
        seen = seen or list(readings)
        self.rows = [reading.rows for reading in seen]
        self.groups = [reading.groups[number] for reading in seen]
        self.last: TermGroup = self.groups[-1]
        self.sizes_differ = len(set(self.rows)) > 1
        self.latest = [each.groups[number] for each in seen if each.batch == seen[-1].batch]
        self.places = range(min(len(group.members[0].divisors) for group in self.groups))
        taped = [group.facts for group in self.groups if group.facts]
        self.facts: Facts | None = taped[-1] if taped else None
        self.counts = [p for p in self.places if taped and all(p in f.counts for f in taped)]
        for place in self.facts.metrics if self.facts else ():
            if place in self.counts and len(set(self.divisors(place))) == 1:
                self.counts.remove(place)  # it is likelier to be a constant

    def divisors(self, place: int) -> list[float]:
        return [group.members[0].divisors[place] for group in self.groups]

    def power_of(self, values: Sequence[float]) -> int | None:
        """The power of the rows to which they are proportional."""
        for power in (0, 1, -1, 2):
            ratios = [value / rows**power for value, rows in zip(values, self.rows, strict=True)]
            if all(math.isclose(ratio, ratios[0], rel_tol=1e-6) for ratio in ratios):
                return power
        return None

    def may_be_rows(self, value: float) -> bool:
        multiple = value / self.rows[-1]
        return 1 <= multiple < math.inf and math.isclose(multiple, round(multiple), rel_tol=1e-6)

    @property
    def has_rows(self) -> bool:
        """Whether what the term reduces grows with the rows."""
        extents = [math.prod(group.shape) for group in self.groups]
        if self.sizes_differ:
            return len(set(extents)) > 1
        return self.may_be_rows(extents[-1])

    @property
    def free(self) -> bool:
        level = self.facts.level if self.facts else Level.SIZED
        unknown = self.last.kind not in ("mean", "sum") or self.has_rows or self.by_row
        return level == Level.FREE or (level == Level.SIZED and not unknown)

    @property
    def by_row(self) -> bool:
        """Whether a loop has made a term for each row."""
        if self.sizes_differ:
            return self.power_of([group.count for group in self.groups]) == 1
        rows = self.rows[-1]
        return rows > 1 and self.last.count == rows and rows in self.last.members[0].divisors

    @property
    def doubtful(self) -> bool:
        last, level = self.last, self.facts.level if self.facts else Level.SIZED
        if level == Level.FREE:
            return False
        if self.facts and self.facts.by_value:
            return True
        numbers = [self.divisors(place)[-1] for place in self.places if place not in self.counts]
        numbers = [number for number in numbers if number not in (0, 1)]
        if last.count > 1 and self.may_be_rows(last.count):
            return True
        if last.kind == "mean":
            both_ways = [*numbers, *[1 / number for number in numbers]]
            return any(map(self.may_be_rows, [*last.summed, *both_ways]))
        return bool(numbers) or (level == Level.SIZED and self.has_rows)


def _rule(evidence: _Evidence) -> TermRule:
    if evidence.free:
        return TermRule(free=True)
    last, facts = evidence.last, evidence.facts
    factors, power = _factors(evidence)
    if evidence.by_row:
        return TermRule(power=power) if not factors else TermRule(factors=factors, power=power)
    if last.kind not in ("mean", "sum"):
        return TermRule(
            factors=factors, power=power + _opaque_power(evidence, bool(factors or power))
        )
    sizes = [group.members[0].denominator for group in evidence.groups]
    selects = bool(facts and facts.selects)
    if last.kind == "sum":
        return TermRule(factors=factors, power=power)
    if not (last.weighted or selects or _grows(evidence, sizes)):  # its mean is over other things
        return TermRule(factors=factors, power=power + (not (last.summed or factors or power)))
    rule = TermRule(own=True, factors=factors, power=power)
    counts = [rule.count(group.members[0]) for group in evidence.groups]
    if factors and all(math.isclose(count, 1, rel_tol=1e-2) for count in counts if count):
        return TermRule(power=power)  # a mean times its own count
    by_rows = evidence.power_of(sizes) == 1 if evidence.sizes_differ else evidence.has_rows
    return replace(rule, steady=by_rows and not (last.weighted or selects or factors))


def _grows(evidence: _Evidence, sizes: list[float]) -> bool:
    if evidence.sizes_differ:
        return len(set(sizes)) > 1
    return evidence.may_be_rows(sizes[-1]) or not evidence.last.summed


def _opaque_power(evidence: _Evidence, divided: bool) -> int:
    facts = evidence.facts
    if not facts:
        return int(not divided)
    if evidence.last.kind == "custom" and not (facts.divides or divided):
        raise Unclear("a custom autograd function computes it, and shows no mean")
    return int(facts.divides)


def _factors(evidence: _Evidence) -> tuple[tuple[int, ...], int]:
    """Those that are counts, and the power of the rows that the others make."""
    counts, power, last = list(evidence.counts), 0, evidence.last
    for place in evidence.places:
        if place in counts:
            continue
        if found := evidence.power_of(evidence.divisors(place)):
            power += found
            continue
        values = {group.members[0].divisors[place] for group in evidence.latest}
        if len(values) == 1:
            continue
        uneven = len({group.count for group in evidence.latest}) > 1
        whole = all(float(value).is_integer() for value in values)
        if not evidence.facts and whole and last.kind == "sum" and not uneven:
            counts.append(place)  # until a tape has shown what it is
        elif whole and (last.kind != "mean" or uneven):
            numbers = " and ".join(f"{value:g}" for value in sorted(values)[:3])
            raise Unclear(
                f"it is divided by {numbers} in different parts of one batch, and paceline cannot "
                "tell what that number is for the whole"
            )
    return tuple(counts), power if evidence.sizes_differ else _likely_power(evidence, counts)


def _likely_power(evidence: _Evidence, counts: list[int]) -> int:
    last, rows = evidence.last, evidence.rows[-1]
    divisors = [evidence.divisors(place)[-1] for place in evidence.places if place not in counts]
    if last.kind == "mean" and not evidence.by_row:
        return -1 if rows > 1 and 1 / rows in divisors else 0
    sizes = sizes_by_rows(last.shape, rows)
    return int(not counts and any(round(each, 6) in sizes for each in divisors))
