"""Four stages on far hosts, against `torch.distributed.pipelining`. Paced, and it needs root.

python -m benchmarks.parallel.far [--cells SECONDS,KB ...] [--rounds N] [--specs SPEC ...]

A cell says for how many seconds each stage computes on a batch of 64, and how many kB of float32
it hands on for each sample. Forward, the input's gradient and the weights' each take a third.
Pipelining gets the best of --schedules, each with the best of --counts micro-batches.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import common, far_hosts, latency, network
from benchmarks.parallel.transformer import Order, pipelined

HOSTS, LAYERS, BATCH, WARM = 4, 8, 64, 2
CELLS = ["2,16", "2,64", "2,128", "0.5,16"]
SPECS = ["", "ahead=0,micro_batches=16", "bits=16", "bits=8"]
# With the stages that a process holds.
SCHEDULES = {"GPipe": 1, "1F1B": 1, "InterleavedZeroBubble": 1}
SCHEDULES |= {"Interleaved1F1B": 2, "ZBVZeroBubble": 2}


class Paced(nn.Module):
    """The first layer makes the activations of a number, and the last makes a number of them."""

    def __init__(self, number: int, seconds: float, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 10)
        self.number, self.third = number, seconds / BATCH / 3

    def forward(self, x: Tensor) -> Tensor:
        start, seconds = time.monotonic(), self.third * len(x)
        x, weight = x.view_as(x), self.weight.view(-1)
        if torch.is_grad_enabled():
            # The first layer's input needs no gradient, and yet all stages are to take as long.
            for tensor in (x if x.requires_grad else weight, weight):
                tensor.register_hook(lambda _: time.sleep(seconds))
        y = x * weight
        time.sleep(max(0.0, start + seconds - time.monotonic()))
        return y.mean(1, keepdim=True) if self.number == LAYERS - 1 else y


def build(order: Order) -> tuple[nn.Sequential, DataLoader]:
    torch.manual_seed(0)
    seconds, width = order["seconds"] * HOSTS / LAYERS, round(order["kB"] * 250)
    model = nn.Sequential(*(Paced(number, seconds, width) for number in range(LAYERS)))
    x = torch.randn((WARM + order["steps"] + 1) * BATCH, 1)
    return model, DataLoader(TensorDataset(x, 3 * x), BATCH)


def _timed(batches: Iterable[Any], step: Callable[[Tensor, Tensor], float]) -> Order:
    """The last step is left out, since the run's end comes with it."""
    starts, loss = [], 0.0
    for x, y in batches:
        starts.append(time.monotonic())
        loss = step(x, y)
    return {"seconds": statistics.mean(b - a for a, b in pairwise(starts[WARM:])), "loss": loss}


def ours(order: Order) -> Order:
    import paceline

    model, loader = build(order)
    with paceline.join(model, torch.optim.AdamW(model.parameters())) as run:

        def step(x: Tensor, y: Tensor) -> float:
            run.step(loss := run.backward(x, y, loss_fn=mse_loss))
            return loss.item()

        return _timed(run.batches(loader), step)


