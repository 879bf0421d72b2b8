"""Samples a second on links with latency, with one worker on each host. It needs root.

The work is paced: a batch of 64 takes 100 ms, mostly asleep, and a part of a batch takes its share.
Start-up and a warm-up are off the clock. DDP is shown with the better of its bucket sizes.

`sync` is the default, which is encrypted, and sets a machine aside if its link costs too much. That
happens during the warm-up, and the last column has what it cost. `every-worker` keeps them all.

With no options it runs four cells. Any of --hosts, --models, --rtt and --mbit asks for a grid
instead, in which the others are 2 hosts, 40kB, 80 ms and 100 Mbit/s, or with --all every value.

The models have four layers, so that sending can overlap backward. Their loss is a stand-in, so they
run with `per_worker=True`. The limits on TCP's buffers are raised for everyone, unless
--stock-buffers is given. No link loses packets. far_grid.csv has the published results of the grid,
from `--all --contestants alone ddp trusted`.
"""

import argparse
import ctypes
import functools
import gc
import itertools
import json
import math
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common, far_hosts, network

BATCH, WORK, LAYERS = 64, 0.1, 4
WIDTHS = {"40kB": 50, "4MB": 500, "100MB": 2500}
LONGEST_STEP, PATIENCE = 10.0, 900.0  # These are seconds, for a step and for a whole run.
LOCAL_STEPS, POWERSGD_RANK = 16, 4  # These are paceline's defaults.
ALONE, DDP, SYNC, TRUSTED, EVERY = "alone", "ddp", "sync", "trusted", "every-worker"
AUTO = "auto"
FLAGS = {
    SYNC: [],
    TRUSTED: ["--trust-network"],
    EVERY: ["--trust-network", "--strategy", "sync:balance=false"],
    "server": ["--strategy", "sync:via=server,balance=false"],
    "powersgd": ["--compress", "powersgd", "--strategy", "sync:balance=false"],
    "local-sgd": ["--strategy", "local-sgd"],
    AUTO: ["--strategy", "auto"],
}
DECIDING = 36  # These are batches, by the end of which `sync` has judged the link.
KILL_AT = 20  # The victim dies when it is handed this piece.
CONTESTANTS = [ALONE, DDP, *FLAGS]
_PR_SET_PDEATHSIG = 1


class Cell(NamedTuple):
    hosts: int = 2
    model: str = "40kB"
    rtt: int = 80
    mbit: int = 100


GRID = ([2, 4], list(WIDTHS), [1, 20, 80, 200], [20, 100, 1000])
DEFAULT = [Cell(rtt=1), Cell(), Cell(rtt=200), Cell(model="4MB")]


def build(width: int) -> Any:
    """Make a model whose time is spread over its layers, so that sending can overlap backward."""
    import torch

    def rest(until: float) -> None:
        time.sleep(max(0.0, until - time.monotonic()))

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Any, weight: Any, seconds: float) -> Any:
            until = time.monotonic() + seconds / 3
            context.save_for_backward(x, weight)
            context.seconds = seconds
            y = x @ weight
            rest(until)
            return y

        @staticmethod
        def backward(context: Any, error: Any) -> tuple[Any, Any, None]:
            until = time.monotonic() + context.seconds * 2 / 3
            x, weight = context.saved_tensors
            gradients = error @ weight.T, x.T @ error, None
            rest(until)
            return gradients

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            weights = (torch.randn(width, width) / width**0.5 for _ in range(LAYERS))
            self.weights = torch.nn.ParameterList(weights)
            self.rows = torch.randn(4, width)  # So few rows keep the real arithmetic cheap.

        def forward(self, samples: Any) -> Any:
            x = self.rows + samples.mean()
            for weight in self.weights:
                x = Layer.apply(x, weight, WORK / LAYERS * len(samples) / BATCH)
            return x.square().mean()

    torch.manual_seed(0)
    return Model()


