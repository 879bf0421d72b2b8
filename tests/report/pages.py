"""Runs `paceline report`, and parses what it wrote."""

import re
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from paceline.cli import main


class _Parser(HTMLParser):
    """Fails on an end tag that does not match."""

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in ("meta", "wbr"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def report(folder, *arguments, figures=True, lines=True):
    """Without `figures` it is as if matplotlib were not installed. Both switches save time."""
    path = folder / "report.html"
    with pytest.MonkeyPatch.context() as patch:
        if not figures:
            patch.setitem(sys.modules, "matplotlib", None)
        if not lines:
            patch.setattr("paceline.report.page.plots.lines", lambda *_: "")
        assert main(["report", str(folder), "-o", str(path), *arguments]) == 0
    parser = _Parser()
    parser.feed(path.read_text(encoding="utf-8").strip())
    page = parser.tree.close()
    for element in page.find("body").iter():
        written = " ".join([*element.attrib.values(), element.text or ""])
        assert not re.search(r"(?<![a-z])(nan|inf)(?![a-z])", written), written
    return page


def text(element):
    return " ".join("".join(element.itertext()).split())


def having(element, cls):
    return [found for found in element.iter() if cls in found.get("class", "").split()]


def table(page, name):
    """Each row's cells by their heading, under the row's own."""
    head, *rows = ([text(cell) for cell in row] for row in having(page, name)[0].iter("tr"))
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def figure(page, title):
    (found,) = (x for x in page.iter("figure") if text(x.find("figcaption/b")) == title)
    return found


def points(mark):
    """Of its first path, in the plot's pixels."""
    numbers = [float(number) for number in re.findall(r"[-\d.]+", mark.find(".//path").get("d"))]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def scale(chart, name):
    """From pixels to values, by the labels of a linear axis and by the grid lines of "y"."""
    ticks = [tick for tick in having(chart, name) if re.fullmatch(r"[-\d.]+%?", text(tick))]
    (a, u), (b, v) = (
        (
            float(tick.find(".//text").get("x")) if name == "x" else points(tick)[0][1],
            float(text(tick).rstrip("%")),
        )
        for tick in (ticks[0], ticks[-1])
    )
    return lambda at: u + (at - a) * (v - u) / (b - a)


def drawn(chart, cls):
    """The points of each mark, read off the chart's own axes."""
    x, y = scale(chart, "x"), scale(chart, "y")
    return [[(x(across), y(down)) for across, down in points(mark)] for mark in having(chart, cls)]


def bars(chart, mark):
    """The label of each bar's row, and where the bar starts and stops."""
    x, corners = scale(chart, "x"), points(mark)
    rows = {
        float(label.get("y")): label.text for r in having(chart, "row") for label in r.iter("text")
    }
    return [
        (
            rows[min(rows, key=lambda y: abs(y - (top + floor) / 2))],
            round(x(left), 1),
            round(x(right), 1),
        )
        for (left, top), (right, floor) in zip(corners[::4], corners[2::4], strict=True)
    ]
