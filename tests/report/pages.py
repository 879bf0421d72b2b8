"""Runs `paceline report`, and parses what it wrote."""

import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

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


def report(folder, *arguments):
    path = folder / "report.html"
    assert main(["report", str(folder), "-o", str(path), *arguments]) == 0
    parser = _Parser()
    parser.feed(path.read_text(encoding="utf-8").strip())
    page = parser.tree.close()
    for element in page.find("body").iter():
        written = " ".join([*element.attrib.values(), element.text or ""])
        assert not re.search(r"(?<![a-z])(nan|inf)(?![a-z])", written), written
    return page


def text(element):
    return "".join(element.itertext())


def having(element, cls):
    return [found for found in element.iter() if cls in found.get("class", "").split()]


def table(page, name):
    """Each row's cells by their heading, under the row's own."""
    head, *rows = ([text(cell) for cell in row] for row in having(page, name)[0].iter("tr"))
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def figure(page, title):
    (found,) = (x for x in page.iter("figure") if text(x.find("figcaption/b")) == title)
    return found


def drawn(chart, cls):
    """The points of each path, read off the chart's own linear axes."""

    def axis(name):
        ticks = [x for x in having(chart, name) if re.fullmatch(r"[-\d.]+%?", x.text)]
        (a, u), (b, v) = (
            (10 * float(tick.get(name)[:-1]), float(tick.text.rstrip("%")))
            for tick in (ticks[0], ticks[-1])
        )
        return lambda at: u + (float(at) - a) * (v - u) / (b - a)

    x, y = axis("x"), axis("y")
    paths = (re.findall(r"(\d+),(\d+)", path.get("d")) for path in having(chart, cls))
    return [[(x(across), y(down)) for across, down in points] for points in paths]
