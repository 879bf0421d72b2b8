"""The experiments of Vora, Joshi and Patel (2024), simulated, with our figures beside theirs.

Their lead over asynchronous SGD does not appear. At their rate async is stable on all three tasks,
so staleness costs it little, and waiting only costs smooth switch gradients. A network for which
that rate is too high for async might show the lead.
"""

import argparse
from dataclasses import dataclass, replace

from benchmarks import common
from benchmarks.policies import study
from benchmarks.policies.study import ChunkRequest, Trial, interval

RATE, SECONDS = 0.01, 100.0

ASSUMPTIONS = f"""\
The paper gives neither its networks nor the time that a gradient takes. We assume:
- {study.GRADIENT_SECONDS} s a gradient at every batch size, and links that take no time;
- {study.DELAYED} of {study.WORKERS} workers delayed, by a normal draw in seconds, clipped at 0;
- plain SGD, and the networks and the synthetic data of benchmarks/policies/data.py;
- K = 1 + floor(gradients received / step), a summed buffer, and contributors that wait;
- sync sums its {study.WORKERS} gradients too.
"""


@dataclass(frozen=True)
class Row:
    task: str
    step: int
    batch: int
    theirs: float | None
    sd: float = 0.25
    options: str = ""


def _synthetic(key: str, theirs: dict[float, float]) -> list[Row]:
    usual = Row("synthetic", 500, 32, None)
    return [replace(usual, theirs=figure, **{key: value}) for value, figure in theirs.items()]


def _images(task: str, *theirs: float) -> list[Row]:
    settings = [(300, 32), (300, 64), (500, 32), (500, 64)]
    return [Row(task, *setting, figure) for setting, figure in zip(settings, theirs, strict=True)]


ROWS = [
    *_images("mnist", 1.374, -0.516, 1.366, 1.291),
    *_images("cifar10", 4.849, 2.435, 3.468, 2.884),
    *_synthetic("batch", {8: 4.896, 16: 5.183, 32: 4.222, 64: 3.304, 128: 2.599}),
    *_synthetic("step", {100: 0.136, 300: 3.857, 500: 3.915, 700: 3.083, 1000: 2.967}),
    *_synthetic("sd", {0.25: 3.915, 0.5: 1.920, 0.75: 3.012, 1.0: 2.879, 1.25: 5.184}),
    # The other readings of what the paper leaves open.
    *[
        Row("synthetic", 500, 32, None, options=f",{option}")
        for option in ("buffer=mean", "count=updates", "wait=false")
    ],
]


def trials(row: Row, seed: int) -> tuple[Trial, Trial, Trial]:
    """Smooth switch, async and sync."""
    plain = Trial(row.task, "async:lr_scale=1", RATE, SECONDS, seed, batch=row.batch, sd=row.sd)
    return (
        replace(plain, strategy=f"smooth-switch:step={row.step},lr_scale=1{row.options}"),
        plain,
        replace(plain, strategy="sync:split=false", lr=RATE * study.WORKERS),  # it averages
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    study.add_flags(parser, "runs/replicate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--image-rounds", type=int, default=3)
    options = parser.parse_args()
    runs = ChunkRequest(options)
    rows = [row for row in ROWS if row.task in options.tasks]

    def seeds(row: Row) -> range:
        return range(1, 1 + (options.rounds if row.task == "synthetic" else options.image_rounds))

    every = [trial for row in rows for seed in seeds(row) for trial in trials(row, seed)]
    runs.run(sorted(every, key=lambda trial: trial.seed))

    def line(row: Row) -> list[object]:
        rounds = [[runs.score(trial) for trial in trials(row, seed)] for seed in seeds(row)]
        return [
            row.task,
            f"{row.step}{row.options.replace(',', ', ')}",
            row.batch,
            row.sd,
            "" if row.theirs is None else f"{row.theirs:+.2f}",
            interval(ours.accuracy - plain.accuracy for ours, plain, _ in rounds),
            interval((ours.test_loss - plain.test_loss for ours, plain, _ in rounds), "+.3f"),
            interval((a.training_loss - plain.training_loss for a, plain, _ in rounds), "+.3f"),
            interval((sync.accuracy - plain.accuracy for _, plain, sync in rounds), "+.1f"),
            f"{sum(plain.accuracy for _, plain, _ in rounds) / len(rounds):.1f}",
        ]

    print(ASSUMPTIONS)
    common.table(
        "Simulated. Means over the run, minus async's on the same seed, with 95% intervals.",
        [
            *["task", "step", "batch", "sd", "their accuracy", "our accuracy", "test loss"],
            *["training loss", "sync's accuracy", "async itself"],
        ],
        map(line, rows),
    )


if __name__ == "__main__":
    main()
