"""Draws the page's plots with matplotlib, which is an extra. Only this module imports it.

A plot is inline SVG without styles of its own. Each mark has a class, and `style.css` colours it,
so plots follow the reader's theme. Text stays text, and nothing in it is read as a formula.
"""

import io
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib import figure, patches, ticker
from matplotlib.artist import Artist
from matplotlib.path import Path

from paceline.report.events import StagesEvent
from paceline.report.page import stages, units
from paceline.report.page.activity import COLUMNS, ROWS, STATES, Row, Spans, Timeline
from paceline.report.page.content import Axis, Line

_HALF, _WHOLE = 540, 1110  # A plot's width, in pixels of the widest page
_BAR = 0.8  # of a row's height
_NAME = 12  # characters of a worker's name that fit beside its row
_DIGIT = 0.012  # of the plot's width: what a bar needs for each character of its label
_MOST_BARS = 600  # beyond which they are too thin to be told apart
_SIGNS = {"lost": "x", "joined": ">", "set aside": "|"}
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "paceline",
    "text.parse_math": False,
    "font.size": 12,
    "axes.xmargin": 0,
    "axes.ymargin": 0,
    "axes.facecolor": "none",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 7,
    "ytick.major.pad": 7,
}


def lines(
    title: str,
    drawn: Sequence[Line],
    x: Axis,
    y: Axis,
    span: tuple[float, float],
    goal: float | None,
) -> Markup:
    """Values beyond `span` are drawn at its edge, and those that are not finite leave a gap."""
    with _Plot(x, _HALF, height=230, left=56) as plot:
        axes = plot.axes
        axes.set_xlim(0, max(float(band.x[-1]) for _, band in drawn) or 1)
        plot.scale_upright(y, *span)
        for group, band in drawn:
            low, mean, high = (np.clip(v, *span) for v in (band.low, band.mean, band.high))
            if (low < high).any():
                plot.mark(axes.fill_between(band.x, low, high), f"band {group.style}")
            finite = np.pad(np.isfinite(mean), 1)
            lone = finite[1:-1] & ~finite[:-2] & ~finite[2:]
            marker = "o" if lone.any() else ""
            (line,) = axes.plot(band.x, mean, marker=marker, markevery=lone, markersize=5)
            plot.mark(line, f"line {group.style}", group.name)
        bottom, top = axes.get_ylim()
        if goal is not None and bottom <= goal <= top:
            plot.mark(axes.axhline(goal), "target")
            plot.mark(
                axes.annotate("target", (0, goal), (4, 5), textcoords="offset points"), "goal"
            )
        return plot.svg(title)


def workers(timeline: Timeline) -> list[Markup]:
    """A row for each worker: over the whole run, and close up if its pieces are too thin there."""
    whole = (0.0, timeline.duration)
    if timeline.window == whole:
        return [_workers(timeline, "seconds: the whole run", whole, _WHOLE)]
    return [
        _workers(timeline, "seconds: the whole run", whole, _HALF),
        _workers(timeline, "seconds: the framed stretch, close up", timeline.window, _HALF),
    ]


def step(event: StagesEvent) -> Markup:
    """A row for each process of a split worker."""
    rows, end = event.actions[:ROWS], stages.end(event)
    scale, unit = (1000, "milliseconds") if end < 10 else (1, "seconds")
    labels = [stages.label(position, actions) for position, actions in enumerate(rows)]
    x = Axis(f"{unit} from the call of run.backward")
    with _Plot(x, _WHOLE, height=28 * len(rows), left=_room_for(labels)) as plot:
        plot.axes.set_xlim(0, end * scale)
        plot.label_rows(labels)
        plot.bars([(row, 0, end * scale) for row in range(len(rows))], "bubbles")
        for row, actions in enumerate(rows):
            several = len(stages.held(actions)) > 1
            for kind, stage, micro_batch, start, stop in actions:
                left = max(start, 0.0)
                if kind not in stages.KINDS or stop <= left:
                    continue
                plot.bars(
                    [(row, left * scale, stop * scale)],
                    f"{kind} action" if len(actions) <= _MOST_BARS else kind,
                    f"{kind}, stage {stage}, micro-batch {micro_batch}: "
                    f"{units.seconds(stop - start)}",
                )
                text = f"s{stage}:{micro_batch}" if several else str(micro_batch)
                if stop - left >= _DIGIT * len(text) * end:
                    middle = (left + stop) / 2 * scale
                    plot.mark(plot.axes.text(middle, row, text, ha="center", va="center"), "number")
        return plot.svg("What each process did in one step")


