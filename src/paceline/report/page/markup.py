"""Builds HTML and SVG. A string is text, and is escaped, unless `tag` has made it `Markup`."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    """Any operation on it gives a plain `str`, so a slip shows as text and never runs."""


Content = str | Iterable["Content"] | None


def join(*content: Content) -> Markup:
    return Markup("".join(map(_render, content)))


def tag(name: str, cls: str = "", /, *content: Content, **attributes: object) -> Markup:
    """An element of the classes `cls`. In an attribute's name, `_` stands for `-`."""
    pairs = ({"class": cls} if cls else {}) | attributes
    written = "".join(f' {k.replace("_", "-")}="{escape(str(v))}"' for k, v in pairs.items())
    if name in ("meta", "wbr"):
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{join(*content)}</{name}>")


def note(*sentences: str | None) -> Markup | None:
    text = " ".join(filter(None, sentences))
    return tag("p", "note", text) if text else None


def badges(labels: Iterable[str]) -> Markup:
    """Says whether figures are live, paced or simulated."""
    return join(tag("span", "badge", label) for label in sorted(set(labels)))


def figure(title: Content, labels: Iterable[str], *content: Content) -> Markup:
    return tag("figure", "", tag("figcaption", "", tag("b", "", title), badges(labels)), content)


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return escape(content)
    return "" if content is None else join(*content)
