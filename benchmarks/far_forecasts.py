"""The planner's predictions on links with latency, against paced runs. It needs root.

The hosts, the script and the cells are those of `benchmarks.latency`. A cell is
HOSTS/MODEL/ROUND_TRIP_MS/MBIT. The planner is given its links as a cluster file would state them.
It also reads them from the log of each cell's first run, as `paceline plan --from` does.

With --published nothing is timed, and it needs no root. The predictions for `sync` are then held
against the grid in far_grid.csv.
"""

import argparse
import csv
import json
import math
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from benchmarks import common, far_hosts, latency, network
from benchmarks.latency import BATCH, LOCAL_STEPS, WIDTHS, WORK, Cell
from paceline.cluster.description import Cluster, Machine, NetworkLink
from paceline.cluster.topology import Topology
from paceline.report.records import read_run
from paceline.sim.planner.choosing import measure
from paceline.sim.planner.forecast import Setting, forecast
from paceline.sim.planner.observed import Observed
from paceline.sim.planner.profile import Choice, Profile
from paceline.strategies import LocalSGD, Sync
from paceline.worker.job import Job

CHOICES = {
    "sync": Choice("sync:balance=false"),
    "powersgd": Choice("sync:balance=false", "powersgd"),
    "server": Choice(str(Sync(via="server", balance=False))),
    "local-sgd": Choice(str(LocalSGD(steps=LOCAL_STEPS, balance=False))),
    "async": Choice("async:balance=false"),
    "streaming-diloco": Choice("streaming-diloco:balance=false"),
    "auto": Choice("auto:balance=false"),
}
CELLS = ["2/40kB/200/20", "2/4MB/80/100", "4/40kB/80/100"]
BACKGROUND = ("streaming-diloco", "auto")
SET_ASIDE = 1.02  # times one machine's speed, up to which `sync` has set the others aside

Errors = dict[str, list[float]]  # by what the links were taken from


def cell_of(text: str) -> Cell:
    hosts, model, rtt, mbit = text.split("/")
    if model not in WIDTHS:
        raise ValueError(text)
    return Cell(int(hosts), model, int(rtt), int(mbit))


def cluster_of(cell: Cell) -> Cluster:
    """A message crosses the links of both hosts, so each has a quarter of the round trip."""
    link = NetworkLink(cell.mbit * 1e6 / 8, cell.rtt / 4000)
    workers = [Machine(str(rank), link=link, host=str(rank)) for rank in range(cell.hosts)]
    return Cluster(tuple(workers), server_host="0")


@cache
def profile_of(model: str, hosts: int) -> Profile:
    order = {"name": latency.SYNC, "hosts": hosts, "width": WIDTHS[model], "batches": 100}
    arguments = ["train", json.dumps(order)]
    job = Job(program=latency.__name__, is_module=True, arguments=arguments, workers=hosts, seed=0)
    profile = measure(job, Cluster.equal(hosts), list(CHOICES.values()), usual=())
    return replace(profile, batches=None)  # the runs are timed within a pass


def predicted(
    cell: Cell, choice: Choice, spmd: bool = True, cluster: Cluster | None = None
) -> float:
    profile = replace(profile_of(cell.model, cell.hosts), spmd=spmd)
    option = next(option for option in profile.options if option.choice == choice)
    return forecast(Setting(profile, cluster or cluster_of(cell)), option).step


def paced(name: str, cell: Cell, hosts: dict[str, str], seconds: float, out: str) -> float:
    """Seconds for a batch, over whole rounds after a warm-up."""
    choice = CHOICES[name]
    round_ = {"local-sgd": LOCAL_STEPS * cell.hosts, "async": cell.hosts}.get(name, 1)
    round_ = 16 if name in BACKGROUND else round_  # for auto to have judged its first choice
    rounds = seconds / predicted(cell, choice) / round_
    warm = round_ * max(1 if name == "local-sgd" else 4, math.ceil(rounds / 3))
    timed = round_ * max(2 if name == "local-sgd" else 4, math.ceil(rounds))
    flags = ["--strategy", choice.strategy, "--compress", choice.codec or "none", "--out", out]
    workers = latency.stamps_of(
        latency.SYNC, cell, hosts, warm + timed + 3 * cell.hosts, flags=flags
    )
    stamps = [stamp for stamps in workers for stamp in stamps]
    (start, first), (end, last) = (
        min((at, steps) for steps, at in stamps if steps >= mark) for mark in (warm, warm + timed)
    )
    return (end - start) / (last - first)


