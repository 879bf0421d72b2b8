"""REINFORCE against annealing, as searches for the placement of a general graph. Simulated.

python -m benchmarks.placement [--seeds N] [--trials N]

A figure is a search's step time over that of a live `cut=auto`, by the cost model, as a geometric
mean over seeds. The REINFORCE policy is a table of logits, not the paper's recurrent network. Its
settings are the best of seven on another seed, and annealing's were not tuned.
"""

import argparse
import time
from itertools import product
from random import Random
from statistics import geometric_mean

from paceline.cluster.description import NetworkLink
from paceline.parallel.placement.choose import choose
from paceline.parallel.placement.costs import Device, LayerCost, ModelProfile, Regime
from paceline.parallel.placement.prediction import predict
from paceline.parallel.placement.reinforce import reinforce
from paceline.parallel.placement.search import Landscape, anneal
from paceline.parallel.splits import Pipeline

MB = 10**6


class Sketch:
    """A graph whose layers have random times. Value 0 is its input."""

    def __init__(self, seed: int) -> None:
        self._random = Random(seed)
        self._layers: list[LayerCost] = []
        self._sizes = {0: MB // 2}

    def add(self, *inputs: int, size: float = 1.0, work: float = 1.0) -> int:
        value, seconds = len(self._sizes), work * self._random.lognormvariate(0, 0.5) / 100
        self._sizes[value] = saved = int(size * MB)
        name, weights = f"layer{value}", int(work * self._random.uniform(1, 8) * MB)
        cost = LayerCost(name, seconds, 2 * seconds, {name: weights}, saved, inputs, (value,))
        self._layers.append(cost)
        return value

    def profile(self, last: int) -> ModelProfile:
        output = self.add(last, size=0.01)
        return ModelProfile(tuple(self._layers), self._sizes, (0,), (output,))


def chain(net: Sketch) -> int:
    x = 0
    for _ in range(23):
        x = net.add(x)
    return x


def resnet(net: Sketch) -> int:
    x = net.add(0, size=2)
    for block in range(8):
        size = 2 / 2 ** (block // 2)
        x = net.add(x, net.add(net.add(x, size=size), size=size), size=size, work=0.05)
    return x


def inception(net: Sketch) -> int:
    x = net.add(0)
    for _ in range(3):
        ends = [net.add(net.add(x, size=0.25), size=0.25, work=2) for _ in range(4)]
        x = net.add(*ends, work=0.05)
    return x


def unet(net: Sketch) -> int:
    x, skips = 0, []
    for level in range(5):
        x = net.add(net.add(x, size=8 / 2**level), size=8 / 2**level)
        skips.append(x)
        x = net.add(x, size=2 / 2**level, work=0.05)
    for level in reversed(range(5)):
        x = net.add(net.add(x, skips[level], size=8 / 2**level), size=2 / 2**level)
    return x


def devices(seed: int) -> list[Device]:
    random = Random(seed)
    speeds, rates = random.sample([1, 1, 0.5, 0.33], 4), random.sample([10, 10, 2.5, 1], 4)
    return [
        Device(s, None, NetworkLink(r * 125e6, 2e-4)) for s, r in zip(speeds, rates, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    entries = list(product((False, True), (reinforce, anneal)))
    titles = [search.__name__ + " from the chain" * warm for warm, search in entries]
    print("Step time over that of the chain partitioner's placement: geometric mean over seeds.")
    print(f"| graph | micro-batches | {' | '.join(titles)} |")
    every: list[list[float]] = []
    spent = [0.0] * len(entries)
    for shape, micro_batches in product((chain, resnet, inception, unet), (1, 8)):
        rows = []
        for seed in range(options.seeds):
            net, regime = Sketch(seed), Regime(micro_batches=micro_batches)
            profile, group = net.profile(shape(net)), devices(seed)
            start = choose(profile, group, Pipeline(stages=len(group)), regime).placement
            base, row = predict(profile, group, start, regime).seconds, []
            for n, (warm, search) in enumerate(entries):
                landscape = Landscape(profile, group, regime, start if warm else None)
                began = time.process_time()
                found = search(landscape, options.trials, seed)
                spent[n] += time.process_time() - began
                assert found
                row.append(found.seconds / base)
            rows.append(row)
        every += rows
        print(f"| {shape.__name__} | {micro_batches} | {means(rows)} |", flush=True)
    print(f"| all | | {means(every)} |")
    print(f"| seconds a search | | {' | '.join(f'{s / len(every):.2f}' for s in spent)} |")
    for title, n in (("From nothing", 0), ("From the chain", 2)):
        wins = [sum(row[n + k] * 1.01 < row[n + 1 - k] for row in every) for k in (0, 1)]
        print(f"{title}, by over 1%: reinforce wins {wins[0]} of {len(every)}, anneal {wins[1]}.")


def means(rows: list[list[float]]) -> str:
    return " | ".join(f"{geometric_mean(column):.2f}" for column in zip(*rows, strict=True))


if __name__ == "__main__":
    main()
