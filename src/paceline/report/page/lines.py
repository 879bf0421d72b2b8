"""Draws a line for each group, with a band over its seeds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paceline.report.page import units
from paceline.report.page.axes import SIDE, Axis, frame, rules, stretched
from paceline.report.page.digest import Band
from paceline.report.page.groups import RunGroup
from paceline.report.page.markup import Content, Markup, figure, note, tag
from paceline.report.records import Array

_LOG_RATIO = 20  # a loss that falls by more than this gets a logarithmic axis
_DIVERGED = 3  # a loss that grows to this many times its start leaves the plot


class Line(NamedTuple):
    group: RunGroup
    band: Band


def line_chart(
    title: str,
    lines: Sequence[Line],
    x: Axis,
    y: Axis,
    *,
    from_zero: bool = False,
    falling: bool = False,
    target: float | None = None,
) -> Markup:
    """`falling` says that the values are a loss, which may span decades or blow up."""
    labels = [line.group.label for line in lines]
    values = np.concatenate([edge for _, band in lines for edge in (band.low, band.high)])
    values = values[np.isfinite(values)]
    if not values.size:
        return figure(title, labels, note("No value is finite."))
    low, high = 0.0 if from_zero else float(values.min()), float(values.max())
    start = max((b.high[0] for _, b in lines if np.isfinite(b.high[0])), default=0.0)
    cut = falling and 0 < _DIVERGED * start < high
    high = _DIVERGED * float(start) if cut else high
    y = replace(y, log=falling and 0 < _LOG_RATIO * low < high).over(low, high, rounded=True)
    x = x.over(0.0, max(float(band.x[-1]) for _, band in lines))

    goal = None
    if target is not None and y.low <= target <= y.high:
        at = y.percent(target, down=True)
        goal = (
            tag("line", "target", x1=0, x2="100%", y1=at, y2=at),
            tag("text", "goal", "target", x=4, y=at, dy=-5),
        )
    marks = stretched((_band(line, x, y) for line in lines), (_line(line, x, y) for line in lines))
    broken = [line.group.name for line in lines if not np.isfinite(line.band.mean).all()]
    return figure(
        title,
        labels,
        frame(title, x, rules(y), marks, goal),
        note(
            "The scale is logarithmic." if y.log else None,
            f"Values above {units.brief(y.high)} are drawn at the top." if cut else None,
            f"A gap is where a seed's value is not finite: {'; '.join(broken)}."
            if broken
            else None,
        ),
    )


def legend(groups: Sequence[RunGroup]) -> Markup:
    return tag("ul", "legend", (tag("li", g.style, named(g), tabindex=0) for g in groups))


def named(group: RunGroup) -> Content:
    """The group's name, after a sample of its line if it has one."""
    sample = tag("svg", f"swatch {group.style}", tag("path", "line", d="M1 5H21"))
    words = ((part, tag("wbr")) for part in re.split(r"(?<=[:,=])", group.name))
    return tag("span", "name", sample if group.style else None, tag("span", "", words))


def _line(line: Line, x: Axis, y: Axis) -> Iterator[Markup]:
    group, band = line
    for part in _finite_parts(band.mean):
        points = _points(band.x[part], band.mean[part], x, y)
        cls, d = ("line", "M" + " ".join(points)) if points[1:] else ("dot", f"M{points[0]}h0")
        yield tag("path", f"{cls} {group.style}", tag("title", "", group.name), d=d)


def _band(line: Line, x: Axis, y: Axis) -> Iterator[Markup]:
    group, band = line
    for part in _finite_parts(band.mean):
        if (band.low[part] < band.high[part]).any():
            upper = _points(band.x[part], band.high[part], x, y)
            lower = _points(band.x[part], band.low[part], x, y)
            yield tag("path", f"band {group.style}", d=f"M{' '.join(upper + lower[::-1])}z")


def _finite_parts(values: Array) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False))
    return map(slice, edges[::2], edges[1::2])


def _points(xs: Array, ys: Array, x: Axis, y: Axis) -> list[str]:
    across, down = SIDE * x.share(xs), SIDE * (1 - y.share(ys))
    return [f"{a:.0f},{d:.0f}" for a, d in zip(across.tolist(), down.tolist(), strict=True)]