def _workers(timeline: Timeline, title: str, span: tuple[float, float], width: int) -> Markup:
    rows, labels = timeline.rows, [_label(row) for row in timeline.rows]
    height = len(rows) * (26 if len(rows) <= 8 else 15)
    with _Plot(Axis(title), width, height, left=_room_for(labels)) as plot:
        plot.axes.set_xlim(span)
        plot.label_rows(labels, [row.name and f"worker {row.rank}: {row.name}" for row in rows])
        plot.bars(_by_row(row.present.within(*span) for row in rows), "waiting")
        if span == timeline.window:
            for state in STATES:
                plot.bars(_by_row(row.close_up[state] for row in rows), state)
        else:
            _overview(plot, timeline)
        places = {row.rank: index for index, row in enumerate(rows)}
        for time, worker, kind, why in timeline.changes:
            if span[0] <= max(time, 0) <= span[1]:
                about = f"worker {worker} {kind} at {units.seconds(time)}{why and ': '}{why}"
                for style in ("halo", kind):
                    (sign,) = plot.axes.plot(max(time, 0), places[worker], _SIGNS[kind], ms=8)
                    plot.mark(sign, style, about)
        return plot.svg("What each worker did")


def _overview(plot: "_Plot", timeline: Timeline) -> None:
    """Each column is filled from below with the states' shares. The tallest is drawn first."""
    edges = np.linspace(0, timeline.duration, COLUMNS + 1)
    for depth, state in reversed(list(enumerate(STATES, 1))):
        for index, row in enumerate(timeline.rows):
            if row.overview[state].any():
                shares = np.sum([row.overview[each] for each in STATES[:depth]], axis=0)
                shares = (16 * shares.clip(0, 1)).round() / 16  # a bar has about 16 pixels
                new = np.diff(shares, prepend=-1, append=-1) != 0
                floor = index + _BAR / 2
                tops = floor - _BAR * shares[new[:-1]]
                plot.mark(patches.StepPatch(tops, edges[new], baseline=floor), state)
    start, stop = timeline.window
    plot.mark(patches.Rectangle((start, -0.5), stop - start, len(timeline.rows)), "window")


def _by_row(rows: Iterable[Spans]) -> list[tuple[int, float, float]]:
    return [
        (row, start, stop)
        for row, spans in enumerate(rows)
        for start, stop in zip(spans.start, spans.stop, strict=True)
    ]


def _label(row: Row) -> str:
    """A long name keeps its end, which numbers it within its group."""
    name = "".join(c if c.isprintable() else "?" for c in row.name) or str(row.rank)
    return name if len(name) <= _NAME else f"{name[: _NAME - 5]}…{name[-4:]}"


def _room_for(labels: Sequence[str]) -> int:
    return 16 + 8 * max(map(len, labels))


