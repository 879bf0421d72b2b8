"""The losses that a script has called `backward()` on, and what has been learned of each."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec
from torch import UntypedStorage

from paceline.worker.cutting import compiled, readings, terms, weighing
from paceline.worker.cutting.readings import Reading
from paceline.worker.cutting.rules import TermRule, Unclear, learn
from paceline.worker.cutting.tape import Tape
from paceline.worker.cutting.terms import LossTerm, Node
from paceline.worker.cutting.weighing import Piece, Weighed, Weighing

Signature = tuple[tuple[str, ...], ...]

Site = tuple[str, int]
"""A line of the script, and how many backward passes the turn has made from there before."""

_MOST_REMEMBERED = 256  # forms, of which a loop over time steps may make any number


@dataclass
class Form:
    """A loss with certain kinds of terms, at one line of the script."""

    signature: Signature
    trains: bool  # whether it reaches the run's parameters
    plain: bool  # it is one mean, and needs no rule
    order: list[int]  # in which its groups of terms were computed
    rules: list[TermRule] | None = None
    evidence: list[Reading] = field(default_factory=list)
    taped: bool = False  # it has been seen on a tape
    fresh: bool = False  # the rules do not yet follow from that
    partial: bool = False  # a turn has several, each over some of its rows
    seen: list[int] = field(default_factory=list)  # the first batches that had it, until taped
    standing: list[UntypedStorage] = field(default_factory=list)  # as its tape has given them

    @property
    def sure(self) -> bool:
        return len({reading.rows for reading in self.evidence}) > 1

    def learn(self, new: Sequence[Reading]) -> None:
        """Raises `Unclear`."""
        evidence = sorted([*self.evidence, *new], key=lambda reading: reading.batch)
        rules = learn(evidence)
        if self.rules and [r.degree for r in rules] != [r.degree for r in self.rules]:
            raise Unclear(
                "all pieces had one size at first, and paceline has mistaken a number in it for "
                "the number of rows, or that number for a constant"
            )
        best = {(each.rows, any(g.facts for g in each.groups)): each for each in evidence}
        ranked = sorted(best.items(), key=lambda item: not item[0][1])
        self.rules, self.evidence, self.fresh = rules, [each for _, each in ranked[:3]], False


class LossReport(msgspec.Struct, array_like=True):
    """What a worker tells the others of its loss."""

    signature: Signature
    reading: Reading | None  # unless it has no rows
    evidence: list[Reading]
    learns: bool
    insists: bool  # on weights by rows


@dataclass
class Loss:
    """The one in hand."""

    form: Form
    groups: list[list[LossTerm]]
    piece: Piece
    line: str
    batch: int
    tape: Tape | None

    @property
    def learns(self) -> bool:
        form, rows = self.form, self.piece.rows
        if form.plain or form.rules is None or form.fresh:
            return not form.plain
        return not form.sure and all(reading.rows != rows for reading in form.evidence)

    @property
    def covers_piece(self) -> bool:
        """Whether some term may be over all of the piece's rows."""
        shapes = [group[0].shape for group in self.groups if group]
        rows = self.piece.rows
        return any(size >= rows and size % rows == 0 for shape in shapes for size in shape[:1])

    def weighs_later(self) -> bool:
        """Whether it is one mean whose count is on a GPU, which is then asked for that.

        Such a term needs no factor and no meeting, so the backward pass need not wait for it.
        """
        form = self.form
        if self.tape or self.learns or form.partial:
            return False
        if form.plain or form.rules is None:
            return self.groups[0][0].ask(for_factors=False)
        pairs = zip(self.groups, form.rules, strict=True)
        found = [(term, rule) for group, rule in pairs for term in group if not rule.free]
        if len(found) != 1:
            return False
        ((term, rule),) = found
        return rule.counted and not rule.power and term.ask(bool(rule.factors))

    def weighed(self) -> list[Weighed]:
        if self.form.partial:
            rules = self.form.rules or [TermRule(power=1)] * len(self.groups)
            rules = [TermRule(rule.free, power=min(rule.degree, 1)) for rule in rules]
            return weighing.weighed(self.groups, rules, self.piece.rows)
        if self.form.rules is None or self.form.plain:
            (term,) = self.groups[0]
            return [Weighed(term, term.denominator, 0, False)]
        return weighing.weighed(self.groups, self.form.rules, self.piece.rows)

    def reading(self) -> Reading:
        rules = self.form.rules if not self.learns else None
        needed = [
            each[: 1 if rules and rules[n].free else None] for n, each in enumerate(self.groups)
        ]
        return Reading(self.batch, self.piece.rows, [readings.group(g, self.tape) for g in needed])

    def report(self, counts: bool, by_rows: bool) -> bytes:
        reading = self.reading() if counts else None
        insists = by_rows or self.piece.rows != self.piece.planned
        report = LossReport(self.form.signature, reading, self.form.evidence, self.learns, insists)
        return msgspec.msgpack.encode(report)

    def settle(self, own: bytes, reports: list[bytes]) -> Weighing:
        """From all workers' reports. Raises `Unclear`."""
        mine, *everyone = map(_decode, [own, *filter(None, reports)])
        if len(reports) == 1 and mine.reading:
            return self._settle_without_others(mine.reading)
        mixed = any(each.reading and each.signature != mine.signature for each in everyone)
        if mine.reading and mixed and not all(map(_is_mean_over_rows, everyone)):
            raise Unclear("it has other terms on another worker, as after `if mask.any():`")
        everyone = [each for each in everyone if each.signature == mine.signature]
        present = [each.reading for each in everyone if each.reading]
        if present and (self.form.rules is None or any(each.learns for each in everyone)):
            self.form.evidence = []
            self.form.learn([earlier for each in everyone for earlier in each.evidence] + present)
        if not (mine.reading and self.form.rules):
            return Weighing(0.0)
        if mixed:
            return Weighing(float(self.piece.rows), by_rows=True)
        found = self.weighed()
        sizes = {tuple(group.count for group in each.groups) for each in present}
        simple = len(found) <= 1 == len(sizes)
        if (simple or all(t.steady for t in found)) and not any(r.insists for r in everyone):
            return self.alone(found)
        return self._marked(weighing.together(self.groups, self.form.rules, mine.reading, present))

    def alone(self, found: list[Weighed], weight: float | None = None) -> Weighing:
        return self._marked(weighing.alone(found, self.piece, weight))

    def _settle_without_others(self, own: Reading) -> Weighing:
        """This worker's rows stand for the batch, as when it averages in the background."""
        form = self.form
        guesses = form.rules is None and not (form.taped or form.plain)
        if form.rules is None or (self.learns and form.taped):
            form.learn([own])
        assert form.rules
        # Only a tape or another worker's reading tells a count from a constant.
        for number, (term, *_) in enumerate(self.groups if guesses else ()):
            divided = any(each.divides and each.divisor > 1 for each in term.factors)
            if divided and not (rule := form.rules[number]).degree:
                form.rules[number] = replace(rule, power=1)
        found = self.weighed()
        factors = self.alone(found, own.rows).factors
        factors = [(t, f * (each.count != 0)) for (t, f), each in zip(factors, found, strict=True)]
        result = self._marked(Weighing(float(own.rows), factors, by_rows=True))
        if guesses:
            form.rules = None
        return result

    def _marked(self, found: Weighing) -> Weighing:
        found.free = not self.form.plain and any(rule.free for rule in self.form.rules or ())
        return found


