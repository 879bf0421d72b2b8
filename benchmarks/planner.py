"""The planner's predictions against live runs of two workers.

A setting is MODEL/WORKERS/LINK. Between hosts, workers are in namespaces and the server is beside
the first. Computing and links are real. The slow worker and the delays are paced: a worker sleeps
before its piece. Each setting is planned afresh, and then its two leading choices, its best
exact one and a fixed panel are timed in turn, for a few seconds each after a warm-up.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import common, network
from paceline.cluster.description import Cluster, Delay, Machine, NetworkLink, Pace
from paceline.sim.planner import choosing
from paceline.sim.planner.forecast import Setting, best_exact, rank
from paceline.sim.planner.profile import Choice
from paceline.worker.job import Job

MODELS = {"cnn": "small_cnn", "mlp": "wide_mlp"}
LATE = Delay.normal(0.0, 0.1)
WORKERS = {"equal": ({}, {}), "slow": ({}, {"speed": 0.4}), "delays": ({"delay": LATE},) * 2}
LINKS = {"host": None, "1gbit": 125e6, "100mbit": 12.5e6}
EVERY = ["/".join(parts) for parts in itertools.product(MODELS, WORKERS, LINKS)]
# Each model meets each kind of workers and each link twice, and no pair of the two is left out.
USUAL = [name for number, name in enumerate(EVERY) if (number + number // 3 + number // 9) % 3]
PANEL = [Choice("sync"), Choice("sync", "powersgd"), Choice("async"), Choice("local-sgd")]
LONGEST_WARM_UP, PATIENCE = 3.0, 60.0  # seconds


def cluster_of(workers: str, link: str) -> Cluster:
    hosts = ("a", "b") if LINKS[link] else ("a", "a")
    machines = [
        Machine(str(rank), link=NetworkLink(LINKS[link]), host=host, **traits)
        for rank, (host, traits) in enumerate(zip(hosts, WORKERS[workers], strict=True))
    ]
    return Cluster(tuple(machines), server_host="a")


def job_for(model: str) -> Job:
    arguments = ["--train", model]
    return Job(program=__spec__.name, is_module=True, arguments=arguments, workers=2, seed=0)


@cache
def workload_of(model: str) -> Any:
    from benchmarks import workloads

    return workloads.build(MODELS[model])


def train(model: str, pace: Pace | None = None, watch: Any = None) -> None:
    from torch.nn.functional import cross_entropy

    import paceline

    workload, each = workload_of(model), 0.0
    with paceline.join(workload.model, workload.optimizer) as run:
        for x, y in run.batches(workload.loader(2000)):
            if pace:  # before backward, or its gradients would leave while it sleeps
                time.sleep(pace.busy(1.0, each * len(x)) - each * len(x))
            start = time.perf_counter()
            loss = run.backward(x, y, loss_fn=cross_entropy)
            each = (time.perf_counter() - start) / len(x)
            run.step(loss)
            if watch:
                watch(run.steps)


class Stopwatch:
    """On worker 0. It times from one change of the run's steps to a later one."""

    def __init__(self, warm: int, least: int, seconds: float, result: Connection) -> None:
        self._warm, self._least, self._seconds, self._result = warm, least, seconds, result
        self._first: float | None = None
        self._start: tuple[float, int] | None = None
        self._steps = 0

    def __call__(self, steps: int) -> None:
        if steps == self._steps:
            return
        now, self._steps = time.perf_counter(), steps
        self._first = self._first or now
        if not self._start:
            if steps >= self._warm or now > self._first + LONGEST_WARM_UP:
                self._start = now, steps
        elif now >= self._start[0] + self._seconds and steps >= self._start[1] + self._least:
            self._result.send((now - self._start[0]) / (steps - self._start[1]))


