"""The sections of figures: which ones there are, and what each says about itself."""

from collections.abc import Callable, Sequence

import numpy as np

from paceline.report.events import StagesEvent
from paceline.report.page import plots, stages, units
from paceline.report.page.activity import ROWS, Timeline
from paceline.report.page.content import Axis, Bar, Figure, Line, ReportSection, sentences
from paceline.report.page.digest import BINS, Band, Digest, Series, band, thin
from paceline.report.page.groups import RunGroup
from paceline.report.page.tables import time_taken
from paceline.report.page.targets import Target, metric_names
from paceline.report.records import TRAINING_LOSS
from paceline.report.statistics import lower_is_better

_TIME = Axis("seconds")
_SAMPLES = Axis("samples", whole=True)
_LOG_RATIO = 20  # a loss that falls by more than this gets a logarithmic axis
_DIVERGED = 3  # a loss that grows to this many times its start leaves the plot


def learning(groups: Sequence[RunGroup], targets: Sequence[Target]) -> ReportSection:
    charts = []
    for name in metric_names(groups):
        target = next((target.value for target in targets if target.metric == name), None)
        for against, axis in (("time", _TIME), ("samples", _SAMPLES)):
            title, lines = f"{name} against {against}", _metric_lines(groups, name, against)
            charts.append(_chart(title, lines, axis, Axis(), metric=name, target=target))
    if not charts:
        return ReportSection("These runs have neither evaluations nor a training loss.")
    if rates := _lines(groups, lambda run: run.lr):
        charts.append(_chart("Learning rate against time", rates, _TIME, Axis()))
    note = sentences(
        any(group.counted[1:] for group in groups)
        and "A line is the mean over seeds, and its band spans the lowest to the highest.",
        f"The training loss is averaged in up to {BINS} stretches of each run.",
    )
    return ReportSection(note, charts, groups)


def race(groups: Sequence[RunGroup], targets: Sequence[Target]) -> ReportSection:
    if not targets:
        return ReportSection("These runs have no metric to set a target for.")
    return ReportSection(figures=[_race(groups, target) for target in targets])


def workers(groups: Sequence[RunGroup]) -> ReportSection:
    figures = []
    for group in groups:
        if group.timeline:
            figures.append(_timeline(group, group.timeline))
        if step := next((run.stages for run in group.runs if run.stages), None):
            figures.append(_stages(group, step))
    missing = "; ".join(group.name for group in groups if not group.timeline)
    note = sentences(
        figures
        and "One run of each group, with a row for each worker. Beside a close-up, the whole run "
        "is drawn in columns, each filled by the share of its time in each state. A row is blank "
        "before its worker joins, and after its last work on record.",
        missing and f"No work with its times is on record for: {missing}.",
    )
    return ReportSection(note, figures)


def updates(groups: Sequence[RunGroup]) -> ReportSection:
    stale = _lines(groups, lambda run: run.staleness)
    if not stale:
        return ReportSection("These runs have made no update.")
    charts = [_chart("Mean staleness against time", stale, _TIME, Axis())]
    if spread := _staleness_distributions(groups):
        title = "Share of contributions that are at most this stale"
        x, y = Axis("staleness", whole=True), Axis(format=units.percent)
        charts.append(_chart(title, spread, x, y))
    k, progress = _lines(groups, lambda run: run.k), _lines(groups, lambda run: run.progress)
    charts.append(_chart("K against time", k, _TIME, Axis(whole=True)))
    charts.append(_chart("Samples committed so far", progress, _TIME, Axis(whole=True)))
    note = (
        "Staleness is the number of updates between a worker's reading the weights and the "
        "update that uses its gradient. K is how many contributions the policy wants in an "
        f"update. Against time, both are averaged in up to {BINS} stretches of each run."
    )
    return ReportSection(note, charts, groups)