class _Plot:
    """One pair of axes, with matplotlib's own defaults whatever the user's matplotlibrc says."""

    def __init__(self, x: Axis, width: int, height: int, left: int) -> None:
        """`height` is that of the axes, and `left` the room for the labels beside them."""
        self._x, self._size = x, (width, height, left)
        self._marks: dict[str, tuple[str, str]] = {}
        self._settings = matplotlib.style.context(["default", _SETTINGS])

    def __enter__(self) -> "_Plot":
        self._settings.__enter__()
        width, height, left = self._size
        below, full = 46, height + 60
        self._figure = figure.Figure((width / 72, full / 72), frameon=False)
        box = (left / width, below / full, (width - left - 20) / width, height / full)
        self.axes = self._figure.add_axes(box, xlabel=self._x.title)
        self.axes.patch.set_visible(False)
        self.axes.spines[["left", "top", "right"]].set_visible(False)
        self.mark(self.axes.spines["bottom"], "tick")
        _set_ticks(self.axes.xaxis, self._x)
        return self

    def __exit__(self, *error: Any) -> None:
        self._settings.__exit__(*error)

    def mark(self, artist: Artist, style: str, title: str = "") -> None:
        """Give it classes, and a text for whoever points at it."""
        if artist.axes is None:
            self.axes.add_artist(artist)
        artist.set(gid=f"mark{len(self._marks)}", clip_on=False)
        self._marks[f"mark{len(self._marks)}"] = style, title

    def scale_upright(self, y: Axis, low: float, high: float) -> None:
        if y.log:
            self.axes.set(yscale="log", ylim=(low / 1.1, high * 1.1))
            self.axes.minorticks_off()
        elif high - low <= 1e-5 * max(abs(low), abs(high), 1e-30):  # or all labels would be alike
            room = 1.0 if y.whole else abs(low) / 10 if abs(low) > 1e-30 else 1.0
            low, high = low - room if low else 0.0, high + room
        _set_ticks(self.axes.yaxis, y, high / low if y.log else 0)
        if not y.log:
            ticks = self.axes.yaxis.get_major_locator().tick_values(low, high)
            self.axes.set_ylim(ticks[0], ticks[-1])
        self.axes.set_axisbelow(True)
        self.axes.grid(axis="y")

    def label_rows(self, labels: Sequence[str], titles: Sequence[str] = ()) -> None:
        self.axes.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
        beside = self.axes.get_yaxis_text1_transform(7)[0]
        for row, label in enumerate(labels):
            text = self.axes.text(0, row, label, transform=beside, ha="right", va="center")
            self.mark(text, "row", titles[row] if titles else "")

    def bars(self, spans: Sequence[tuple[int, float, float]], style: str, title: str = "") -> None:
        """Each is a row, a start and a stop. They make one path, which keeps the page small."""
        if spans:
            row, start, stop = np.transpose(spans)
            top, floor = row - _BAR / 2, row + _BAR / 2
            corners = np.transpose([[start, stop, stop, start], [top, top, floor, floor]])
            self.mark(patches.PathPatch(Path.make_compound_path_from_polys(corners)), style, title)

    def svg(self, description: str) -> Markup:
        with io.BytesIO() as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's fonts draw it
            self._figure.savefig(file, format="svg")
            drawn = ElementTree.fromstring(file.getvalue())
        root = ElementTree.Element("svg", viewBox=drawn.attrib["viewBox"], role="img")
        root.set("aria-label", description)
        root.extend(drawn.findall("{*}g"))
        for element in list(root.iter())[1:]:
            self._restyle(element)
        return Markup(ElementTree.tostring(root, "unicode"))

    def _restyle(self, element: ElementTree.Element) -> None:
        """Put classes in the place of matplotlib's styles, and shorten its numbers."""
        given, element.attrib = element.attrib, {}
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        element.text = element.text if element.tag == "text" else None
        name = given.pop("id", "")
        if anchor := re.search(r"text-anchor: (\w+)", given.pop("style", "")):
            element.set("text-anchor", anchor[1])
        if name in self._marks:
            style, title = self._marks[name]
            element.set("class", style)
            if title:
                ElementTree.SubElement(element, "title").text = title
        elif name.startswith(("xtick", "ytick")):
            element.set("class", name[0])
        elif name and element.tag == "path":  # the shape of a marker, which `use` refers to
            element.set("id", name)
        for key, value in given.items():
            if key != "clip-path":
                short = re.sub(r"\s*([MLCz])\s*", r"\1", value) if key == "d" else value
                element.set(key.rpartition("}")[2], re.sub(r"(\.\d)\d+", r"\1", short))


def _set_ticks(axis: Any, kind: Axis, ratio: float = 0) -> None:
    if kind.log:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if ratio < 500 else (1,)))
    else:
        axis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10], integer=kind.whole))
    axis.set_major_formatter(lambda value, _: kind.format(value + 0.0))
