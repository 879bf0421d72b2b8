"""Finds the first step and tensor in which a trial differs from one process, and a likely cause.

A tensor's difference is measured against how far it has moved since `join`. What rounding may do to
that is measured too, by a *control*: one process whose first weights were changed in their last
digits. So a model that amplifies rounding, as through Adam or a ReLU's kink, raises no alarm.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.check.records import Kind, Moment
from paceline.check.trials import Trial

_KINDS: tuple[Kind, ...] = ("weight", "buffer", "other", "gradient", "update's gradient")
_MARGIN = 4  # times the control's difference is still taken for rounding
_FLOAT32 = 2.0**-23

Place = tuple[int, ...]
Vectors = dict[str, np.ndarray]


class Gap(NamedTuple):
    """Between two trials, in one tensor at one moment."""

    place: Place
    kind: Kind
    name: str
    distance: float
    scale: float  # what the distance is measured against
    storage: float  # how far the rounding of the stored values may go


@dataclass
class Comparison:
    largest: float = 0.0  # of the differences that are taken for rounding
    resolution: float = 0.0  # the smallest that would have been seen in the first update
    first: Gap | None = None  # that is not


class Moments:
    """A trial's moments, in their order."""

    def __init__(self, trial: Trial) -> None:
        self.pieces: dict[Place, list[Moment]] = defaultdict(list)
        for moment in sorted(trial.moments, key=lambda each: (each.steps, not each.is_main)):
            self.pieces[moment.place].append(moment)
        self.places = sorted(self.pieces, key=lambda p: (p[:-1], p[-1] < 0, p[-1]))

    def at(self, place: Place) -> Moment:
        return self.pieces[place][0]

    def values(self, place: Place, kind: Kind) -> Vectors:
        """The main worker's, since the script may keep an average only there."""
        pieces = [each for each in self.pieces[place] if each.is_main or kind != "other"]
        return next((_vectors(each, kind) for each in pieces if kind in each.tensors), {})

    def moves(self, place: Place, kind: Kind) -> Vectors:
        now, first = self.values(place, kind), self.values(self.places[0], kind)
        if "gradient" in kind:
            return now
        return {n: v - first[n] for n, v in now.items() if n in first and len(first[n]) == len(v)}

    def data(self, place: Place) -> dict[tuple[str, str], np.ndarray]:
        """By field and shape, the rows, their sum and its scale."""
        totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(3))
        for piece in self.pieces[place]:
            for name, (shape, *sums) in piece.data.items():
                totals[name, str(shape)] += [piece.rows, *sums]
        return dict(totals)


def floor_for(epsilon: float) -> float:
    """A relative difference that is rounding in any case."""
    return max(min(1000 * epsilon, 1e-2), 1e-9)


def nudge_for(epsilon: float) -> float:
    """Well above the rounding where the type has room, so that the control meets the rare events,
    such as an activation that changes its sign, more often than a trial does."""
    return max(min(100 * epsilon, 1e-4), epsilon / 4)


def compare(one: Moments, other: Moments, control: Moments | None, epsilon: float) -> Comparison:
    floor, found = floor_for(epsilon), Comparison()
    noise = {gaps[0][:2]: gaps for gaps in _gaps(one, control, epsilon)} if control else {}
    allowed: dict[tuple[Kind, str], float] = defaultdict(float)
    for gaps in _gaps(one, other, epsilon):
        kind, noisy = gaps[0].kind, noise.get(gaps[0][:2], [])
        for gap in noisy:
            allowed[kind, gap.name] = max(allowed[kind, gap.name], _relative([gap]))
        allowed[kind, ""] = max(allowed[kind, ""], _relative(noisy))
        limits = [floor + _MARGIN * max(allowed[kind, ""], allowed[kind, g.name]) for g in gaps]
        pairs = zip(gaps, limits, strict=True)
        if beyond := [g for g, limit in pairs if g.distance > limit * g.scale + g.storage]:
            found.first = max(beyond, key=lambda gap: _relative([gap]))
            break
        if kind not in ("buffer", "other") and any(gap.scale for gap in gaps):
            found.largest = max(found.largest, _relative(gaps))
            found.resolution = min(found.resolution or math.inf, *limits)
    return found


