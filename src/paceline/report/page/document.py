"""Puts the page together, and saves it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import jinja2

from paceline.errors import UsageError
from paceline.extras import lacking
from paceline.report.page import tables
from paceline.report.page.content import ReportSection, sentences
from paceline.report.page.groups import DRAWN, RunGroup, read_groups
from paceline.report.page.targets import Target, choose_targets
from paceline.report.view import counted
from paceline.version import __version__

_OPENING = "<!doctype html>\n<!-- paceline report -->\n"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("paceline.report", "page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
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


def why_no_figures() -> str | None:
    """Without matplotlib a report has only its tables."""
    return lacking("matplotlib", "drawing the figures")


def render(groups: Sequence[RunGroup], targets: Sequence[Target]) -> str:
    runs = tables.each_run(groups, targets)
    page = _TEMPLATES.get_template("page.html").render(
        subject=_subject(groups),
        about=sentences(
            f"{counted(len(runs.rows), 'run')} in {counted(len(groups), 'group')}.",
            len(runs.rows) > len(groups) and "The runs of a group differ only in their seed.",
            "Time counts from the start of training.",
            groups[DRAWN:]
            and f"The figures show the first {DRAWN} groups, and the tables all of them. To draw "
            "others, name their folders first.",
        ),
        groups=groups,
        meanings=_MEANINGS,
        summary=tables.summary(groups, targets),
        summary_note=tables.summary_note(groups, targets),
        sections=_sections(groups[:DRAWN], targets),
        runs=runs,
        settings=tables.settings(groups),
        counted=counted,
        version=__version__,
    )
    return f"{_OPENING}{page.strip()}\n"


def _sections(groups: Sequence[RunGroup], targets: Sequence[Target]) -> dict[str, ReportSection]:
    if reason := why_no_figures():
        return {"Figures": ReportSection(f"There are none, since {reason}")}
    from paceline.report.page import sections

    return {
        "Learning": sections.learning(groups, targets),
        "Time to target": sections.race(groups, targets),
        "Workers": sections.workers(groups),
        "Staleness and K": sections.updates(groups),
        "Bytes": sections.traffic(groups),
    }


def _subject(groups: Sequence[RunGroup]) -> str:
    programs = {str(g.settings.get("script") or g.settings.get("module") or "") for g in groups}
    if len(programs) > 1:
        return counted(len(programs), "script")
    return os.path.basename(programs.pop()) or "Training runs"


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
