"""`adaptive` against sync, async and a tuned smooth switch, each after the same search.

The search climbs a grid of rates, three apart, on one seed, until both neighbours of the best are
worse. Smooth switch climbs a grid of periods as well. The winners are then run on other seeds.
With --own-rate nothing is searched: all have the script's one rate, which no strategy scales.

The grid is coarse, so a rival may do better between its points. The rivals run without look-ahead
and with `lr_scale=1`. In the probe that chose the rule, AdaSync hardly moved K, the gradient noise
scale and inner products of single gradients raised it too early, and most of the gain came from the
factor for delay.
"""

import argparse
from dataclasses import dataclass, field
from statistics import fmean

from benchmarks import common
from benchmarks.policies import study
from benchmarks.policies.study import ChunkRequest, Trial, interval

SECONDS = {"synthetic": 50.0, "mnist": 25.0, "cifar10": 50.0}
SEARCH_SEED, FIRST_SEED = 100, 101  # the rule was developed on seeds below 10
OPTIMIZERS = ("sgd", "momentum", "adamw")

# Where each climb starts, as places on the grid, for each optimizer. They only save time.
STARTS = {
    "sync:split=false": (-1, -2, -4),
    "async": (-4, -6, -7),
    "smooth-switch": (-3, -5, -6),
    "adaptive": (-2, -4, -5),
}
FIRST_PERIOD = 5
OWN_RATES = {"sgd": 0.1, "momentum": 0.01, "adamw": 0.001}  # usual ones for a single process

Place = tuple[int, int]  # of the rate and of the period


def on_grid(place: int) -> float:
    """..., 0.03, 0.1, 0.3, 1, 3, ..., with 1 at place 0."""
    return float(f"{3 if place % 2 else 1}e{place // 2}")


def unscaled(strategy: str) -> str:
    """With this, every update has the rate that the script gives."""
    return strategy + ":lr_scale=1" * (strategy in ("async", "smooth-switch"))


@dataclass
class Climb:
    task: str
    optimizer: str
    strategy: str
    best: Place = field(init=False)

    def __post_init__(self) -> None:
        easier = 1 if self.task == "synthetic" else 0
        rate = STARTS[self.strategy][OPTIMIZERS.index(self.optimizer)] + easier
        self.best = rate, FIRST_PERIOD

    def trial(self, place: Place, seed: int) -> Trial:
        period = f",step={on_grid(place[1]):g}" if self.strategy == "smooth-switch" else ""
        strategy, rate = unscaled(self.strategy) + period, on_grid(place[0])
        return Trial(self.task, strategy, rate, SECONDS[self.task], seed, self.optimizer)

    def around(self) -> dict[Place, Trial]:
        rate, period = self.best
        places = [self.best, (rate - 1, period), (rate + 1, period)]
        if self.strategy == "smooth-switch":
            places += [(rate, period - 1), (rate, period + 1)]
        return {place: self.trial(place, SEARCH_SEED) for place in places}

    def moved(self, runs: ChunkRequest) -> bool:
        scores = {place: runs.score(trial).accuracy for place, trial in self.around().items()}
        before, self.best = self.best, max(scores, key=scores.__getitem__)
        return self.best != before


def rows(runs: ChunkRequest, task: str, optimizers: list[str], seeds: range) -> list[list[object]]:
    climbs = {o: [Climb(task, o, strategy) for strategy in STARTS] for o in optimizers}
    climbing = every = [climb for group in climbs.values() for climb in group]
    while climbing:
        runs.run(trial for climb in climbing for trial in climb.around().values())
        climbing = [climb for climb in climbing if climb.moved(runs)]
    runs.run(climb.trial(climb.best, seed) for seed in seeds for climb in every)

    table = []
    for optimizer, group in climbs.items():
        means = [[runs.score(c.trial(c.best, seed)).accuracy for seed in seeds] for c in group]
        cells = []
        for climb, values in zip(group, means, strict=True):
            trial = climb.trial(climb.best, 0)
            setting = ", ".join([f"{trial.lr:g}", *trial.strategy.split("step=")[1:]])
            cells.append(f"{sum(values) / len(values):.1f} ({setting})")
        *others, ours = means
        leads = [
            interval(a - b for a, b in zip(ours, other, strict=True))
            for other in (others[1], max(others, key=sum))
        ]
        table.append([task, optimizer, *cells, *leads])
    return table


def own_rate_rows(
    runs: ChunkRequest, task: str, optimizers: list[str], seeds: range
) -> list[list[object]]:
    table = []
    for optimizer in optimizers:
        rate = OWN_RATES[optimizer]
        cells = [
            [Trial(task, strategy, rate, SECONDS[task], seed, optimizer) for seed in seeds]
            for strategy in map(unscaled, STARTS)
        ]
        runs.run(trial for cell in cells for trial in cell)
        scores = [[runs.score(trial) for trial in cell] for cell in cells]
        means = [
            f"{fmean(s.accuracy for s in cell):.1f} ({fmean(s.final for s in cell):.1f})"
            for cell in scores
        ]
        table.append([task, f"{optimizer}, {rate:g}", *means])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    study.add_flags(parser, "runs/adaptive")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--own-rate", action="store_true")
    options = parser.parse_args()
    runs, seeds = ChunkRequest(options), range(FIRST_SEED, FIRST_SEED + options.seeds)
    if options.own_rate:
        common.table(
            "Simulated. Mean test accuracy over the run, and the final one.",
            ["task", "optimizer and rate", *STARTS],
            [
                r
                for task in options.tasks
                for r in own_rate_rows(runs, task, options.optimizers, seeds)
            ],
        )
        return
    common.table(
        "Simulated. Mean test accuracy over the run, with the rate and period chosen.",
        ["task", "optimizer", *STARTS, "lead over async", "over the best other"],
        [row for task in options.tasks for row in rows(runs, task, options.optimizers, seeds)],
    )


if __name__ == "__main__":
    main()