def _gaps(one: Moments, other: Moments, epsilon: float) -> Iterator[list[Gap]]:
    silent = _without_gradient(one, floor_for(epsilon) / 10)
    for place in filter(other.pieces.__contains__, one.places):
        for kind in _KINDS:
            these, those = one.moves(place, kind), other.moves(place, kind)
            least = 0.01 * _norm(these.values()) if kind not in ("buffer", "other") else 0.0
            stored = min(epsilon, _FLOAT32) * math.sqrt(one.at(place).steps + 1)
            values = one.values(place, kind)
            gaps = [
                Gap(
                    place,
                    kind,
                    name,
                    _distance(this, those[name]),
                    max(least, _norm([this])),
                    stored * _norm([values[name]]),
                )
                for name, this in these.items()
                if name in those and name.rpartition("].")[2].removeprefix("module.") not in silent
            ]
            if gaps:
                yield gaps


def _without_gradient(one: Moments, share: float) -> set[str]:
    """The weights whose gradient is only rounding, like a bias before a softmax. Adam makes whole
    steps of that."""
    loud: dict[str, bool] = defaultdict(bool)
    for place in one.places:
        gradients = one.values(place, "gradient") or one.values(place, "update's gradient")
        least = share * _norm(gradients.values())
        for name, gradient in gradients.items():
            loud[name] |= not 0 < _norm([gradient]) < least
    return {name for name, is_loud in loud.items() if not is_loud}


def describe(gap: Gap, one: Moments) -> str:
    steps, size = one.at(gap.place).steps, _relative([gap])
    if "gradient" in gap.kind:
        return f"at step {steps + 1} the gradient of {gap.name} differs by {percent(size)}"
    amount = f" by {percent(size)} of its change so far" if math.isfinite(size) else ""
    return f"after step {steps} {'the buffer ' * (gap.kind == 'buffer')}{gap.name} differs{amount}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}" if share >= 1e-3 else f"{share:.0e}"


def draws_differ(one: Moments, other: Moments, gap: Gap) -> bool:
    """Whether the body has taken a number of values from a generator that depends on its rows."""
    return any(
        piece.rows and piece.draws not in ("", one.at(place).draws)
        for place in _until(gap, one, other)
        for piece in other.pieces[place]
    )


def inputs_differ(one: Moments, other: Moments, gap: Gap) -> str | None:
    """The first thing that has gone into the steps up to the gap, and was not the same."""
    for place in _until(gap, one, other):
        this, data = one.at(place), other.data(place)
        step = f"at step {this.steps + 1}"
        for key, (rows, total, scale) in one.data(place).items():
            theirs = data.get(key, [0, 0])
            if rows == theirs[0] and abs(total - theirs[1]) > 1e-6 * scale:
                return (
                    f"the data. {key[0]} has other values {step}, so the dataset or its collate_fn "
                    "depends on more than a sample's index and the epoch's number"
                )
        for piece in other.pieces[place] if place[-1] >= 0 else ():
            for rate, used in zip(this.rates, piece.rates, strict=False):
                if not math.isclose(rate, used, rel_tol=1e-6):
                    return (
                        f"the learning rate. It is {used:.4g} {step}, and {rate:.4g} in one "
                        "process. Let it follow run.steps, the epoch or run.metrics, and put a "
                        "scheduler of your own in keep="
                    )
            if names := sorted({*this.evaluating} ^ {*piece.evaluating}):
                return f"train or eval mode, which differs {step} for {names[0] or 'the model'}"
    return None


