"""Simulated runs on equal workers, which are kept in a folder."""

import argparse
import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import common
from paceline.cluster.description import Cluster, Machine
from paceline.codecs import Quantize, as_codec
from paceline.report.view import View
from paceline.sim.trials import run_trials
from paceline.strategies import as_strategy
from paceline.worker.job import Job

RATES = {
    "mnist": {"momentum": 0.025, "adamw": 0.003},
    "fashion": {"momentum": 0.025, "adamw": 0.003},
    "cifar10": {"momentum": 0.03, "adamw": 0.003},
    "text": {"adamw": 0.01},
}


@dataclass(frozen=True)
class Trial:
    task: str
    optimizer: str
    batch_size: int
    batches: int
    seed: int
    workers: int
    strategy: str
    codec: str

    @property
    def reference(self) -> "Trial":
        """`sync` computes the same on any number of workers."""
        return replace(self, workers=1, strategy="sync", codec="none")

    @property
    def refused(self) -> bool:
        codec = as_codec(self.codec)
        return bool(codec and codec._takes_momentum and self.optimizer != "momentum")


def job_of(trial: Trial, options: argparse.Namespace) -> Job:
    rate = RATES[trial.task][trial.optimizer] * options.rate_factor
    script = [trial.task, trial.optimizer, f"{rate:g}", trial.batch_size, trial.batches]
    arguments = [*map(str, script), options.schedule]
    every_option = repr((as_strategy(trial.strategy), as_codec(trial.codec)))
    digest = hashlib.sha256(every_option.encode()).hexdigest()[:8]
    method = f"{trial.strategy}+{trial.codec},{digest}".replace(":", ",")
    run = Path(",".join(arguments), method, f"{trial.workers}-workers,seed-{trial.seed}")
    return Job(
        program="benchmarks.defaults.train",
        is_module=True,
        arguments=arguments,
        workers=trial.workers,
        strategy=trial.strategy,
        compress=trial.codec,
        seed=trial.seed,
        out=str(options.out.absolute() / run),
        cluster=Cluster(tuple(Machine(f"w{n}", 0.1) for n in range(trial.workers))),
        simulated=True,
    )


def score(trial: Trial, options: argparse.Namespace) -> float | None:
    """None if the run has failed, as one that diverges does."""
    log = Path(job_of(trial, options).out or "", "logs", "worker-0.log")
    for line in log.read_text().splitlines() if log.exists() else ():
        if line.startswith(common.RESULT):
            scores = json.loads(line.removeprefix(common.RESULT))
            return scores["loss" if trial.task == "text" else "accuracy"]
    return None


def run(trials: list[Trial], options: argparse.Namespace) -> None:
    """The data is loaded and the codecs are compiled once, for all the forks."""
    os.environ.update(common.ONE_THREAD)
    from benchmarks.defaults import tasks  # loads torch, which must see those variables
    from benchmarks.policies.data import variable
    from paceline.codecs.kernels import compile_for

    for task in options.tasks:
        if path := getattr(options, task):
            os.environ[variable(task)] = path
        tasks.load(task)
    codecs = {as_codec(trial.codec) for trial in trials}
    for codec in filter(None, {Quantize(), *codecs}):  # which averaging in the background uses
        compile_for(codec)
    jobs = [job_of(trial, options) for trial in dict.fromkeys(trials)]
    run_trials(options.out.absolute(), jobs, View(), options.jobs)
