"""What the page keeps of a run: a few kilobytes and short curves, however long its log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.report.events import StagesEvent
from paceline.report.records import TRAINING_LOSS, Array, Curve, Label, RunRecord

POINTS = 160
"""The most points in a line."""

BINS = 100

_LARGEST = 1e100  # beyond this, the arithmetic of a mean or an axis could overflow


class Series(NamedTuple):
    x: Array
    y: Array


class Band(NamedTuple):
    """The mean over seeds, between the lowest and the highest."""

    x: Array
    mean: Array
    low: Array
    high: Array


def _bin_means(*columns: Array) -> list[Array]:
    """Cut the rows into at most `BINS` stretches, and average each one's finite values."""
    count = columns[0].size
    bins = min(count, BINS)
    index = np.arange(count) * bins // max(count, 1)
    means = []
    for column in columns:
        finite = np.isfinite(column)
        total = np.bincount(index[finite], column[finite], bins)
        known = np.bincount(index[finite], minlength=bins)
        means.append(np.divide(total, known, out=np.full(bins, np.nan), where=known > 0))
    return means


def thin(values: Array) -> Array:
    """At most `POINTS` of the values, with the first and the last."""
    return values[np.linspace(0, values.size - 1, min(values.size, POINTS)).round().astype(int)]


def band(seeds: Sequence[Series]) -> Band | None:
    """A seed that ends early holds its last value. Where one is NaN, so is the band."""
    seeds = [seed for seed in seeds if seed.x.size]
    if not seeds:
        return None
    x = thin(np.unique(np.concatenate([seed.x for seed in seeds])))
    y = np.array([np.interp(x, seed.x, seed.y.clip(-_LARGEST, _LARGEST)) for seed in seeds])
    return Band(x, y.mean(axis=0), y.min(axis=0), y.max(axis=0))


@dataclass(frozen=True, eq=False)
class Digest:
    path: Path
    settings: dict[str, Any]
    label: Label
    finished: bool
    failure: str | None
    limit: float | None
    duration: float
    updates: int
    samples: int
    samples_per_second: float
    tokens_per_second: float
    machines: list[str]
    discarded_samples: float
    mean_staleness: float
    bytes_moved: float
    metrics: dict[str, Curve]  # the evaluations, then the training loss in bins
    staleness: Series
    staleness_counts: Series  # each staleness that occurs, and how often
    k: Series
    lr: Series
    progress: Series  # samples committed so far
    sent: Series
    received: Series
    stages: StagesEvent | None  # the median step of those on record

    @property
    def status(self) -> str:
        return "finished" if self.finished else "failed" if self.failure else "unfinished"


def digest(run: RunRecord) -> Digest:
    metrics = {
        f"{name} (evaluated)" if name == TRAINING_LOSS else name: curve
        for name, curve in run.evaluations.items()
    }
    if run.training_loss.time.size:
        metrics[TRAINING_LOSS] = Curve(*_bin_means(*run.training_loss))
    work, waste = run.committed, run.discarded
    staleness, counts = np.unique(work.staleness[np.isfinite(work.staleness)], return_counts=True)
    times = np.concatenate([work.time, waste.time])
    steps = [step for step in run.stages if any(step.actions) and step.seconds > 1e-9]
    rated = np.isfinite(run.updates.lr)
    steps.sort(key=lambda step: step.seconds)
    return Digest(
        path=run.path,
        settings=run.settings,
        label=run.label,
        finished=run.finished,
        failure=run.failure,
        limit=run.limit,
        duration=run.duration,
        updates=run.updates.time.size,
        samples=run.samples,
        samples_per_second=run.samples_per_second,
        tokens_per_second=run.tokens_per_second,
        machines=list(dict.fromkeys(chain.from_iterable(run.machines.values()))),
        discarded_samples=float(waste.samples.sum()),
        mean_staleness=run.mean_staleness,
        bytes_moved=run.bytes_moved,
        metrics=metrics,
        staleness=Series(*_bin_means(work.time, work.staleness)),
        staleness_counts=Series(staleness, counts.astype(float)),
        k=Series(*_bin_means(run.updates.time, run.updates.k)),
        lr=Series(*_bin_means(run.updates.time[rated], run.updates.lr[rated])),
        progress=_running_total(work.time, work.samples),
        sent=_running_total(times, np.concatenate([work.sent, waste.sent])),
        received=_running_total(times, np.concatenate([work.received, waste.received])),
        stages=steps[(len(steps) - 1) // 2] if steps else None,
    )


def _running_total(times: Array, amounts: Array) -> Series:
    if not times.size or math.isnan(amounts.sum()):
        return Series(np.empty(0), np.empty(0))
    order = np.argsort(times, kind="stable")
    times, totals = np.append(0.0, times[order]), np.append(0.0, np.cumsum(amounts[order]))
    last = np.append(np.diff(times) > 0, True)  # of the contributions of one update
    return Series(thin(times[last]), thin(totals[last]))
