"""What the page keeps of a run: a few kilobytes, however long its log."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.report.events import StagesEvent
from paceline.report.page.series import Series, bin_means, thin
from paceline.report.records import TRAINING_LOSS, Array, Curve, Label, RunRecord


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
    discarded_samples: float
    mean_staleness: float
    bytes_moved: float
    metrics: dict[str, Curve]  # the evaluations, then the training loss in bins
    staleness: Series
    staleness_counts: Series  # each staleness that occurs, and how often
    k: Series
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
        metrics[TRAINING_LOSS] = Curve(*bin_means(*run.training_loss))
    work, waste = run.committed, run.discarded
    staleness, counts = np.unique(work.staleness[np.isfinite(work.staleness)], return_counts=True)
    times = np.concatenate([work.time, waste.time])
    steps = [step for step in run.stages if any(step.actions) and step.seconds > 1e-9]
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
        discarded_samples=float(waste.samples.sum()),
        mean_staleness=run.mean_staleness,
        bytes_moved=run.bytes_moved,
        metrics=metrics,
        staleness=Series(*bin_means(work.time, work.staleness)),
        staleness_counts=Series(staleness, counts.astype(float)),
        k=Series(*bin_means(run.updates.time, run.updates.k)),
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
