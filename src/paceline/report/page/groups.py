"""Gathers the runs that differ only in their seed, and names each group by what sets it apart."""

import json
import multiprocessing
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline import linux
from paceline.report.events import EVENTS
from paceline.report.page.activity import Timeline, timeline
from paceline.report.page.digest import Digest, digest
from paceline.report.records import Label, RunRecord, read_run

COLOURS = 7
DRAWN = 2 * COLOURS
"""The most groups in a figure: each colour solid, then dashed."""

_NOT_SETTINGS = ("format", "seed", "started", "simulated", "batch_seconds")  # the last is measured
_FLAG = re.compile(r"--?[A-Za-z]")
_BYTES_PER_PROCESS = 20_000_000  # of logs. Less is not worth a process
_MOST_PROCESSES = 8

_Reading = tuple[dict[str, Any], Digest, Timeline | None]


@dataclass(eq=False)
class RunGroup:
    index: int
    settings: dict[str, Any]
    runs: list[Digest] = field(default_factory=list)
    name: str = ""
    timeline: Timeline | None = None  # of the first run that has one

    @property
    def label(self) -> Label:
        return self.runs[0].label

    @property
    def counted(self) -> list[Digest]:
        """The runs behind its means: those that finished or, if none did, all."""
        return [run for run in self.runs if run.finished] or self.runs

    @property
    def words(self) -> list[str]:
        """Its name, in the parts between which a line may break."""
        return re.split(r"(?<=[:,=])", self.name)

    @property
    def style(self) -> str:
        """The classes of its marks. A group that is not drawn has none."""
        if self.index >= DRAWN:
            return ""
        return f"g{self.index} c{self.index % COLOURS}{' dashed' * (self.index >= COLOURS)}"


def read_groups(folders: Sequence[Path]) -> list[RunGroup]:
    found: dict[str, RunGroup] = {}
    for settings, run, activity in _read_all(folders):
        group = found.setdefault(_canonical(settings), RunGroup(len(found), settings))
        group.runs.append(run)
        group.timeline = group.timeline or activity
    groups = list(found.values())
    _name(groups)
    return groups


def _read_all(folders: Sequence[Path]) -> Iterator[_Reading]:
    """In order. A process holds one whole log at a time."""
    size = sum(os.path.getsize(folder / EVENTS) for folder in folders)
    cores = len(linux.allowed_cores())
    processes = min(cores, len(folders), size // _BYTES_PER_PROCESS, _MOST_PROCESSES)
    if processes < 2:
        yield from map(_read, folders)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(_read, folders)


def _read(folder: Path) -> _Reading:
    run = read_run(folder)
    return _settings(run), digest(run), timeline(run)


def _settings(run: RunRecord) -> dict[str, Any]:
    settings = {k: v for k, v in run.settings.items() if k not in _NOT_SETTINGS and v is not None}
    if run.parallel:  # also if the script has chosen it
        settings["parallel"] = run.parallel
    flags = _flags(settings.get("arguments", []))
    return settings | {
        "strategy": str(settings.get("strategy") or run.strategy or "the script's strategy"),
        "label": run.label,
        "arguments": [flag for flag in flags if not re.fullmatch(r"--seed[ =]\d+", flag)],
    }


def _flags(arguments: Any) -> list[str]:
    """Each of the script's flags, with its values."""
    flags: list[list[str]] = []
    for argument in map(str, arguments if isinstance(arguments, list) else [arguments]):
        if _FLAG.match(argument) or not flags:
            flags.append([])
        flags[-1].append(argument)
    return list(map(shlex.join, flags))


def _name(groups: list[RunGroup]) -> None:
    parts = {group: [group.settings["strategy"]] for group in groups}
    for key in dict.fromkeys(key for group in groups for key in group.settings):
        values = [group.settings.get(key) for group in groups]
        if key != "strategy" and len(set(map(_canonical, values))) > 1:
            for group, phrase in zip(groups, _phrases(key, values), strict=True):
                parts[group].append(phrase)
    seen: Counter[str] = Counter()
    for group in groups:
        name = ", ".join(filter(None, parts[group]))
        seen[name] += 1
        group.name = name if seen[name] == 1 else f"{name} ({seen[name]})"


def _phrases(key: str, values: list[Any]) -> list[str]:
    """For each group, how it differs in one setting."""
    if key == "arguments":
        shared = set.intersection(*map(set, values))
        return [" ".join(flag for flag in flags if flag not in shared) for flags in values]
    if key == "cluster":
        kinds = list(dict.fromkeys(_canonical(value) for value in values if value))
        numbers = [value and kinds.index(_canonical(value)) + 1 for value in values]
        return [f"cluster {number}" if number and kinds[1:] else "" for number in numbers]
    bare = key in ("label", "script", "module", "parallel")
    return ["" if value is None else str(value) if bare else f"{key}={value}" for value in values]


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
