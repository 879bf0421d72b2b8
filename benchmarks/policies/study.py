"""Simulated runs in the smooth-switch paper's cluster, kept in a folder so that they continue."""

import argparse
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import common
from paceline.cluster.description import Cluster, Delay, Machine
from paceline.launcher import machine
from paceline.report import statistics
from paceline.report.records import read_run
from paceline.report.view import View
from paceline.sim.trials import run_trials
from paceline.worker.job import Job

WORKERS, DELAYED = 25, 12
GRADIENT_SECONDS = 0.1


@dataclass(frozen=True)
class Trial:
    task: str
    strategy: str
    lr: float
    seconds: float
    seed: int
    optimizer: str = "sgd"
    batch: int = 32
    sd: float = 0.25


@dataclass(frozen=True)
class Score:
    """Means over the run, and the last accuracy. Accuracies are in percent."""

    accuracy: float
    final: float
    test_loss: float
    training_loss: float


def add_flags(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("--mnist", metavar="DIR", help="default: download it")
    parser.add_argument("--cifar10", metavar="PATH", help="default: download it")
    parser.add_argument("--tasks", nargs="+", default=["synthetic", "mnist", "cifar10"])
    parser.add_argument("--out", type=Path, default=Path(out), help="default: %(default)s")
    parser.add_argument("--jobs", type=int, default=machine.cores())


class ChunkRequest:
    def __init__(self, options: argparse.Namespace) -> None:
        os.environ.update(common.ONE_THREAD)
        from benchmarks.policies import data  # loads torch, which must see those variables

        for task in options.tasks:
            if folder := getattr(options, task, None):
                os.environ[data.variable(task)] = folder
            data.load(task)
        self._folder = options.out.absolute()
        self._processes = options.jobs
        self.score = cache(self._score)

    def run(self, trials: Iterable[Trial]) -> None:
        jobs = [self._job(trial) for trial in dict.fromkeys(trials)]
        run_trials(self._folder, jobs, View(), self._processes)

    def _score(self, trial: Trial) -> Score:
        """A run that diverged and was ended keeps its last value to the end."""
        run = read_run(self._job(trial).out)
        if not run.finished and "non-finite" not in (run.failure or ""):
            raise SystemExit(f"{run.path} failed: {run.failure}")
        accuracy = run.evaluations["accuracy"]
        return Score(
            100 * statistics.mean_over_run(accuracy, trial.seconds),
            100 * statistics.final_value(accuracy),
            statistics.mean_over_run(run.evaluations["test_loss"], trial.seconds),
            statistics.mean_over_run(run.training_loss, trial.seconds),
        )

    def _job(self, trial: Trial) -> Job:
        delays = [None] * (WORKERS - DELAYED) + [Delay.normal(0.0, trial.sd)] * DELAYED
        machines = [Machine(f"w{n}", GRADIENT_SECONDS, delay=d) for n, d in enumerate(delays)]
        most = math.ceil(WORKERS * trial.seconds / GRADIENT_SECONDS)
        flags = f"--optimizer {trial.optimizer} --lr {trial.lr:g} --batch-size {trial.batch}"
        setting = f"{trial.optimizer},lr={trial.lr:g},batch={trial.batch},sd={trial.sd:g}"
        strategy = trial.strategy.replace(":", ",")
        return Job(
            program="benchmarks.policies.train",
            is_module=True,
            arguments=[trial.task, *flags.split(), "--batches", str(most)],
            workers=WORKERS,
            strategy=trial.strategy,
            seed=trial.seed,
            out=str(self._folder / trial.task / setting / strategy / f"seed-{trial.seed}"),
            cluster=Cluster(tuple(machines)),
            simulated=True,
            duration=trial.seconds,
            evaluate_every=trial.seconds / (50 if trial.task == "synthetic" else 20),
        )


def interval(values: Iterable[float], style: str = "+.2f") -> str:
    found = statistics.mean_interval(values)
    return f"{found.mean:{style}} ± {found.margin:{style.lstrip('+')}}"