def train(order: dict[str, Any]) -> None:
    """Note the batches committed so far, and the time, whenever this worker is handed samples."""
    gc.disable()  # Torch loads and exits sooner if the collector leaves its objects alone.
    import torch
    import torch.distributed as dist

    model = build(order["width"])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    share = BATCH // order["hosts"] if order["name"] == DDP else BATCH
    loader = torch.utils.data.DataLoader(torch.randn(order["batches"] * share), share)
    gc.freeze()
    gc.enable()
    stamps = []
    if order["name"] in FLAGS:
        import paceline

        with paceline.join(model, optimizer) as run:
            for samples in run.batches(loader, per_worker=True):  # as under DDP
                stamps.append((run.steps, time.monotonic()))
                if (
                    os.environ.get("PACELINE_HOST", "") == order.get("victim")
                    and len(stamps) == KILL_AT
                ):
                    Path(order["stamps"]).write_text(json.dumps(stamps) + "\n")
                    os.kill(os.getpid(), signal.SIGKILL)
                model(samples).backward()
                optimizer.step()
                optimizer.zero_grad()
    else:
        if order["name"] == DDP:
            store = dist.FileStore(order["store"], order["hosts"])
            dist.init_process_group(
                "gloo", store=store, rank=order["rank"], world_size=order["hosts"]
            )
            model = torch.nn.parallel.DistributedDataParallel(
                model,
                bucket_cap_mb=order["bucket"],
                gradient_as_bucket_view=True,
                static_graph=True,
                init_sync=False,
            )
        for steps, samples in enumerate(loader):
            stamps.append((steps, time.monotonic()))
            model(samples).backward()
            optimizer.step()
            optimizer.zero_grad()
        if order["name"] == DDP:
            dist.barrier()
            dist.destroy_process_group()
    with open(order["stamps"], "a") as file:
        file.write(json.dumps(stamps) + "\n")


def become(namespace: str, command: list[str]) -> None:
    """Turn into a Python command on that host, which dies with the benchmark."""
    network.enter(namespace)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.execv(sys.executable, [sys.executable, *command])


def step_seconds(name: str, cell: Cell) -> float:
    """Estimate a step with an exchange from its work, its round trips and the busiest uplink."""
    if name in (ALONE, AUTO):
        return WORK / (cell.hosts if name == AUTO else 1)
    width = WIDTHS[cell.model]
    size = 4 * LAYERS * width * (2 * POWERSGD_RANK if name == "powersgd" else width)
    # A server receives from all the other hosts at once, and then sends to each in turn.
    served = name in ("server", "local-sgd")
    copies = cell.hosts if served else 2 * (cell.hosts - 1) / cell.hosts
    work = WORK if name == "local-sgd" else WORK / cell.hosts
    trips = 1 if served else 4 if name == "powersgd" else 2
    return work + trips * cell.rtt / 1000 + copies * size * 8 / (cell.mbit * 1e6)


def lengths(name: str, cell: Cell, seconds: float) -> tuple[int, int]:
    """Give the batches of the warm-up and those that are timed, which are whole updates."""
    step = step_seconds(name, cell)
    if name == "local-sgd":
        batches = LOCAL_STEPS * cell.hosts
        round_seconds = step + (LOCAL_STEPS - 1) * (WORK + cell.rtt / 1000)
        return batches, batches * math.ceil(seconds / round_seconds)
    if name == AUTO:
        return 3 * DECIDING, math.ceil(seconds / step)
    if name in (SYNC, TRUSTED):
        return DECIDING, math.ceil(seconds / min(step, WORK))
    return max(4, math.ceil(seconds / 3 / step)), max(4, math.ceil(seconds / step))


def run_on(hosts: dict[str, str], order: dict[str, Any]) -> None:
    """Run one contestant to its end. The order may name another module that trains."""
    name, module = order["name"], ["-m", order.get("module", "benchmarks.latency")]
    head = f"{next(iter(hosts.values()))}:7000"
    variables = {"PACELINE_SECRET": secrets.token_hex(), "GLOO_SOCKET_IFNAME": network.INTERFACE}
    processes: list[subprocess.Popen[str]] = []
    with ExitStack() as stack:
        for rank, host in enumerate(list(hosts)[: 1 if name == ALONE else None]):
            if name in FLAGS:
                least = len(hosts) - ("victim" in order)
                listen = ["--listen", head, "--min-workers", least, "--max-restarts", 0]
                flags = ["--join", head] if rank else [*listen, *order.get("flags", FLAGS[name])]
                command = ["-m", "paceline", "run", *flags, *module, "train", json.dumps(order)]
            else:
                command = [*module, "train", json.dumps(order | {"rank": rank})]
            command = ["-m", "benchmarks.latency", "become", host, *command]
            process = common.start(command, variables | {"PACELINE_HOST": host})
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
            if name in FLAGS and not rank:
                await_listening(process)
        # One failure would leave the others waiting, so all are watched at once.
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if "victim" in order:  # The last machine is let go once its worker has died.
                statuses.pop()
            if any(statuses) or None not in statuses:
                break
            time.sleep(0.1)
        for process in processes:
            process.kill()
        common.results_of(*processes[: len(statuses)])


