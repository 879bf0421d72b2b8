"""Figures that compare runs. NaN stands for one that cannot be had, and it is never averaged away.

A curve is a step function: each evaluation holds until the next, and the last one for ever.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from paceline.report.records import Array, Curve

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """A mean of `n` values, give or take `margin`. One value has a margin of NaN."""

    mean: float
    margin: float
    n: int


def lower_is_better(metric: str) -> bool:
    return any(word in metric.lower() for word in ("loss", "error", "perplexity"))


def mean_over_run(curve: Curve, horizon: float) -> float:
    """The time average from the first evaluation, normally at time 0, up to `horizon` seconds."""
    if not curve.time.size or curve.time[0] > horizon:
        return math.nan
    widths = np.diff(np.minimum(curve.time, horizon), append=horizon)
    held = widths > 0
    if not held.any():
        return final_value(curve, horizon)
    return float(np.average(curve.values[held], weights=widths[held]))


def final_value(curve: Curve, horizon: float = math.inf) -> float:
    """The last value, or the one that held at `horizon` seconds."""
    count = np.searchsorted(curve.time, horizon, "right")
    return float(curve.values[count - 1]) if count else math.nan


def best_value(curve: Curve, *, lower: bool) -> float:
    finite = curve.values[np.isfinite(curve.values)]
    if not finite.size:
        return math.nan
    return float(finite.min() if lower else finite.max())


def time_to_target(curve: Curve, target: float, *, lower: bool) -> float | None:
    """When a value was first at least as good as `target`. None if none was."""
    reached = np.flatnonzero(curve.values <= target if lower else curve.values >= target)
    return float(curve.time[reached[0]]) if reached.size else None


def mean_interval(values: Iterable[float] | Array) -> Interval:
    """The mean with its 95% Student-t confidence interval."""
    data = np.fromiter(values, float)
    n = data.size
    if n < 2:
        return Interval(float(data[0]) if n else math.nan, math.nan, n)
    with np.errstate(invalid="ignore", over="ignore"):
        margin = t_critical(n - 1) * float(data.std(ddof=1)) / math.sqrt(n)
        return Interval(float(data.mean()), margin, n)


@cache
def t_critical(degrees: int) -> float:
    """The t that Student's distribution stays within, either side of 0, 95% of the time."""
    low, high = 0.0, math.pi / 2
    for _ in range(52):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, degrees) < CONFIDENCE else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _within(angle: float, degrees: int) -> float:
    """P(|T| < sqrt(degrees) tan(angle)), from the finite series that whole degrees allow."""
    odd, cosine = degrees % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total
