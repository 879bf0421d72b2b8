"""Simulated samples/s and staleness against paced live runs of the same script and cluster.

Links take no time here. Their model is tested only against closed forms.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import common
from paceline.report.records import RunRecord, read_run

STRATEGIES = ("sync", "async", "ssp", "smooth-switch")
CLUSTER = """
[[workers]]
count = {half}
compute = "100ms"

[[workers]]
count = {half}
compute = "100ms"
delay = {{ distribution = "normal", mean = 0, sd = "100ms" }}
"""


def run(command: str, cluster: Path, strategy: str, options: argparse.Namespace) -> RunRecord:
    out = cluster.with_name(f"{cluster.stem}-{strategy}-{command}")
    flags = ["--cluster", cluster, "--strategy", strategy, "--seed", options.seed, "--out", out]
    recipe = ["-m", "paceline.recipes.synthetic", "--epochs", options.epochs]
    common.results_of(common.start(["-m", "paceline", command, *flags, *recipe]))
    return read_run(out)


def rows(folder: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    for workers in (4, 8):
        cluster = folder / f"{workers}.toml"
        cluster.write_text(CLUSTER.format(half=workers // 2))
        for strategy in STRATEGIES:
            row: list[object] = [workers, strategy]
            runs = [run(command, cluster, strategy, options) for command in ("run", "simulate")]
            for figure, style in (("samples_per_second", ",.0f"), ("mean_staleness", ".2f")):
                paced, simulated = (getattr(record, figure) for record in runs)
                error = f"{simulated / paced - 1:+.1%}" if paced else f"{simulated:+g}"
                row += [format(paced, style), format(simulated, style), error]
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    common.describe_machine()
    header = ["workers", "strategy", "samples/s, paced", "simulated", "error"]
    with tempfile.TemporaryDirectory() as folder:
        common.table(
            "The synthetic recipe: 100 ms a batch, and half the workers delayed by N(0, 100 ms).",
            [*header, "staleness, paced", "simulated", "error"],
            rows(Path(folder), options),
        )


if __name__ == "__main__":
    main()
