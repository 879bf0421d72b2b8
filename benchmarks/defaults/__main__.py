"""Each strategy and codec at its defaults and the script's own rate, against `sync`. Simulated.

Workers are equal, and all methods train on the same samples. A cell is the final accuracy minus
that of `sync` on the same seed, in points, or for text the excess of the held-out loss. A star
marks one beyond 2 points or 5%. Runs are kept in --out, and one is made again only if its options,
defaults included, have changed. Empty that folder after any other change to a method.

The models are tiny, and a run is about one pass over the images. `sync` has not reached its plateau
on CIFAR-10 by then, which is hard on a method that takes fewer steps. Under a codec every worker
has a share of each batch, and a run has half as many batches of twice the size.
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks import common
from benchmarks.defaults.trials import RATES, Trial, job_of, run, score
from paceline.codecs import CODECS
from paceline.launcher import machine
from paceline.report.records import read_run
from paceline.strategies import STRATEGIES

POINTS, PERCENT = 2.0, 5.0
LEFT_OUT = ("sync", "lbfgs")  # the second makes one update an epoch, and has no rate


def trials_of(
    method: str, workers: int, task: str, optimizer: str, options: argparse.Namespace
) -> list[Trial]:
    """One for each seed. A codec under `sync` has half as many batches, each twice as large.

    It costs a backward pass for each worker in each step, and would take too long otherwise.
    """
    strategy, _, codec = method.partition("+")
    if strategy.partition(":")[0] in CODECS:
        strategy, codec = "sync", strategy
    larger = 2 if strategy == "sync" else 1
    shape = (16 if task == "text" else 32) * larger, options.batches // larger
    return [
        Trial(task, optimizer, *shape, seed, workers, strategy, codec or "none")
        for seed in range(1, 1 + options.seeds)
    ]


def gap(trials: list[Trial], options: argparse.Namespace) -> str:
    if trials[0].refused:
        return "refused"
    pairs = [(score(trial, options), score(trial.reference, options)) for trial in trials]
    if any(None in pair for pair in pairs):
        return "failed*"
    if trials[0].task == "text":
        excess = fmean(100 * (ours / plain - 1) for ours, plain in pairs)
        return f"{excess:+.1f}%{'' if excess <= PERCENT else '*'}"
    points = fmean(ours - plain for ours, plain in pairs)
    return f"{points:+.1f}{'' if points >= -POINTS else '*'}"


def saving(trials: list[Trial], options: argparse.Namespace) -> str:
    """The least and the most times fewer bytes than the ring sends without a codec."""
    ratios = []
    for trial in trials:
        if trial.codec != "none" and trial.strategy == "sync" and score(trial, options):
            folder = Path(job_of(trial, options).out or "")
            dense = (folder / "model.safetensors").stat().st_size * 2 * (1 - 1 / trial.workers)
            ratios.append(dense / read_run(folder).committed.sent.mean())
    return f"{min(ratios):.3g} to {max(ratios):.3g}" if ratios and trials[0].workers > 1 else ""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    every = [name for name in [*STRATEGIES, *CODECS] if name not in LEFT_OUT]
    parser.add_argument("methods", nargs="*", default=every, help="STRATEGY, CODEC, or both with +")
    parser.add_argument("--tasks", nargs="+", choices=RATES, default=list(RATES))
    for task in ("mnist", "fashion", "cifar10"):
        parser.add_argument(f"--{task}", metavar="PATH", help="default: download it")
    parser.add_argument("--text", metavar="FILE", help="plain or .xz; the task text needs it")
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--batches", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rate-factor", type=float, default=1.0, help="on every script's rate")
    parser.add_argument("--schedule", choices=("decay", "constant"), default="decay")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    parser.add_argument("--jobs", type=int, default=machine.cores())
    options = parser.parse_args()
    if "text" in options.tasks and not options.text:
        parser.error("the task text needs --text FILE. Pass that, or leave it out of --tasks")
    return options


def main() -> None:
    options = parse_options()
    columns = [(task, optimizer) for task in options.tasks for optimizer in RATES[task]]
    rows = {
        (method, workers): [trials_of(method, workers, *column, options) for column in columns]
        for method in options.methods
        for workers in options.workers
    }
    trials = [trial for cells in rows.values() for cell in cells for trial in cell]
    wanted = [each for trial in trials if not trial.refused for each in (trial.reference, trial)]
    run(wanted, options)

    lines = {}
    for (method, workers), cells in rows.items():
        plain = [[score(trial.reference, options) for trial in cell] for cell in cells]
        means = ["" if None in scores else f"{fmean(scores):.4g}" for scores in plain]
        batches = cells[0][0].batches
        lines[batches] = [f"`sync` itself, {batches} batches", "", *means, ""]
        saved = saving([cell[0] for cell in cells if not cell[0].refused], options)
        lines[method, workers] = [f"`{method}`", workers, *[gap(c, options) for c in cells], saved]
    header = ["Method", "Workers", *map(", ".join, columns), "Times fewer bytes"]
    common.table("Simulated. Gaps to sync.", header, lines.values())


if __name__ == "__main__":
    main()
