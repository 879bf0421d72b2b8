"""`auto` against the best fixed choice in time to a loss, over the cells of `benchmarks.latency`.

Simulated. What a method learns does not depend on the link, so the batches that it needs are found
once for each number of workers, with real gradients on the small model of text. A cell multiplies
them by the time of a batch with its own bytes and link, from the planner's model of the exchange.

All fixed choices are tried on one seed. Each cell's best and `auto` are then run on other seeds.

The fixed choices are one machine, `sync`, `delayed` and `streaming-diloco`. Codecs under `sync` are
not among them. The last exchange is charged, and `auto`'s timing of the links is not. A figure can
move by about 10 points between seeds, so a cell's pick can lose to `auto`.
"""

import argparse
import itertools
import math
from functools import cache, partial
from pathlib import Path
from statistics import median

from benchmarks import common, far_forecasts, latency
from benchmarks.defaults.trials import Trial, run, score
from benchmarks.latency import LAYERS, WIDTHS, WORK, Cell
from paceline.cluster.topology import Topology
from paceline.comm.virtual.background_network import BackgroundNetwork
from paceline.coordinator.exchange_time import Traffic, allreduce_time, fragment_time
from paceline.strategies import Auto, as_strategy
from paceline.strategies.auto import AVERAGING, flags_for
from paceline.strategies.background import AveragingPlan, Timings, encoded_bytes

ALONE, SYNC = "one machine", "sync"
FIXED = [ALONE, SYNC, *[f"delayed:delay={delay},bits=4" for delay in (1, 2, 4, 8)]] + [
    f"streaming-diloco:steps={steps},delay={delay},bits=2"
    for steps, delay in itertools.product((4, 8, 16, 32, 64), (1, 2, 4, 8))
    if delay < steps
]
ROWS, JUDGED = 32, 100
BACKWARD = 0.5  # of a step, during which the gradients of `sync` are already leaving
TARGET = 0.15


class Times:
    """Of a cell's workers, which are equal."""

    def __init__(self, cell: Cell) -> None:
        self._workers, self._hosts = range(cell.hosts), [1] * cell.hosts
        self._topology = Topology(far_forecasts.cluster_of(cell))
        self._wire = self._topology.wire(self._workers)
        self._entries, self._share = LAYERS * WIDTHS[cell.model] ** 2, WORK / cell.hosts

    def chosen(self) -> str:
        """By `auto`, once it has timed the links and then some batches."""
        network = BackgroundNetwork(self._topology, Auto(), self._entries, 4 * self._entries)
        network.begin(self._workers, self._share)
        for _ in range(JUDGED):
            work, step = self._batch(network.chooser.plan)
            network.chooser.observe([Timings([work], [step - work])], network._load)
        return flags_for(network.chooser.plan).removeprefix("--strategy ")

    def seconds(self, method: str, batches: float) -> float:
        if method in (ALONE, SYNC):
            return batches * (WORK if method == ALONE else self._batch(None)[1])
        plan = as_strategy(method)._chooser().plan
        last = fragment_time(encoded_bytes(self._entries, plan.bits), self._hosts, self._wire)
        return batches * self._batch(plan)[1] + last.seconds + AVERAGING * self._entries

    def _batch(self, plan: AveragingPlan | None) -> tuple[float, float]:
        """A worker's seconds without its wait, and with it."""
        hosts, wire, share = self._hosts, self._wire, self._share
        if plan is None:
            exchange = allreduce_time(Traffic(4 * self._entries), hosts, wire, "spmd")
            return share, share + exchange.seconds - min(exchange.early, BACKWARD * share)
        fragment = fragment_time(encoded_bytes(self._entries, plan.bits) // plan.steps, hosts, wire)
        work = share + AVERAGING * self._entries / plan.steps
        late = (work + fragment.seconds) / (1 + plan.delay)
        return work, max(work, late, fragment.sent / wire.bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="plain or .xz")
    parser.add_argument("--batches", type=latency.positive, default=300, help="of one machine")
    parser.add_argument("--seeds", type=latency.positive, default=1, help="beside the first")
    parser.add_argument("--rate-factor", type=float, default=3.0, help="on the script's rate")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    parser.set_defaults(tasks=["text"], schedule="decay", jobs=1)
    options = parser.parse_args()

    @cache
    def loss(method: str, workers: int, seed: int, batches: int = options.batches) -> float:
        trial = Trial("text", "adamw", ROWS, batches, seed, workers, method, "none")
        run([trial], options)
        return score(trial, options) or math.inf

    def time(cell: Cell, seeds: range, method: str) -> float:
        """A gap is made up as one machine's loss falls with the logarithm of its run's length."""
        if method in (ALONE, SYNC):
            return Times(cell).seconds(method, options.batches)
        gap = sum(loss(method, cell.hosts, seed) - loss(SYNC, 1, seed) for seed in seeds)
        gain = sum(loss(SYNC, 1, s, options.batches // 2) - loss(SYNC, 1, s) for s in seeds)
        return Times(cell).seconds(method, options.batches * 2 ** (gap / gain))

    rows, behind = [], []
    for cell in itertools.starmap(Cell, itertools.product(*latency.GRID)):
        if latency.step_seconds(latency.SYNC, cell) <= latency.LONGEST_STEP:
            methods = Times(cell).chosen(), min(FIXED, key=partial(time, cell, range(1, 2)))
            ours, best = (time(cell, range(2, 2 + options.seeds), each) for each in methods)
            behind.append(ours / best - 1)
            rows.append([*cell, *methods, f"{ours:.1f}", f"{best:.1f}", f"{behind[-1]:+.0%}"])
    header = ["hosts", "model", "round trip, ms", "Mbit/s", "auto", "the best fixed choice"]
    common.table("Simulated.", [*header, "auto, s", "the best, s", "auto is behind by"], rows)
    print(
        f"auto is within {TARGET:.0%} in {sum(each <= TARGET for each in behind)} of {len(behind)} "
        f"cells. The median is {median(behind):+.0%}, and the worst {max(behind):+.0%}."
    )


if __name__ == "__main__":
    main()
