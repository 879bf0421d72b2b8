"""Draws a row for each worker: over the whole run, and close up."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from paceline.report.page import units
from paceline.report.page.activity import COLUMNS, ROWS, STATES, Row, Spans, Timeline
from paceline.report.page.axes import SIDE, Axis, frame, stretched
from paceline.report.page.groups import RunGroup
from paceline.report.page.markup import Content, Markup, figure, note, tag

_PITCH, _BAR = 20, 16  # a row's height and its bar's, in the units of the marks
_NAME = 12  # characters of a worker's name that fit beside its row
_SIGNS = {"lost": "M-4-4l8 8m0-8l-8 8", "joined": "M-4-5v10l8-5z", "set aside": "M-3-4v8m6-8v8"}


def timeline_figure(group: RunGroup, timeline: Timeline) -> Markup:
    whole = Axis("seconds: the whole run").over(0, timeline.duration)
    if timeline.window == (0, timeline.duration):
        plots = [_plot(timeline, whole, _close_up(timeline, whole))]
    else:
        close = Axis("seconds: the framed stretch, close up").over(*timeline.window)
        plots = [
            _plot(timeline, whole, _overview(timeline), _outline(timeline, whole)),
            _plot(timeline, close, _close_up(timeline, close)),
        ]
    subset = (
        f"{ROWS} of {timeline.workers:,} workers are shown: some that died or joined, and others "
        "at even distances. The percentages count them all."
    )
    widest = f"--label:{max(len(_label(row)) for row in timeline.rows)}"
    return figure(
        group.name,
        [group.label],
        _key(timeline),
        tag("div", "timeline pair" if plots[1:] else "timeline", plots, style=widest),
        note(f"From {timeline.path}.", subset if timeline.workers > ROWS else None),
    )


def _key(timeline: Timeline) -> Markup:
    items = [
        tag("li", "", tag("i", state), f"{state} {units.percent(timeline.shares[state])}")
        for state in ("computing", "sending", "waiting", "discarded")
        if state != "discarded" or timeline.shares[state]
    ]
    for kind in sorted({change.kind for change in timeline.changes}):
        sign = tag("svg", "sign", tag("path", kind, d=_SIGNS[kind]), viewBox="-7 -7 14 14")
        items.append(tag("li", "", sign, kind))
    return tag("ul", "key", items)


def _plot(timeline: Timeline, x: Axis, *marks: Content) -> Markup:
    rows = timeline.rows
    middles = {row.rank: f"{100 * (i + 0.5) / len(rows):.4g}%" for i, row in enumerate(rows)}
    waiting = "".join(_bars(row.present.within(x.low, x.high), i, x) for i, row in enumerate(rows))
    signs = [
        tag(
            "svg",
            "",
            tag(
                "title", "", f"worker {worker} {kind} at {units.seconds(time)}", why and f": {why}"
            ),
            tag("path", "halo", d=_SIGNS[kind]),
            tag("path", kind, d=_SIGNS[kind]),
            x=x.percent(time),
            y=middles[worker],
        )
        for time, worker, kind, why in timeline.changes
        if x.low <= max(time, 0) <= x.high
    ]
    return frame(
        "What each worker did",
        x,
        (
            tag(
                "text",
                "y",
                row.name and tag("title", "", f"worker {row.rank}: {row.name}"),
                _label(row),
                x=-7,
                y=middles[row.rank],
            )
            for row in rows
        ),
        stretched(tag("path", "waiting", d=waiting), marks, height=_PITCH * len(rows)),
        signs,
        height=len(rows) * (26 if len(rows) <= 8 else 15),
    )


def _label(row: Row) -> str:
    """A long name keeps its end, which numbers it within its group."""
    name = row.name or str(row.rank)
    return name if len(name) <= _NAME else f"{name[: _NAME - 5]}…{name[-4:]}"


def _close_up(timeline: Timeline, x: Axis) -> Iterator[Markup]:
    for state in STATES:
        if d := "".join(_bars(row.close_up[state], i, x) for i, row in enumerate(timeline.rows)):
            yield tag("path", state, d=d)


def _bars(spans: Spans, row: int, x: Axis) -> str:
    top = _PITCH * row + (_PITCH - _BAR) // 2
    starts, stops = ((SIDE * x.share(edge)).round(1).tolist() for edge in spans[1:])
    pairs = zip(starts, stops, strict=True)
    return "".join(f"M{a:g} {top}H{b:g}v{_BAR}H{a:g}z" for a, b in pairs if b > a)


def _overview(timeline: Timeline) -> Iterator[Markup]:
    """Each column is filled from below with the states' shares. The tallest is drawn first."""
    for depth, state in reversed(list(enumerate(STATES, 1))):
        d = "".join(
            _skyline(row, index, STATES[:depth])
            for index, row in enumerate(timeline.rows)
            if row.overview[state].any()
        )
        if d:
            yield tag("path", state, d=d)


def _skyline(row: Row, index: int, states: tuple[str, ...]) -> str:
    floor = _PITCH * index + (_PITCH + _BAR) // 2
    shares = np.clip(np.sum([row.overview[state] for state in states], axis=0), 0, 1)
    tops = groupby((floor - _BAR * shares).round().astype(int).tolist())
    steps = "".join(f"V{top}h{len(list(same)) * SIDE / COLUMNS:g}" for top, same in tops)
    return f"M0 {floor}{steps}V{floor}z"


def _outline(timeline: Timeline, x: Axis) -> Markup:
    left, right = (SIDE * float(x.share(edge)) for edge in timeline.window)
    return tag(
        "path", "window", d=f"M{left:.1f} 0H{right:.1f}V{_PITCH * len(timeline.rows)}H{left:.1f}z"
    )
