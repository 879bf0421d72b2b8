"""The tables: a summary of each group, each run's own figures, and the settings."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from paceline.report.page import units
from paceline.report.page.content import Cell, ReportTable, TableRow, sentences
from paceline.report.page.digest import Digest
from paceline.report.page.groups import RunGroup
from paceline.report.page.targets import DEFAULT, Target, metric_names
from paceline.report.records import TRAINING_LOSS
from paceline.report.statistics import final_value, mean_interval, mean_over_run
from paceline.report.view import counted

_METRICS = 3  # in the summary, besides the training loss
_MACHINES = 8  # that are named for a run
_LONGEST_SETTING = 2000  # characters

_COSTS: dict[str, tuple[Callable[[Digest], float], units.Format]] = {
    "time": (lambda run: run.duration, units.seconds),
    "updates": (lambda run: run.updates, units.whole),
    "samples": (lambda run: run.samples, units.whole),
    "samples/s": (lambda run: run.samples_per_second, units.brief),
    "tokens/s": (lambda run: run.tokens_per_second, units.brief),
    "mean staleness": (lambda run: run.mean_staleness, units.brief),
    "bytes": (lambda run: run.bytes_moved, units.size),
    "samples discarded": (lambda run: run.discarded_samples, units.whole),
}


def summary(groups: Sequence[RunGroup], targets: Sequence[Target]) -> list[ReportTable]:
    evaluated = _evaluated(groups)
    finals = [name for name in metric_names(groups) if name not in evaluated[_METRICS:]]
    horizon, columns = _horizon(groups), _costs(groups)
    head = [Cell("runs")]
    for name in finals:
        head.append(Cell(name, "final"))
        head += [Cell(name, "mean over the run")] * (name in evaluated)
    head += [Cell("time to", str(target)) for target in targets]

    def results(group: RunGroup) -> Iterable[Cell]:
        yield _statuses(group)
        for name in finals:
            curves = [run.metrics[name] for run in group.counted if name in run.metrics]
            yield _mean([final_value(curve) for curve in curves], units.number, "not finite")
            if name in evaluated:
                yield _mean([mean_over_run(curve, horizon) for curve in curves], units.number)
        yield from (time_taken(target.times(group)) for target in targets)

    def costs(group: RunGroup) -> Iterable[Cell]:
        return (_mean(list(map(read, group.counted)), show) for read, show in columns.values())

    return [
        ReportTable("results", head, [TableRow(group, results(group)) for group in groups]),
        ReportTable("costs", list(map(Cell, columns)), [TableRow(g, costs(g)) for g in groups]),
    ]


def summary_note(groups: Sequence[RunGroup], targets: Sequence[Target]) -> str:
    evaluated = _evaluated(groups)
    return sentences(
        "Figures are means over seeds, ± the 95% confidence interval.",
        f"The mean over the run is the time average up to {units.seconds(_horizon(groups))}, in "
        "which each evaluation holds until the next and the last to the end."
        if evaluated
        else "These runs have no evaluations: pass evaluate= to paceline.join.",
        evaluated[_METRICS:]
        and f"The tables show {_METRICS} of the {len(evaluated)} evaluated metrics.",
        any(len(group.counted) < len(group.runs) for group in groups)
        and "Where a group has finished runs, its failed and unfinished ones are left out of its "
        "means and lines. They are listed under Runs.",
        any(not target.given for target in targets) and DEFAULT,
    )


def time_taken(times: Sequence[float | None]) -> Cell:
    reached = [time for time in times if time is not None]
    if len(reached) == len(times):
        return _mean(reached, units.seconds)
    if not reached:
        return Cell("not reached")
    missed = f"not reached by {len(times) - len(reached)} of {len(times)}"
    return Cell(units.seconds(mean_interval(reached).mean), missed)


def each_run(groups: Sequence[RunGroup], targets: Sequence[Target]) -> ReportTable:
    names, columns = metric_names(groups)[:1], list(_costs(groups).items())[:-2]
    located = any(run.machines for group in groups for run in group.runs)
    head = [
        Cell("seed"),
        Cell("status"),
        *(Cell(name, "final") for name in names),
        *(Cell("time to", str(target)) for target in targets),
        *(Cell(name) for name, _ in columns),
        *[Cell("machines")] * located,
    ]

    def cells(run: Digest) -> Iterable[Cell]:
        yield Cell(str(run.settings.get("seed", units.UNKNOWN)))
        yield Cell(run.status, run.failure, "reason")
        for name in names:
            final = final_value(run.metrics[name]) if name in run.metrics else math.nan
            yield Cell(units.number(final))
        for target in targets:
            yield time_taken([target.time(run)] if target.metric in run.metrics else [])
        yield from (Cell(show(read(run))) for _, (read, show) in columns)
        if located:
            more = len(run.machines) - _MACHINES
            yield Cell(", ".join(run.machines[:_MACHINES]) + f" and {more} more" * (more > 0))

    rows = [TableRow(group, cells(run), str(run.path)) for group in groups for run in group.runs]
    return ReportTable("runs", head, rows)


def settings(groups: Sequence[RunGroup]) -> Iterable[tuple[RunGroup | None, dict[str, str]]]:
    """What all groups share, then what is each one's own."""
    first = groups[0].settings
    shared = {k: v for k, v in first.items() if all(g.settings.get(k) == v for g in groups)}
    yield None, _definitions(shared)
    for group in groups:
        if own := {key: value for key, value in group.settings.items() if key not in shared}:
            yield group, _definitions(own)


def _evaluated(groups: Sequence[RunGroup]) -> list[str]:
    return [name for name in metric_names(groups) if name != TRAINING_LOSS]


def _costs(groups: Sequence[RunGroup]) -> dict[str, tuple[Callable[[Digest], float], units.Format]]:
    tokens = any(run.tokens_per_second > 0 for group in groups for run in group.runs)
    return {name: column for name, column in _COSTS.items() if tokens or name != "tokens/s"}


def _horizon(groups: Sequence[RunGroup]) -> float:
    """One for all groups, so that their means can be compared."""
    return max(run.limit or run.duration for group in groups for run in group.counted)


def _mean(values: Sequence[float], show: units.Format, unknown: str = units.UNKNOWN) -> Cell:
    mean, margin, count = mean_interval(values)
    if not math.isfinite(mean):
        return Cell(unknown if count else units.UNKNOWN)
    if not margin > 1e-9 * abs(mean):
        return Cell(show(mean))
    return Cell(show(mean), f"± {units.margin(margin, mean, show)}")


def _statuses(group: RunGroup) -> Cell:
    counts = Counter(run.status for run in group.runs if not run.finished)
    others = ", ".join(f"{count} {status}" for status, count in counts.items())
    return Cell(str(len(group.runs)), others, "warning")


def _definitions(values: dict[str, Any]) -> dict[str, str]:
    return {key: _describe(key, value) for key, value in values.items() if value != []}


def _describe(key: str, value: Any) -> str:
    if key == "arguments":
        text = " ".join(value)
    elif key == "cluster" and isinstance(value, dict) and isinstance(value.get("workers"), list):
        lines = [
            f"{counted(len(list(same)), 'worker')}: {_inline(worker)}"
            for worker, same in groupby(value["workers"])
        ]
        lines += [f"{k}: {_inline(v)}" for k, v in value.items() if k != "workers"]
        text = "\n".join(lines)
    else:
        text = _inline(value)
    return text if len(text) <= _LONGEST_SETTING else text[:_LONGEST_SETTING] + "…"


def _inline(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