def await_listening(head: subprocess.Popen[str]) -> None:
    """The head prints the command for other machines once it listens."""
    output = ""
    for line in head.stdout:
        if "--join" in line:
            return
        output += line
    raise SystemExit(f"a contestant failed:\n{output}")


def stamps_of(
    name: str, cell: Cell, hosts: dict[str, str], batches: int, **more: object
) -> list[list[tuple[int, float]]]:
    """Run a contestant, and give what each of its workers has noted. All hosts share a clock."""
    order = {"name": name, "hosts": cell.hosts, "width": WIDTHS[cell.model], "batches": batches}
    # These files have no names, so nothing is left of them however the benchmark ends.
    with tempfile.TemporaryFile() as stamps, tempfile.TemporaryFile() as store:
        for key, file in {"stamps": stamps, "store": store}.items():
            order[key] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        run_on(hosts, order | more)
        return [json.loads(line) for line in stamps]


def speed(
    name: str, bucket: float, cell: Cell, hosts: dict[str, str], seconds: float
) -> tuple[float, float]:
    """Give a contestant's samples a second, and the seconds that its warm-up took beyond that."""
    warm, timed = lengths(name, cell, seconds)
    # The start of the last batch stops the clock.
    workers = stamps_of(name, cell, hosts, warm + timed + 1, bucket=bucket)
    noted = [stamp for stamps in workers for stamp in stamps]
    # An update is timed by the first worker that starts work after it.
    first, start, end = (min(at for s, at in noted if s == n) for n in (0, warm, warm + timed))
    return timed * BATCH / (end - start), start - first - warm * (end - start) / timed


def inner_step(cell: Cell, hosts: dict[str, str]) -> float:
    """Give the mean time of an inner step on the slowest worker, against that of a step alone."""

    def mean_gap(stamps: list[tuple[int, float]], same_round: bool) -> float:
        pairs = itertools.pairwise(stamps[LOCAL_STEPS:])
        return statistics.mean(b - a for (s, a), (t, b) in pairs if s == t or not same_round)

    (alone,) = stamps_of(ALONE, cell, hosts, 3 * LOCAL_STEPS)
    workers = stamps_of("local-sgd", cell, hosts, 4 * LOCAL_STEPS * cell.hosts)
    return max(mean_gap(stamps, True) for stamps in workers) / mean_gap(alone, False)


def pause_after_a_kill(cell: Cell, hosts: dict[str, str]) -> float:
    """Give the longest time between two updates on any survivor, from the kill on."""
    batches = math.ceil(10 / step_seconds(EVERY, cell)) + 60  # The victim may join late.
    victim, *survivors = stamps_of(EVERY, cell, hosts, batches, victim=list(hosts)[-1])
    if len(victim) != KILL_AT:
        raise SystemExit("the run ended before the kill")
    gaps = []
    for stamps in survivors:
        starts = {steps: at for steps, at in reversed(stamps) if steps >= victim[-1][0] - 1}
        gaps += [starts[steps] - starts[steps - 1] for steps in starts if steps - 1 in starts]
    return max(gaps)


def events(rounds: int) -> None:
    rows = []
    for title, measure, cell in [
        ("inner step of local-sgd / a step alone", inner_step, Cell(rtt=200)),
        ("seconds between updates at a kill", pause_after_a_kill, Cell(hosts=4, rtt=1)),
        ("seconds between updates at a kill", pause_after_a_kill, Cell(hosts=4)),
        ("seconds between updates at a kill", pause_after_a_kill, Cell(hosts=4, rtt=200)),
    ]:
        with far_hosts.far_hosts(cell.hosts, cell.rtt, cell.mbit) as hosts:
            values = [measure(cell, hosts) for _ in range(rounds)]
        rows.append([title, cell.hosts, cell.rtt, common.spread(values, ".3f")])
    common.table("40kB, 100 Mbit/s. Paced.", ["what", "hosts", "round trip, ms", "figure"], rows)


