"""The table that `paceline compare` prints."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from paceline.core.spec import suggest
from paceline.errors import UsageError
from paceline.report import statistics
from paceline.report.records import Curve, RunRecord
from paceline.report.statistics import Interval

TRAINING_LOSS = "training loss"


def comparison(runs: Mapping[str, Sequence[RunRecord]], metric: str | None) -> list[str]:
    """`runs` has each strategy's finished runs. The first strategy is the one to beat."""
    records = [run for group in runs.values() for run in group]
    names = [*dict.fromkeys(name for run in records for name in run.evaluations), TRAINING_LOSS]
    metric = metric or names[0]
    if metric not in names:
        raise UsageError(f"the runs have no metric {metric!r}. {suggest(metric, names)}")
    horizon = max(run.limit or run.duration for run in records)

    def curve(run: RunRecord) -> Curve:
        nothing = Curve(*np.empty((3, 0)))
        return (
            run.training_loss if metric == TRAINING_LOSS else run.evaluations.get(metric, nothing)
        )

    def final(run: RunRecord) -> float:
        if metric != TRAINING_LOSS:
            return statistics.final_value(curve(run))
        values = run.training_loss.values  # one update's is too noisy
        return float(values[-max(1, len(values) // 20) :].mean()) if len(values) else math.nan

    means = {
        name: {run.seed: statistics.mean_over_run(curve(run), horizon) for run in group}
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
                _interval(statistics.mean_interval(map(final, group)), ".4g"),
                _interval(statistics.mean_interval(means[name].values()), ".4g"),
                "" if name == first else _interval(lead, "+.3g"),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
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


def _mean(values: list[float], style: str) -> str:
    return format(sum(values) / len(values), style) if values else "-"


def _interval(interval: Interval, style: str) -> str:
    if not interval.n:
        return "-"
    margin = "" if math.isnan(interval.margin) else f" +- {interval.margin:.2g}"
    return f"{interval.mean:{style}}{margin}"
