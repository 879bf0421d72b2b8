"""The value of a metric that runs race to, and how long each took."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

import numpy as np

from paceline.errors import UsageError
from paceline.report import statistics
from paceline.report.page.digest import Digest
from paceline.report.page.groups import RunGroup
from paceline.report.records import TRAINING_LOSS

_LEAST_GAIN = 0.25  # of the best run's. One that learnt less would make the target trivial

DEFAULT = (
    "The target is the best value that every run reaches, to three digits. Runs that improved "
    "less than a quarter as much as the best one have no say in it. Choose another with --target."
)


class Target(NamedTuple):
    metric: str
    value: float
    given: bool = True

    def __str__(self) -> str:
        return f"{self.metric} {'≤' if self.lower else '≥'} {self.value:.10g}"

    @property
    def lower(self) -> bool:
        return statistics.lower_is_better(self.metric)

    def time(self, run: Digest) -> float | None:
        curve = run.metrics.get(self.metric)
        return curve and statistics.time_to_target(curve, self.value, lower=self.lower)

    def times(self, group: RunGroup) -> list[float | None]:
        """For each counted run that has the metric."""
        return [self.time(run) for run in group.counted if self.metric in run.metrics]


def metric_names(groups: Sequence[RunGroup]) -> list[str]:
    """Accuracies first and the training loss last; otherwise in the script's order."""
    names = dict.fromkeys(name for g in groups for run in g.counted for name in run.metrics)
    return sorted(names, key=lambda name: (name == TRAINING_LOSS, "acc" not in name.lower()))


def choose_targets(groups: Sequence[RunGroup], asked: Sequence[tuple[str, float]]) -> list[Target]:
    names = metric_names(groups)
    if not asked:
        default = next(filter(None, (_default(groups, name) for name in names)), None)
        return [default] if default else []
    targets = []
    for name, value in asked:
        metric = TRAINING_LOSS if name == "loss" and name not in names else name
        if metric not in names:
            known = ", ".join(map(repr, names)) or "none"
            raise UsageError(f"--target names the metric {name!r}, but these runs have {known}.")
        targets.append(Target(metric, value))
    return targets


def _default(groups: Sequence[RunGroup], metric: str) -> Target | None:
    lower = statistics.lower_is_better(metric)
    bests, gains = [], []
    for run in (run for group in groups for run in group.counted if metric in run.metrics):
        curve = run.metrics[metric]
        if math.isfinite(best := statistics.best_value(curve, lower=lower)):
            bests.append(best)
            gains.append(abs(best - float(curve.values[np.isfinite(curve.values)][0])))
    if not bests:
        return None
    learnt = [b for b, gain in zip(bests, gains, strict=True) if gain >= _LEAST_GAIN * max(gains)]
    rounding = Context(prec=3, rounding=ROUND_CEILING if lower else ROUND_FLOOR)
    value = rounding.create_decimal(repr(max(learnt) if lower else min(learnt)))
    return Target(metric, float(value), given=False)
