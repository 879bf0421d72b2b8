"""What the simulator adds to a script's own compute, and what a contribution costs the core.

The simulated loop writes its event log, and is held against plain PyTorch on the same pieces.
Evaluation is left out, since the script alone would not call it.
"""

import argparse
import heapq
import io
import math
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import paceline
from benchmarks import common
from benchmarks.policies import data
from paceline import cli
from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.recipes import mnist, training
from paceline.recipes.data.samples import Samples
from paceline.recipes.training import Options
from paceline.state.layout import keep_freed_memory
from paceline.strategies import as_strategy

SERVER = m.server_address(0)
CLUSTER = """
[[workers]]
count = {count}
compute = "100ms"
delay = {{ distribution = "exponential", mean = "20ms" }}
"""
SCRIPT = """
from benchmarks.policies import overhead
overhead.training.train(overhead.mnist.build_model, *overhead.subset({batches}), overhead.OPTIONS)
"""
PIECES_SCRIPT = """
from benchmarks.policies import overhead
overhead.in_pieces({batches})
"""
OPTIONS = Options(1, mnist.DEFAULTS.batch_size, mnist.DEFAULTS.lr, mnist.DEFAULTS.momentum)


def subset(batches: int) -> tuple[Samples, Samples]:
    """So many batches of MNIST, and a test set too small to count: only the loop is timed."""
    whole = data.load("mnist")[0]
    first, second = (
        Samples(whole.inputs[:n].numpy(), whole.labels[:n].numpy(), mean=whole.mean, std=whole.std)
        for n in (batches * OPTIONS.batch_size, 1)
    )
    return first, second


def plain(batches: int, pieces: int) -> None:
    """The recipe's loop without paceline, each batch in as many pieces as the strategy makes."""
    train_set, model = subset(batches)[0], mnist.build_model()
    optimizer = torch.optim.SGD(model.parameters(), OPTIONS.lr, OPTIONS.momentum)
    scheduler = training.warmup_then_decay(optimizer, batches)
    for x, y in train_set.loader(OPTIONS.batch_size):
        for inputs, labels in zip(x.tensor_split(pieces), y.tensor_split(pieces), strict=True):
            (F.nll_loss(model(inputs), labels) / pieces).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def in_pieces(batches: int) -> None:
    """The same loop with `run.step`, under which the body runs for each worker's piece."""
    train_set, model = subset(batches)[0], mnist.build_model()
    optimizer = torch.optim.SGD(model.parameters(), OPTIONS.lr, OPTIONS.momentum)
    scheduler = training.warmup_then_decay(optimizer, batches)
    with paceline.join(model, optimizer, batch_scheduler=scheduler) as run:
        for x, y in run.batches(train_set.loader(OPTIONS.batch_size)):
            run.step(run.backward(x, y, loss_fn=F.nll_loss))


def simulate(folder: Path, workers: int, strategy: str, *script: str) -> None:
    (folder / "cluster.toml").write_text(CLUSTER.format(count=workers))
    flags = ["--cluster", str(folder / "cluster.toml"), "--strategy", strategy]
    flags += ["--out", tempfile.mkdtemp(dir=folder)]
    with redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
        if cli.main(["simulate", *flags, *script]):
            raise SystemExit(said.getvalue())


def timed(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def loop_row(folder: Path, strategy: str, rounds: int, pieces: int = 1) -> list[object]:
    batches, script = (300, SCRIPT) if pieces == 1 else (40, PIECES_SCRIPT)
    (folder / "script.py").write_text(script.format(batches=batches))
    contestants = {
        "plain": partial(timed, partial(plain, batches, pieces)),
        "simulated": partial(timed, partial(simulate, folder, 25, strategy, f"{folder}/script.py")),
    }
    seconds = common.in_turn(contestants, rounds)
    each = common.median([1000 * value / batches for value in seconds["plain"]])
    return [
        strategy + ", run.step" * (pieces > 1),
        each,
        common.ratios(seconds["simulated"], seconds["plain"]),
    ]


def coordinator_cost(spec: str, workers: int, contributions: int = 20_000) -> float:
    """Microseconds in the coordinator for each contribution of one pass, its meeting included."""
    strategy = as_strategy(spec)._resolved(0.01)
    core, spent, delays = Coordinator(workers, 1, math.inf), 0.0, random.Random(0)
    agenda: list[tuple[float, int, m.Span]] = []

    def tell(sender: int, message: m.Message, now: float = 0.0) -> None:
        nonlocal spent
        start = time.perf_counter()
        core.receive(sender, message, now)
        spent += time.perf_counter() - start
        core.out.take_events()
        for _, said in core.out.take_messages():
            if isinstance(said, m.Release) and said.grant.span:
                done = now + 1 + delays.expovariate(5)
                heapq.heappush(agenda, (done, said.worker, said.grant.span))

    settings = m.Settings(strategy.name, strategy._options(), "server")
    for said in (m.Hello(0, {}, settings, m.Site("")), m.Arrive("join", {})):
        for address in (*range(workers), SERVER):
            tell(address, said)
    spent, count = 0.0, 0
    sizes = [16 * workers] * (contributions // workers) if spec == "sync" else [32] * contributions
    for worker in range(workers):
        tell(worker, m.Arrive("pass", {}, plan=m.Plan(sizes, 0, [len(sizes)])))
    while agenda:
        now, worker, span = heapq.heappop(agenda)
        made = m.Contribution(worker, span.size, span.size, 1.0, [0], {"loss": 1.0}, busy=1.0)
        tell(SERVER, made, now)
        count += 1
    return 1e6 * spent / count


def core_row(strategy: str, rounds: int) -> list[object]:
    cost = common.in_turn({n: partial(coordinator_cost, strategy, n) for n in (10, 1000)}, rounds)
    medians = [common.median(cost[n]) for n in (10, 1000)]
    return [strategy, *medians, common.ratios(cost[1000], cost[10])]


def main() -> None:
    keep_freed_memory()  # as join does, so that the plain loop has it from the start
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", metavar="DIR", help="default: download it")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.mnist:
        os.environ[data.variable("mnist")] = options.mnist
    torch.set_num_threads(1)
    common.describe_machine()
    plain(5, 1)  # loads the data, and the rest of torch
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common.table(
            "The MNIST recipe's loop, 25 workers, with the event log.",
            ["strategy", "plain, ms a batch", "simulated / plain"],
            [loop_row(folder, s, options.rounds) for s in ("async", "ssp", "adaptive", "sync")]
            + [loop_row(folder, "sync", options.rounds, pieces=25)],
        )
        recipe = ("-m", "paceline.recipes.synthetic")
        common.table(
            "The synthetic recipe with 1,000 workers.",
            ["strategy", "seconds to simulate"],
            (
                [strategy, f"{timed(partial(simulate, folder, 1000, strategy, *recipe)):.1f}"]
                for strategy in ("adaptive", "backup", "ssp")
            ),
        )
    names = ("sync", "async", "smooth-switch", "adaptive", "backup", "ssp", "softsync", "downpour")
    common.table(
        "The coordinator's microseconds for a contribution.",
        ["strategy", "10 workers", "1,000 workers", "ratio"],
        (core_row(strategy, options.rounds) for strategy in names),
    )


if __name__ == "__main__":
    main()