def theirs(order: Order) -> Order:
    """Each schedule gets twice the micro-batches for as long as that helps. Gives the best."""
    store = dist.FileStore(f"{order['folder']}/store", HOSTS)
    dist.init_process_group("gloo", store=store, rank=order["rank"], world_size=HOSTS)
    trials = []
    for name, counts in order["ways"]:
        previous = math.inf
        for count in counts:
            model, loader = build(order)
            cut = range(0, LAYERS, LAYERS // HOSTS // SCHEDULES[name])[1:]
            found = _timed(loader, pipelined(model, name, list(cut), count, mse_loss))
            dist.all_reduce(both := torch.tensor([found["seconds"] / HOSTS, found["loss"]]))
            seconds, loss = both.tolist()
            trials.append({"seconds": seconds, "loss": loss, "way": [name, [count]]})
            if seconds > previous:
                break
            previous = seconds
    dist.destroy_process_group()
    return min(trials, key=lambda trial: trial["seconds"]) | {"trials": trials}


def contest(hosts: dict[str, str], order: Order) -> Order:
    with tempfile.TemporaryDirectory() as folder:
        latency.run_on(hosts, order | {"folder": folder, "module": __spec__.name})
        return json.loads(Path(folder, "result").read_text())


def row(hosts: dict[str, str], cell: str, options: argparse.Namespace) -> list[object]:
    seconds, size = map(float, cell.split(","))
    order = {"seconds": seconds, "kB": size, "steps": options.steps}
    contestants = {}
    for spec in options.specs:
        flags = ["--trust-network", "--parallel", f"pipeline:stages={HOSTS},{spec}"]
        own = order | {"name": latency.SYNC, "flags": flags}
        contestants[spec] = partial(contest, hosts, own)
    rival, way = order | {"name": "pipelining"}, None
    if not options.alone:
        way, *_ = ways = [[name, options.counts] for name in options.schedules]
        if len(ways) * len(options.counts) > 1:
            tuned = contest(hosts, rival | {"ways": ways, "steps": 1})
            tried = (f"{trial['way']} {trial['seconds']:.2f} s" for trial in tuned["trials"])
            print(f"Trials of pipelining at {cell}: {', '.join(tried)}", file=sys.stderr)
            way = tuned["way"]
        contestants["pipelining"] = partial(contest, hosts, rival | {"ways": [way]})
    results = common.in_turn(contestants, options.rounds)
    first = results[options.specs[0]]
    for name, runs in results.items():
        if not all(math.isclose(run["loss"], first[0]["loss"], rel_tol=1e-2) for run in runs):
            raise SystemExit(f"{name} ends with another loss: {runs} against {first}")
    times = {name: [run["seconds"] for run in runs] for name, runs in results.items()}
    busy = [common.spread((100 * seconds / t for t in own), ".0f") for own in times.values()]
    if way:
        busy[-1] += f", {way[0]} with {way[1][0]}"
        busy.append(common.ratios(times["pipelining"], times[options.specs[0]]))
    return [f"{seconds:g}", f"{size:g}", *busy]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", default=CELLS, metavar="SECONDS,KB")
    parser.add_argument("--specs", nargs="+", default=SPECS, help="options of paceline's pipeline")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=[*SCHEDULES])
    parser.add_argument("--counts", nargs="+", type=latency.positive, default=[4, 8, 16, 32, 64])
    parser.add_argument("--rounds", type=latency.positive, default=3)
    parser.add_argument("--steps", type=latency.positive, default=4, help="that are timed")
    parser.add_argument("--rtt", type=float, default=40, help="the round trip in ms")
    parser.add_argument("--mbit", type=float, default=100, help="each host's uplink")
    parser.add_argument("--alone", action="store_true", help="leave pipelining out")
    parser.add_argument("--own-tcp", action="store_true", help="this machine's, and not cubic")
    options = parser.parse_args()
    network.require_root()
    common.unwind_on_signals()
    common.describe_machine()
    rival = [] if options.alone else ["pipelining", "speed-up"]
    with far_hosts.far_hosts(HOSTS, options.rtt, options.mbit, cubic=not options.own_tcp) as hosts:
        common.table(
            f"{HOSTS} hosts, {options.rtt:g} ms and {options.mbit:g} Mbit/s. The percentage of a "
            "step for which each stage is busy. Paced.",
            ["seconds", "kB", *(spec or "default" for spec in options.specs), *rival],
            (row(hosts, cell, options) for cell in options.cells),
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train", text]:
            order = json.loads(text)
            result = theirs(order) if "rank" in order else ours(order)
            if not order.get("rank"):
                Path(order["folder"], "result").write_text(json.dumps(result))
        case _:
            main()