def timed_rows(options: argparse.Namespace, errors: Errors) -> Iterator[list[object]]:
    for cell in options.cells:
        profile, observed = profile_of(cell.model, cell.hosts), None
        with (
            far_hosts.far_hosts(cell.hosts, cell.rtt, cell.mbit) as hosts,
            tempfile.TemporaryDirectory() as folder,
        ):
            for name in options.choices:
                step = paced(name, cell, hosts, options.seconds, out := f"{folder}/{name}")
                fitted = Observed(read_run(out)).fitted(profile)
                observed = observed or fitted
                yield [
                    *cell,
                    name,
                    f"{1000 * step:.0f}",
                    against(predicted(cell, CHOICES[name]), step, errors["a cluster file"]),
                    against(predicted(cell, CHOICES[name], True, observed), step, errors["a run"]),
                    Topology(fitted).wire(range(cell.hosts)),
                ]


def published() -> Iterator[tuple[Cell, bool, float, float]]:
    """Each cell, whether its script had its own loop, and the samples/s alone and under `sync`."""
    with Path(__file__).with_name("far_grid.csv").open() as file:
        for row in csv.DictReader(file):
            cell = cell_of("{hosts}/{model}/{rtt}/{mbit}".format(**row))
            yield cell, row["loop"] == "own", float(row["alone"]), float(row["sync"])


def published_rows(options: argparse.Namespace, errors: Errors) -> Iterator[list[object]]:
    """Where `sync` has set machines aside, all that can be checked is that they would slow it."""
    aside = agreed = 0
    for cell, spmd, alone, speed in published():
        if cell.model not in options.models:
            continue
        step = predicted(cell, CHOICES["sync"], spmd)
        if speed > SET_ASIDE * max(alone, 0.96 * BATCH / WORK):
            error = against(step, BATCH / speed, errors["a cluster file"])
            yield [*cell, "sync", f"{1000 * BATCH / speed:.0f}", error]
        else:
            aside += 1
            agreed += step * SET_ASIDE > profile_of(cell.model, cell.hosts).alone
    print(f"\nIn {aside} more, sync was level with one machine. No gain is predicted in {agreed}.")


def against(step: float, measured: float, errors: list[float]) -> str:
    errors.append(abs(error := step / measured - 1))
    return f"{1000 * step:.0f} ({error:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", type=cell_of, help=f"(default: {' '.join(CELLS)})")
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=list(CHOICES))
    parser.add_argument("--seconds", type=latency.positive, default=2, help="for each, about")
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--models", nargs="+", choices=WIDTHS, default=WIDTHS, help="of those")
    options = parser.parse_args()
    options.cells = options.cells or list(map(cell_of, CELLS))
    if not options.published:
        network.require_root()
    os.environ.update(common.ONE_THREAD)
    common.unwind_on_signals()
    common.describe_machine()
    errors: Errors = defaultdict(list)
    header = ["hosts", "model", "round trip, ms", "Mbit/s", "choice", "measured", "predicted"]
    common.table(
        "Milliseconds for a batch. Paced.",
        header + ["from the first run", "links read from this run"] * (not options.published),
        (published_rows if options.published else timed_rows)(options, errors),
    )
    for source, each in errors.items():
        print(
            f"From {source} the median error is {statistics.median(each):.1%} over {len(each)} "
            f"(target 15%), and the largest {max(each):.0%}."
        )


if __name__ == "__main__":
    main()