def live(name: str, choice: Choice, spaces: list[str] | None, seconds: float) -> float:
    """Seconds for a batch. The run is a fork of this process, and is killed once it has told."""
    from paceline.launcher import forked

    model, workers, link = name.split("/")
    reader, writer = multiprocessing.Pipe(duplex=False)
    settles = workers != "equal" and choice.strategy.startswith("sync")  # shares do, in 12 steps

    def work() -> None:
        if (rank := common.launched_address()) < 0:
            return train(model)
        if spaces:
            network.enter(spaces[rank])
        watch = Stopwatch(14 if settles else 3, 2, seconds, writer) if rank == 0 else None
        return train(model, Pace(cluster_of(workers, link).workers[rank], 1, rank), watch)

    def launch() -> None:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        if spaces:
            network.enter(spaces[0])
        listen = network.ADDRESSES[0] if spaces else "127.0.0.1"
        codec = "dgc:warmup=0" if choice.codec == "dgc" else choice.codec  # as it is predicted
        even = spaces and workers == "equal"
        strategy = common.with_every_worker(choice.strategy) if even else choice.strategy
        flags = {"strategy": strategy, "compress": codec, "listen": listen}
        forked.run(
            Job(program=name, is_module=True, arguments=[], workers=2, seed=0, **flags), work
        )

    process = multiprocessing.get_context("fork").Process(target=launch)
    process.start()
    writer.close()
    try:
        if not reader.poll(PATIENCE):
            raise EOFError
        return reader.recv()
    except EOFError:
        raise SystemExit(f"{choice} gave no time in {name}") from None
    finally:
        process.kill()
        process.join()
        reader.close()


def warm_up(models: set[str]) -> None:
    """What every fork would otherwise do for itself."""
    import torch._dynamo

    import paceline.api.joining
    from paceline.codecs import CODECS
    from paceline.codecs.kernels import compile_for

    del torch, paceline
    for kind in CODECS.values():
        compile_for(kind())
    for model in models:
        workload_of(model)


class Contest:
    def __init__(self, options: argparse.Namespace, links: dict[str, list[str]]) -> None:
        self._options, self._links = options, links
        self.errors: list[float] = []
        self.settings: list[list[object]] = []
        self.hits = 0

    def rows(self, name: str) -> Iterator[list[object]]:
        model, workers, link = name.split("/")
        cluster, start = cluster_of(workers, link), time.perf_counter()
        ranked = rank(Setting(choosing.measure(job_for(model), cluster, []), cluster))
        took = time.perf_counter() - start
        chosen = {*PANEL, *[each.choice for each in ranked[:2]], best_exact(ranked).choice}
        if wanted := self._options.choices:
            chosen = {each.choice for each in ranked if {str(each.choice), "all"} & set(wanted)}
        predicted = {each.choice: each.step for each in ranked if each.choice in chosen}
        where = self._links.get(link), self._options.seconds
        contestants = {str(choice): partial(live, name, choice, *where) for choice in predicted}
        rounds = common.in_turn(contestants, self._options.rounds)
        measured = {choice: statistics.median(rounds[str(choice)]) for choice in predicted}
        for choice, step in predicted.items():
            self.errors.append(abs(error := step / measured[choice] - 1))
            times = common.spread([1000 * seconds for seconds in rounds[str(choice)]], ".1f")
            yield [name, choice, f"{1000 * step:.1f}", times, f"{error:+.0%}"]
        first, best = next(iter(measured)), min(measured, key=measured.__getitem__)
        self.hits += measured[first] <= 1.1 * measured[best]
        error = statistics.median(self.errors[-len(measured) :])
        behind = f"{measured[first] / measured[best] - 1:.0%}"
        self.settings.append([name, f"{error:.0%}", first, best, behind, f"{took:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"of {', '.join(EVERY)}")
    parser.add_argument("--choices", nargs="+", help="time these, as in sync+fp16, or all")
    parser.add_argument("--seconds", type=float, default=2.5, help="for each (default: 2.5)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train)
    if unknown := set(options.settings) - set(EVERY):
        parser.error(f"there is no setting {min(unknown)}")
    names = options.settings or USUAL
    os.environ.update(common.ONE_THREAD)
    common.unwind_on_signals()
    common.describe_machine()
    warm_up({name.split("/")[0] for name in names})
    with ExitStack() as stack:
        rates = {name.split("/")[2] for name in names} - {"host"}
        contest = Contest(options, {r: stack.enter_context(network.two_hosts(r)) for r in rates})
        common.table(
            "Milliseconds for a loader batch. Live, with slow workers and delays paced.",
            ["setting", "choice", "predicted", "measured", "error"],
            itertools.chain.from_iterable(map(contest.rows, names)),
        )
    header = [
        "setting",
        "median error",
        "first choice",
        "best measured",
        "behind by",
        "planning, s",
    ]
    common.table("By setting.", header, contest.settings)
    print(
        f"Median error: {statistics.median(contest.errors):.1%} over {len(contest.errors)} runs "
        f"(target 15%). The first choice is within 10% of the best measured in {contest.hits} of "
        f"{len(names)} settings (target 10 of 12)."
    )
    return None


if __name__ == "__main__":
    main()
