"""The sections of figures: which ones there are, and what each says about itself."""

from collections.abc import Callable, Sequence

import numpy as np

from paceline.report.page import units
from paceline.report.page.axes import Axis
from paceline.report.page.digest import BINS, Band, Digest, Series, band, thin
from paceline.report.page.groups import RunGroup
from paceline.report.page.lines import Line, legend, line_chart, named
from paceline.report.page.markup import Content, Markup, figure, note, tag
from paceline.report.page.stages import stages_figure
from paceline.report.page.tables import time_taken
from paceline.report.page.targets import DEFAULT, Target, metric_names
from paceline.report.page.timelines import timeline_figure
from paceline.report.records import TRAINING_LOSS
from paceline.report.statistics import lower_is_better

_TIME = Axis("seconds")
_SAMPLES = Axis("samples", whole=True)
_NO_UPDATES = "These runs have made no update."


def learning(groups: Sequence[RunGroup], targets: Sequence[Target]) -> Content:
    charts = []
    for name in metric_names(groups):
        target = next((target.value for target in targets if target.metric == name), None)
        for against, axis in (("time", _TIME), ("samples", _SAMPLES)):
            title, lines = f"{name} against {against}", _metric_lines(groups, name, against)
            falling = lower_is_better(name)
            charts.append(line_chart(title, lines, axis, Axis(), falling=falling, target=target))
    if not charts:
        return note("These runs have neither evaluations nor a training loss.")
    if rates := _lines(groups, lambda run: run.lr):
        title = "Learning rate against time"
        charts.append(line_chart(title, rates, _TIME, Axis(), from_zero=True))
    seeds = any(group.counted[1:] for group in groups)
    return (
        note(
            "A line is the mean over seeds, and its band spans the lowest to the highest."
            if seeds
            else None,
            f"The training loss is averaged in up to {BINS} stretches of each run.",
        ),
        _charts(groups, charts),
    )


def race(groups: Sequence[RunGroup], targets: Sequence[Target]) -> Content:
    if not targets:
        return note("These runs have no metric to set a target for.")
    return (_race(groups, target) for target in targets)


def workers(groups: Sequence[RunGroup]) -> Content:
    figures = []
    for group in groups:
        if group.timeline:
            figures.append(timeline_figure(group, group.timeline))
        if step := next((run.stages for run in group.runs if run.stages), None):
            figures.append(stages_figure(group, step))
    missing = "; ".join(group.name for group in groups if not group.timeline)
    return (
        note(
            "One run of each group, with a row for each worker. Beside a close-up, the whole run "
            "is drawn in columns, each filled by the share of its time in each state. A row is "
            "blank before its worker joins, and after its last work on record."
            if figures
            else None,
            missing and f"No work with its times is on record for: {missing}.",
        ),
        figures,
    )


def updates(groups: Sequence[RunGroup]) -> Content:
    stale = _lines(groups, lambda run: run.staleness)
    if not stale:
        return note(_NO_UPDATES)
    k = _lines(groups, lambda run: run.k)
    charts = [line_chart("Mean staleness against time", stale, _TIME, Axis(), from_zero=True)]
    if spread := _staleness_distributions(groups):
        title = "Share of contributions that are at most this stale"
        x, y = Axis("staleness", whole=True), Axis(format=units.percent)
        charts.append(line_chart(title, spread, x, y, from_zero=True))
    charts.append(line_chart("K against time", k, _TIME, Axis(whole=True), from_zero=True))
    progress = _lines(groups, lambda run: run.progress)
    charts.append(
        line_chart("Samples committed so far", progress, _TIME, Axis(whole=True), from_zero=True)
    )
    return (
        note(
            "Staleness is the number of updates between a worker's reading the weights and the "
            "update that uses its gradient. K is how many contributions the policy wants in an "
            f"update. Against time, both are averaged in up to {BINS} stretches of each run."
        ),
        _charts(groups, charts),
    )


def traffic(groups: Sequence[RunGroup]) -> Content:
    sent, received = _lines(groups, lambda r: r.sent), _lines(groups, lambda r: r.received)
    charts = [
        line_chart(title, lines, _TIME, Axis(format=units.size, whole=True), from_zero=True)
        for title, lines in (("Bytes sent so far", sent), ("Bytes received so far", received))
        if lines
    ]
    counted = [line.group for line in sent]
    missing = "; ".join(group.name for group in groups if group not in counted)
    return (
        note(
            "Tensors only, summed over all workers, with discarded work." if charts else None,
            missing and f"No bytes are on record for: {missing}.",
        ),
        _charts(counted, charts) if charts else None,
    )


def _charts(groups: Sequence[RunGroup], charts: Sequence[Markup]) -> Content:
    return legend(groups), tag("div", "pair", charts)


def _lines(groups: Sequence[RunGroup], read: Callable[[Digest], Series | None]) -> list[Line]:
    bands = ((g, band([s for s in map(read, g.counted) if s is not None])) for g in groups)
    return [Line(group, found) for group, found in bands if found is not None]


def _metric_lines(groups: Sequence[RunGroup], name: str, against: str) -> list[Line]:
    def read(run: Digest) -> Series | None:
        curve = run.metrics.get(name)
        return curve and Series(getattr(curve, against), curve.values)

    return _lines(groups, read)


def _staleness_distributions(groups: Sequence[RunGroup]) -> list[Line]:
    """Cumulative, so that a synchronous run's one tall bar does not flatten the others."""
    seeds = {
        g: [r.staleness_counts for r in g.counted if r.staleness_counts.x.size] for g in groups
    }
    end = 1 + max((seed.x[-1] for group in groups for seed in seeds[group]), default=0)
    lines = []
    for group in (group for group in groups if seeds[group]):
        values = thin(np.unique(np.concatenate([seed.x for seed in seeds[group]])))
        shares = np.array(
            [
                np.append(0, np.cumsum(counts))[np.searchsorted(x, values, "right")] / counts.sum()
                for x, counts in seeds[group]
            ]
        )
        x = np.append(np.repeat(values, 2), end)
        y = np.pad(np.repeat(shares, 2, axis=1), ((0, 0), (1, 0)))
        lines.append(Line(group, Band(x, y.mean(axis=0), y.min(axis=0), y.max(axis=0))))
    return lines


def _race(groups: Sequence[RunGroup], target: Target) -> Markup:
    times = {group: target.times(group) for group in groups}
    reached = {group: [t for t in times[group] if t is not None] for group in groups}
    x = _TIME.over(0, max((t for group in groups for t in reached[group]), default=0))
    rows = []
    for group, seeds in reached.items():
        bar = tag("rect", "bar", width=x.percent(float(np.mean(seeds or 0))), y=3, height=14)
        dots = (tag("circle", "seed", cx=x.percent(time), cy=10, r=3) for time in seeds)
        marks = tag("svg", group.style, bar, dots if times[group][1:] else None)
        rows.append((named(group), marks, tag("span", "value", time_taken(times[group]))))
    return figure(
        f"Time to {target}",
        [group.label for group in groups],
        tag("div", "race", rows),
        note(
            None if target.given else DEFAULT,
            "A run reaches it in the first stretch whose mean is that good."
            if target.metric == TRAINING_LOSS
            else "A run reaches it at its first evaluation that is that good.",
            "A dot is a seed, and a bar the mean of those that reached it."
            if any(seeds[1:] for seeds in times.values())
            else None,
        ),
    )
