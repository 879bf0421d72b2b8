"""The tables: a summary of each group, each run's own figures, and the settings."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from paceline.report.page import units
from paceline.report.page.digest import Digest
from paceline.report.page.groups import RunGroup
from paceline.report.page.lines import named
from paceline.report.page.markup import Content, Markup, badges, join, note, tag
from paceline.report.page.targets import Target, metric_names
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


def summary(groups: Sequence[RunGroup], targets: Sequence[Target]) -> Content:
    names = metric_names(groups)
    evaluated = [name for name in names if name != TRAINING_LOSS]
    finals = [name for name in names if name not in evaluated[_METRICS:]]
    horizon, columns = _horizon(groups), _costs(groups)
    head: list[Content] = ["runs"]
    for name in finals:
        head.append(_heading(name, "final"))
        head += [_heading(name, "mean over the run")] * (name in evaluated)
    head += [_heading("time to", str(target)) for target in targets]

    def results(group: RunGroup) -> Iterable[Content]:
        yield _statuses(group)
        for name in finals:
            curves = [run.metrics[name] for run in group.counted if name in run.metrics]
            yield _mean([final_value(curve) for curve in curves], units.number, "not finite")
            if name in evaluated:
                yield _mean([mean_over_run(curve, horizon) for curve in curves], units.number)
        yield from (time_taken(target.times(group)) for target in targets)

    def costs(group: RunGroup) -> Iterable[Content]:
        return (_mean(list(map(read, group.counted)), show) for read, show in columns.values())

    partial = any(len(group.counted) < len(group.runs) for group in groups)
    return (
        _table("results", head, ((_title(group), results(group)) for group in groups)),
        _table("costs", columns, ((_title(group), costs(group)) for group in groups)),
        note(
            "Figures are means over seeds, ± the 95% confidence interval.",
            f"The mean over the run is the time average up to {units.seconds(horizon)}, in which "
            "each evaluation holds until the next and the last to the end."
            if evaluated
            else "These runs have no evaluations: pass evaluate= to paceline.join.",
            f"The tables show {_METRICS} of the {len(evaluated)} evaluated metrics."
            if evaluated[_METRICS:]
            else None,
            "Where a group has finished runs, its failed and unfinished ones are left out of its "
            "means and lines. They are listed under Runs."
            if partial
            else None,
        ),
    )


def time_taken(times: Sequence[float | None]) -> Content:
    reached = [time for time in times if time is not None]
    if len(reached) == len(times):
        return _mean(reached, units.seconds)
    if not reached:
        return "not reached"
    missed = f"not reached by {len(times) - len(reached)} of {len(times)}"
    return units.seconds(mean_interval(reached).mean), " ", tag("small", "", missed)


def each_run(groups: Sequence[RunGroup], targets: Sequence[Target]) -> Markup:
    names, columns = metric_names(groups)[:1], list(_costs(groups).items())[:-2]
    located = any(run.machines for group in groups for run in group.runs)
    head = [
        *("seed", "status"),
        *(_heading(name, "final") for name in names),
        *(_heading("time to", str(target)) for target in targets),
        *(name for name, _ in columns),
        *["machines"] * located,
    ]

    def cells(run: Digest) -> Iterable[Content]:
        yield str(run.settings.get("seed", units.UNKNOWN))
        yield run.status, run.failure and (" ", tag("small", "reason", run.failure))
        for name in names:
            yield units.number(final_value(run.metrics[name]) if name in run.metrics else math.nan)
        for target in targets:
            yield time_taken([target.time(run)] if target.metric in run.metrics else [])
        yield from (show(read(run)) for _, (read, show) in columns)
        if located:
            more = len(run.machines) - _MACHINES
            yield ", ".join(run.machines[:_MACHINES]) + f" and {more} more" * (more > 0)

    rows = (
        ((_title(group), " ", tag("small", "", str(run.path))), cells(run))
        for group in groups
        for run in group.runs
    )
    return _table("runs", head, rows)


def settings(groups: Sequence[RunGroup]) -> Iterable[Content]:
    """What all groups share, then what is each one's own."""
    first = groups[0].settings
    shared = {k: v for k, v in first.items() if all(g.settings.get(k) == v for g in groups)}
    yield tag("h3", "", "All runs"), _definitions(shared)
    for group in groups:
        if own := {key: value for key, value in group.settings.items() if key not in shared}:
            yield tag("h3", "", named(group)), _definitions(own)


def _costs(groups: Sequence[RunGroup]) -> dict[str, tuple[Callable[[Digest], float], units.Format]]:
    tokens = any(run.tokens_per_second > 0 for group in groups for run in group.runs)
    return {name: column for name, column in _COSTS.items() if tokens or name != "tokens/s"}


def _horizon(groups: Sequence[RunGroup]) -> float:
    """One for all groups, so that their means can be compared."""
    return max(run.limit or run.duration for group in groups for run in group.counted)


def _mean(values: Sequence[float], show: units.Format, unknown: str = units.UNKNOWN) -> Content:
    mean, margin, count = mean_interval(values)
    if not math.isfinite(mean):
        return unknown if count else units.UNKNOWN
    if not margin > 1e-9 * abs(mean):
        return show(mean)
    return show(mean), " ", tag("small", "", f"± {units.margin(margin, mean, show)}")


def _statuses(group: RunGroup) -> Content:
    counts = Counter(run.status for run in group.runs if not run.finished)
    others = ", ".join(f"{count} {status}" for status, count in counts.items())
    return str(len(group.runs)), others and (" ", tag("small", "warning", others))


def _title(group: RunGroup) -> Markup:
    return tag("span", "title", named(group), " ", badges([group.label]))


def _heading(name: str, detail: str) -> Markup:
    return join(name, " ", tag("small", "", detail))


def _table(
    name: str, head: Iterable[Content], rows: Iterable[tuple[Content, Iterable[Content]]]
) -> Markup:
    top = tag("tr", "", tag("th", "", "group"), (tag("th", "", cell) for cell in head))
    body = (
        tag("tr", "", tag("th", "", title, scope="row"), (tag("td", "", cell) for cell in cells))
        for title, cells in rows
    )
    table = tag("table", name, tag("thead", "", top), tag("tbody", "", body))
    return tag("div", "scroll", table, tabindex=0)


def _definitions(values: dict[str, Any]) -> Markup:
    pairs = ((key, _describe(key, value)) for key, value in values.items() if value != [])
    return tag("dl", "", ((tag("dt", "", key), tag("dd", "", text)) for key, text in pairs))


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
