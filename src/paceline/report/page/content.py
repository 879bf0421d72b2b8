"""What `page.html` lays out. The template escapes every string, so names and messages stay text."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from markupsafe import Markup

from paceline.report.page import units
from paceline.report.page.digest import Band
from paceline.report.page.groups import RunGroup


class Axis(NamedTuple):
    title: str = ""
    format: units.Format = units.compact
    whole: bool = False  # ticks only at whole numbers
    log: bool = False


class Line(NamedTuple):
    group: RunGroup
    band: Band


class Cell(NamedTuple):
    text: str
    detail: str | None = None  # in small type
    style: str = ""  # the detail's class


class TableRow(NamedTuple):
    group: RunGroup
    cells: Iterable[Cell]
    detail: str = ""


class ReportTable(NamedTuple):
    name: str
    head: Sequence[Cell]
    rows: Sequence[TableRow]


class Bar(NamedTuple):
    """A group's time to a target. Lengths are shares of the longest time."""

    group: RunGroup
    mean: float
    seeds: Sequence[float]
    value: Cell


class Figure(NamedTuple):
    title: str
    groups: Sequence[RunGroup]
    note: str = ""
    plots: Sequence[Markup] = ()
    bars: Sequence[Bar] = ()
    key: Sequence[tuple[str, str]] = ()  # the class of each kind of mark, and its words


class ReportSection(NamedTuple):
    note: str = ""
    figures: Sequence[Figure] = ()
    legend: Sequence[RunGroup] = ()  # if there is one, its figures stand in pairs


def sentences(*each: object) -> str:
    """Those that are false are left out, so that one can be written `condition and "..."`."""
    return " ".join(str(sentence) for sentence in each if sentence)