class Losses:
    def __init__(self, parameters: frozenset[int] = frozenset()) -> None:
        self._parameters = parameters  # by identity
        self._forms: dict[tuple[Site, Signature], Form] = {}
        self._taped: dict[Site, Form] = {}  # the latest at each

    def read(
        self, nodes: Sequence[Node], site: Site, piece: Piece, batch: int, tape: Tape | None
    ) -> Loss:
        """Raises `Unclear`."""
        groups = terms.read(nodes)
        signature = tuple([group[0].names for group in groups])
        line, first = site[0], self._forms.get(((site[0], 0), signature))
        form = first if first and first.partial else self._forms.get((site, signature))
        is_compiled = not (form or tape) and any("CompiledFunction" in each for each in signature)
        eager = self._taped.get(site) if is_compiled else None
        if eager and eager.rules and eager.evidence:
            seen = compiled.Eager(
                eager.signature, eager.order, eager.rules, eager.evidence[0], eager.standing
            )
            if aligned := compiled.aligned(groups, seen, piece.rows):
                return Loss(eager, aligned, piece, line, batch, None)
        if not form:
            if len(self._forms) >= _MOST_REMEMBERED:
                del self._forms[next(iter(self._forms))]
            trains, numbers = terms.reaches(nodes, self._parameters), [*map(_number, groups)]
            order = sorted(range(len(groups)), key=numbers.__getitem__)
            self._forms[site, signature] = form = Form(signature, trains, _is_plain(groups), order)
        if tape and not form.taped:
            form.taped = form.fresh = True
            self._taped[site], form.standing = form, tape.standing_numbers()
        return Loss(form, groups, piece, line, batch, tape)


def _decode(report: bytes) -> LossReport:
    return msgspec.msgpack.decode(report, type=LossReport)


def _is_mean_over_rows(report: LossReport) -> bool:
    """Such losses have the same weights whatever their terms."""
    if not (reading := report.reading):
        return True
    for rule, group in zip(learn([*report.evidence, reading]), reading.groups, strict=True):
        if rule.degree != 1 or (rule.counted and not (rule.steady or group.is_full)):
            return False
    return True


def _is_plain(groups: list[list[LossTerm]]) -> bool:
    first, *others = [term for group in groups for term in group]
    return first.kind == "mean" and not (others or first.factors or first.summed)


def _number(group: list[LossTerm]) -> int:
    return group[0].reduction._sequence_nr()