def buckets(name: str, cell: Cell) -> list[float]:
    """Give DDP's sizes in MiB: one for the whole model, and one that sends each layer alone."""
    return [200, 0.5] if name == DDP and cell.model != "40kB" else [200]


def entrants(
    names: list[str], cell: Cell, hosts: dict[str, str], seconds: float
) -> dict[str, Callable[[], tuple[float, float]]]:
    """Give each contestant's `speed` by its name and its bucket size."""
    return {
        f"{name} {size}": functools.partial(speed, name, size, cell, hosts, seconds)
        for name in names
        for size in buckets(name, cell)
    }


def row(cell: Cell, options: argparse.Namespace) -> list[object]:
    names = [name for name in options.contestants if step_seconds(name, cell) <= LONGEST_STEP]
    with far_hosts.far_hosts(cell.hosts, cell.rtt, cell.mbit, options.stock_buffers) as hosts:
        rtt, mbit = far_hosts.measure(hosts)
        entries = entrants(names, cell, hosts, options.seconds)
        results = common.in_turn(entries, options.rounds) if entries else {}
    speeds = {key: [rate for rate, _ in trials] for key, trials in results.items()}
    best = {
        name: max((speeds[f"{name} {s}"] for s in buckets(name, cell)), key=statistics.median)
        for name in names
    }
    show = common.spread if options.rounds > 1 else common.median
    figures = [show(best[n], ".0f") if n in best else "skipped" for n in options.contestants]
    for ours, rival in comparisons(options):
        ratios = [a / b for a, b in zip(best.get(ours, []), best.get(rival, []), strict=False)]
        figures.append(show(ratios, ".2f") if ratios else "skipped")
    lost = [s for name in (SYNC, TRUSTED, AUTO) for _, s in results.get(f"{name} 200", [])]
    figures.append(common.median(lost, ".1f") if lost else "")
    return [cell.model, f"{cell.rtt} ({rtt:.1f})", f"{cell.mbit} ({mbit:.0f})", *figures]


def comparisons(options: argparse.Namespace) -> list[tuple[str, str]]:
    pairs = itertools.product((SYNC, TRUSTED, AUTO), (DDP, ALONE))
    return [pair for pair in pairs if set(pair) <= set(options.contestants)]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", nargs="+", type=int, choices=GRID[0])
    parser.add_argument("--models", nargs="+", choices=GRID[1])
    parser.add_argument("--rtt", nargs="+", type=int, choices=GRID[2], help="round trips in ms")
    parser.add_argument("--mbit", nargs="+", type=int, choices=GRID[3], help="each host's uplink")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--rounds", type=positive, default=1)
    parser.add_argument("--seconds", type=positive, default=3, help="about how long each is timed")
    parser.add_argument("--all", action="store_true", help="the whole grid, which takes hours")
    parser.add_argument("--events", action="store_true", help="inner steps, and kills")
    parser.add_argument("--stock-buffers", action="store_true", help="TCP's usual limits")
    options = parser.parse_args()
    chosen = [options.hosts, options.models, options.rtt, options.mbit]
    others = GRID if options.all else [[value] for value in Cell()]
    grid = itertools.product(*(a or b for a, b in zip(chosen, others, strict=True)))
    cells = [Cell(*values) for values in grid] if options.all or any(chosen) else DEFAULT

    network.require_root()
    common.unwind_on_signals()
    common.describe_machine()
    if options.events:
        events(options.rounds)
        return
    tcp = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    header = ["model", "round trip, ms (measured)", "Mbit/s (measured)", *options.contestants]
    for count, group in itertools.groupby(cells, lambda cell: cell.hosts):
        common.table(
            f"{count} hosts, TCP with {tcp}. Samples/s, with {1000 * WORK:.0f} ms of paced work in "
            f"a batch of {BATCH}. Steps of over {LONGEST_STEP:.0f} s are skipped.",
            [*header, *map(" / ".join, comparisons(options)), "seconds lost in the warm-up"],
            (row(cell, options) for cell in group),
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["become", namespace, *command]:
            become(namespace, command)
        case ["train", order]:
            train(json.loads(order))
        case _:
            main()
