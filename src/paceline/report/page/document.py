"""Puts the page together, and saves it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path

from paceline.errors import UsageError
from paceline.report.page import sections, tables
from paceline.report.page.groups import DRAWN, RunGroup, read_groups
from paceline.report.page.markup import Content, Markup, badges, join, note, tag
from paceline.report.page.targets import Target, choose_targets
from paceline.report.view import counted
from paceline.version import __version__

_OPENING = "<!doctype html>\n<!-- paceline report -->\n"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_MEANINGS = {
    "live": "Real workers, in real time.",
    "paced": "Real workers in real time, slowed down to match a described cluster.",
    "simulated": "Real gradients in virtual time. Every time and rate comes from a model.",
}


def write_report(
    folders: Sequence[Path], path: Path, targets: Sequence[tuple[str, float]] = ()
) -> list[RunGroup]:
    """Replaces an earlier report at `path`, all at once, and refuses any other file."""
    _require_free(path)
    groups = read_groups(folders)
    page = render(groups, choose_targets(groups, targets))
    _require_free(path)
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".paceline-report-{os.getpid()}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(page.encode(errors="replace"))  # a folder's name need not be UTF-8
        draft.replace(final)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    return groups


def render(groups: Sequence[RunGroup], targets: Sequence[Target]) -> str:
    drawn = groups[:DRAWN]
    runs = sum(len(group.runs) for group in groups)
    parts: dict[str, Content] = {
        "Summary": tables.summary(groups, targets),
        "Learning": sections.learning(drawn, targets),
        "Time to target": sections.race(drawn, targets),
        "Workers": sections.workers(drawn),
        "Staleness and K": sections.updates(drawn),
        "Bytes": sections.traffic(drawn),
        "Runs": (
            _folded(counted(runs, "run"), tables.each_run(groups, targets), runs <= 8),
            _folded("Settings", tables.settings(groups), False),
        ),
    }
    anchors = {title: title.lower().replace(" ", "-") for title in parts}
    body = (
        _header(groups, runs),
        tag("nav", "", (tag("a", "", title, href=f"#{anchors[title]}") for title in parts)),
        (tag("section", "", tag("h2", "", t), c, id=anchors[t]) for t, c in parts.items()),
        tag("footer", "", note(f"Made by paceline {__version__}.")),
    )
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", f"{_subject(groups)}: paceline report"),
        tag("style", "", _style(len(drawn))),
    )
    page = tag("html", "", tag("head", "", head), tag("body", "", body), lang="en")
    return f"{_OPENING}{page}\n"


def _header(groups: Sequence[RunGroup], runs: int) -> Markup:
    labels = sorted({group.label for group in groups})
    subset = (
        f"The figures show the first {DRAWN} groups, and the tables all of them. To draw others, "
        "name their folders first."
    )
    return tag(
        "header",
        "",
        tag("p", "brand", "paceline report"),
        tag("h1", "", _subject(groups)),
        note(
            f"{counted(runs, 'run')} in {counted(len(groups), 'group')}.",
            "The runs of a group differ only in their seed." if runs > len(groups) else None,
            "Time counts from the start of training.",
            subset if groups[DRAWN:] else None,
        ),
        (tag("p", "note", badges([label]), " ", _MEANINGS[label]) for label in labels),
    )


def _subject(groups: Sequence[RunGroup]) -> str:
    programs = {str(g.settings.get("script") or g.settings.get("module") or "") for g in groups}
    if len(programs) > 1:
        return counted(len(programs), "script")
    return os.path.basename(programs.pop()) or "Training runs"


def _folded(title: str, content: Content, unfolded: bool) -> Markup:
    state = {"open": ""} if unfolded else {}
    return tag("details", "", tag("summary", "", title), content, **state)


def _style(groups: int) -> Markup:
    """Pointing at a name in a legend, or focusing it, fades the other groups."""
    sheet = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    fades = (
        f"section:has(.legend .g{i}:is(:hover,:focus)) .marks path:not(.g{i}){{opacity:.12}}\n"
        for i in range(groups)
    )
    return join(Markup(sheet), map(Markup, fades))


def _require_free(path: Path) -> None:
    if not os.path.exists(path):
        return
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, as in -o {path / 'report.html'}.")
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_OPENING)) == _OPENING.encode():
                    return
    raise UsageError(
        f"{path} exists and is not a paceline report, so it is left alone. Choose another -o, or "
        "remove it."
    )