def likely_cause(one: Moments, other: Moments, gap: Gap, epsilon: float) -> str:
    """For a trial that was not interrupted."""
    if cause := inputs_differ(one, other, gap):
        return cause
    places, floor = _until(gap, one, other), floor_for(epsilon)
    for place in places:
        first, *rest = (_vectors(piece, "other") for piece in other.pieces[place])
        for name in [n for each in rest for n in first if _distance(first[n], each[n]) > 0][:1]:
            return (
                f"the workers have different values of {name} after step {one.at(place).steps}. "
                "Have every worker update it once for each batch: call optimizer.step() in place "
                "of run.step, and make the update after that, not under run.every or run.is_main"
            )
    if gap.kind == "buffer":
        return (
            "forward writes that buffer from its own rows, and the workers' values do not combine "
            "to the batch's. Compute it from run.mean, run.sum or run.gather"
        )
    batch = gap.place if "gradient" in gap.kind else places[-2:][0]
    if batch[-1] < 0:
        return (
            "the code between two epochs. It changes that tensor by something that is one "
            "worker's own, such as its last batch or a sum of its losses. Use run.metrics"
        )
    if gap.kind == "other":
        return "the loop changes that tensor by one worker's rows, or more than once for a batch"
    if factor := _factor(one, other, gap, floor):
        return (
            f"the whole gradient is {factor:.3g} times that of one process. Look for a loss that "
            "is a sum, or that is divided by a fixed batch size or by the number of workers"
        )
    if gap.kind == "weight" and other.values(batch, "gradient"):
        return (
            "the gradient agrees, so the step or the code after it uses something that is one "
            "worker's own, such as its loss or its number of rows. Use run.mean or run.sum"
        )
    cause = (
        "the loss is not a mean of terms that each depend on one sample. If it is a mean over "
        "tokens, pass weight= to run.batches. If it compares samples, use run.gather"
    )
    if not other.values(batch, "gradient"):
        cause += ". Or the body changes .grad, which under run.step is one piece's: use clip_norm="
    if steps := one.at(batch).steps:
        return (
            f"the first {steps} agree, so look for what is new at step {steps + 1}, such as a "
            f"value that the loop carries from one worker's earlier rows. Otherwise {cause}"
        ).replace("first 1 agree", "first step agrees")
    return cause


def workers_differ(course: Moments, epsilon: float) -> str | None:
    """Under `sync` all have the same model at each batch, a joiner too."""
    for place in course.places:
        first, *rest = course.pieces[place]
        for piece, kind in ((p, k) for p in rest for k in _KINDS[:2]):
            these, those = _vectors(first, kind), _vectors(piece, kind)
            for name, this in these.items():
                if _distance(this, those[name]) > floor_for(epsilon) * _norm([this]):
                    return f"after step {first.steps} worker {piece.rank} has another {name}"
    return None


def not_finite(course: Moments) -> str | None:
    for place in course.places:
        for name, value in course.values(place, "weight").items():
            if not np.isfinite(value).all():
                return f"{name} is not finite after step {course.at(place).steps}"
    return None


def _factor(one: Moments, other: Moments, gap: Gap, floor: float) -> float | None:
    """Uneven shares bend such a gradient a little."""
    these, those = one.moves(gap.place, gap.kind), other.moves(gap.place, gap.kind)
    this, that = (np.concatenate([each[n] for n in those if n in these]) for each in (these, those))
    with np.errstate(all="ignore"):
        factor = float(this @ that / (this @ this))
    rest = _norm([that - factor * this])
    return factor if factor > 0 and rest < 0.35 * _norm([that - this]) else None


def _until(gap: Gap, one: Moments, other: Moments) -> list[Place]:
    places = one.places[: one.places.index(gap.place) + 1]
    return [place for place in places if place in other.pieces]


def _vectors(moment: Moment, kind: Kind) -> Vectors:
    return {name: np.frombuffer(each) for name, each in moment.tensors.get(kind, {}).items()}


def _norm(vectors: Iterable[np.ndarray]) -> float:
    """Without what is not finite, as in a mask or before a `GradScaler` has found its scale."""
    return math.hypot(*(float(np.linalg.norm(each[np.isfinite(each)])) for each in vectors))


def _distance(this: np.ndarray, that: np.ndarray) -> float:
    if len(this) != len(that) or np.isfinite(this).all() != np.isfinite(that).all():
        return math.inf
    return _norm([this - that])


def _relative(gaps: list[Gap]) -> float:
    distance = math.hypot(*(gap.distance for gap in gaps))
    scale = math.hypot(*(gap.scale for gap in gaps))
    return distance / scale if scale else math.inf if distance else 0.0