def traffic(groups: Sequence[RunGroup]) -> ReportSection:
    sent, received = _lines(groups, lambda r: r.sent), _lines(groups, lambda r: r.received)
    charts = [
        _chart(title, lines, _TIME, Axis(format=units.size, whole=True))
        for title, lines in (("Bytes sent so far", sent), ("Bytes received so far", received))
        if lines
    ]
    counted = [line.group for line in sent]
    missing = "; ".join(group.name for group in groups if group not in counted)
    note = sentences(
        charts and "Tensors only, summed over all workers, with discarded work.",
        missing and f"No bytes are on record for: {missing}.",
    )
    return ReportSection(note, charts, counted)


def _chart(
    title: str,
    lines: Sequence[Line],
    x: Axis,
    y: Axis,
    metric: str | None = None,
    target: float | None = None,
) -> Figure:
    """Only a metric's axis need not begin at zero. A loss may span decades, or blow up."""
    groups = [line.group for line in lines]
    values = np.concatenate([edge for _, band in lines for edge in (band.low, band.high)])
    values = values[np.isfinite(values)]
    if not values.size:
        return Figure(title, groups, "No value is finite.")
    low, high = 0.0 if metric is None else float(values.min()), float(values.max())
    start = max((b.high[0] for _, b in lines if np.isfinite(b.high[0])), default=0.0)
    falling = metric is not None and lower_is_better(metric)
    cut = falling and 0 < _DIVERGED * start < high
    high = max(low, _DIVERGED * float(start) if cut else high)
    y = y._replace(log=falling and 0 < _LOG_RATIO * low < high)
    broken = "; ".join(line.group.name for line in lines if not np.isfinite(line.band.mean).all())
    note = sentences(
        y.log and "The scale is logarithmic.",
        cut and f"Values above {units.brief(high)} are drawn at that value.",
        broken and f"A gap is where a seed's value is not finite: {broken}.",
    )
    return Figure(title, groups, note, [plots.lines(title, lines, x, y, (low, high), target)])


def _timeline(group: RunGroup, timeline: Timeline) -> Figure:
    states = ["computing", "sending", "waiting"] + ["discarded"] * (
        timeline.shares["discarded"] > 0
    )
    key = _key({state: timeline.shares[state] for state in states})
    key += [(kind, kind) for kind in sorted({change.kind for change in timeline.changes})]
    note = sentences(
        f"From {timeline.path}.",
        timeline.workers > ROWS
        and f"{ROWS} of {timeline.workers:,} workers are shown: some that died or joined, and "
        "others at even distances. The percentages count them all.",
    )
    return Figure(group.name, [group], note, plots.workers(timeline), key=key)


def _stages(group: RunGroup, step: StagesEvent) -> Figure:
    idle = (1 - stages.busy(actions) / stages.end(step) for actions in step.actions[:ROWS])
    note = sentences(
        f"Step {step.steps + 1:,} on worker {step.worker}, the median of those on record.",
        "A bar's number is its micro-batch, after its stage if the process has several. A bubble "
        "is time in which a process waits or sends.",
        f"By process, they take {', '.join(map(units.percent, idle))}.",
        step.actions[ROWS:] and f"{ROWS} of {len(step.actions):,} processes are shown.",
    )
    key = _key(stages.shares(step))
    return Figure(f"{group.name}: stages", [group], note, [plots.step(step)], key=key)


def _key(shares: dict[str, float]) -> list[tuple[str, str]]:
    return [(kind, f"{kind} {units.percent(share)}") for kind, share in shares.items()]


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


def _race(groups: Sequence[RunGroup], target: Target) -> Figure:
    times = {group: target.times(group) for group in groups}
    reached = {group: [t for t in times[group] if t is not None] for group in groups}
    longest = max((t for group in groups for t in reached[group]), default=0) or 1.0
    bars = []
    for group, seeds in reached.items():
        shares = [max(time, 0.0) / longest for time in seeds]
        dots = shares if times[group][1:] else []
        bars.append(Bar(group, float(np.mean(shares or 0)), dots, time_taken(times[group])))
    note = sentences(
        "A run reaches it in the first stretch whose mean is that good."
        if target.metric == TRAINING_LOSS
        else "A run reaches it at its first evaluation that is that good.",
        any(seeds[1:] for seeds in times.values())
        and "A dot is a seed, and a bar the mean of those that reached it.",
    )
    return Figure(f"Time to {target}", groups, note, bars=bars)
