"""The table that `paceline compare` prints."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from paceline.coordinator.spec import suggest
from paceline.errors import UsageError
from paceline.report import statistics
from paceline.report.records import TRAINING_LOSS, Curve, RunRecord
from paceline.report.statistics import Interval


def comparison(runs: Mapping[str, Sequence[RunRecord]], metric: str | None) -> list[str]:
    """`runs` has each strategy's finished runs. The first strategy is the one to beat."""
    records = [run for group in runs.values() for run in group]
    metric = metric_of(records, metric)
    horizon = max(run.limit or run.duration for run in records)
    means = {
        name: {run.seed: statistics.mean_over_run(_curve(run, metric), horizon) for run in group}
        for name, group in runs.items()
    }
    first = next(iter(runs))
    rows = [["strategy", "runs", "seconds", "samples/s", "staleness", "final", "mean", "gap"]]
    for name, group in runs.items():
        paired = [seed for seed in means[name] if seed in means[first]]
        lead = statistics.mean_interval(means[name][seed] - means[first][seed] for seed in paired)
        rows.append(
            [
                name,
                str(len(group)),
                _mean([run.duration for run in group], ".4g"),
                _mean([run.samples_per_second for run in group], ",.0f"),
                _mean([run.mean_staleness for run in group], ".1f"),
                _interval(statistics.mean_interval(final(run, metric) for run in group), ".4g"),
                _interval(statistics.mean_interval(means[name].values()), ".4g"),
                "" if name == first else _interval(lead, "+.3g"),
            ]
        )
    lines = aligned(rows)
    better = "lower" if statistics.lower_is_better(metric) else "higher"
    lines += [
        "",
        f"Simulated. final and mean are of {metric}, and {better} is better.",
        f"mean is over the first {horizon:.4g} s, and a run that ends sooner holds its last value.",
        f"gap is mean minus that of {first} on the same seeds. Intervals are 95%, over seeds.",
        "All had the same learning rate, though each strategy has a best one of its own.",
    ]
    if (longest := max(run.duration for run in records)) < horizon / 2:
        lines.append(
            f"The script ended within {longest:.3g} s. Give it more epochs, or less --for."
        )
    return lines


def metric_of(runs: Sequence[RunRecord], wanted: str | None) -> str:
    """By default the first that `evaluate=` has returned."""
    names = [*dict.fromkeys(name for run in runs for name in run.evaluations), TRAINING_LOSS]
    if wanted and wanted not in names:
        raise UsageError(f"the runs have no metric {wanted!r}. {suggest(wanted, names)}")
    return wanted or names[0]


def final(run: RunRecord, metric: str) -> float:
    if metric != TRAINING_LOSS:
        return statistics.final_value(_curve(run, metric))
    values = run.training_loss.values  # one update's is too noisy
    return float(values[-max(1, len(values) // 20) :].mean()) if len(values) else math.nan


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def _curve(run: RunRecord, metric: str) -> Curve:
    if metric == TRAINING_LOSS:
        return run.training_loss
    return run.evaluations.get(metric, Curve(*np.empty((3, 0))))


def _mean(values: list[float], style: str) -> str:
    return format(sum(values) / len(values), style) if values else "-"


def _interval(interval: Interval, style: str) -> str:
    if not interval.n:
        return "-"
    margin = "" if math.isnan(interval.margin) else f" +- {interval.margin:.2g}"
    return f"{interval.mean:{style}}{margin}"
