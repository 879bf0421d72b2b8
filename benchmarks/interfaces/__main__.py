"""Time each interface against its peer: the start, a step, and the boundary between epochs.

The peer of a loop is DDP under torchrun, with bucket views and a static graph. That of the Trainer
and of Lightning is the same script under torchrun, and that of the simulator is one plain process
on the same pieces. The start lasts from the command until the first step has ended. A step is the
median after the first epoch. A boundary is what the last step of an epoch takes beyond that.

It needs root, for a network with only loopback: torchrun's store listens on every interface.
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks import common, network, ray_nodes
from benchmarks.interfaces.sizes import EPOCHS, SIZES, WORKERS

SCRIPT = ["-m", "benchmarks.interfaces.script"]
RUN = ["-m", "paceline", "run", "-n", WORKERS]
TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}", "--local-addr=127.0.0.1"]

PEERS = {
    "DDP": [*TORCHRUN, *SCRIPT, "plain_loop", "SIZE", "--peer", "--ddp"],
    "Trainer with DDP": [*TORCHRUN, *SCRIPT, "trainer", "SIZE", "--peer", "--ddp"],
    "Lightning with DDP": [*TORCHRUN, *SCRIPT, "lightning", "SIZE", "--peer", "--ddp"],
    "one process": [*SCRIPT, "plain_loop", "SIZE", "--peer"],
}
OURS = {
    "own-loop": ([*RUN, *SCRIPT, "own_loop", "SIZE"], "DDP"),
    "run.step": ([*RUN, *SCRIPT, "run_step", "SIZE"], "DDP"),
    "launch": ([*SCRIPT, "launched", "SIZE"], "DDP"),
    "torchrun": ([*TORCHRUN, *SCRIPT, "own_loop", "SIZE"], "DDP"),
    "ray": ([*RUN, "--ray", "RAY", *SCRIPT, "own_loop", "SIZE"], "DDP"),
    "trainer": ([*RUN, *SCRIPT, "trainer", "SIZE"], "Trainer with DDP"),
    "lightning": ([*RUN, *SCRIPT, "lightning", "SIZE"], "Lightning with DDP"),
    "simulate": (
        ["-m", "paceline", "simulate", "-n", WORKERS, *SCRIPT, "run_step", "SIZE"],
        "one process",
    ),
}


class Times(NamedTuple):
    start: float  # seconds
    step: float  # milliseconds
    boundary: float  # milliseconds


def measure(command: list[object], size: str) -> Times:
    with ExitStack() as stack:
        command = [size if word == "SIZE" else word for word in command]
        if "RAY" in command:
            cluster = stack.enter_context(ray_nodes.cluster(cpus=WORKERS))
            command = [sys.executable, *(cluster.address if w == "RAY" else w for w in command)]
            began = time.time()
            process = subprocess.Popen(
                cluster.on_the_head(command, Path.cwd()),
                env=cluster.environment | common.ONE_THREAD,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        else:
            began, process = time.time(), common.start(command)
        stamps = max(common.results_of(process), key=len)
    steps = SIZES[size].steps
    pieces, rest = divmod(len(stamps), EPOCHS * steps)
    if rest:
        raise SystemExit(f"{command} made {len(stamps)} forward passes in {EPOCHS * steps} steps")
    stamps = stamps[::pieces]
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(stamps)]
    step = statistics.median(gap for n, gap in enumerate(gaps, 1) if n % steps and n > steps)
    return Times(stamps[1] - began, step, statistics.mean(gaps[steps - 1 :: steps]) - step)


def rows(size: str, names: list[str], rounds: int) -> list[list[str]]:
    commands = {OURS[name][1]: PEERS[OURS[name][1]] for name in names}
    commands |= {name: OURS[name][0] for name in names}
    times = common.in_turn({n: partial(measure, c, size) for n, c in commands.items()}, rounds)
    table = []
    for name in commands:
        starts, steps, boundaries = zip(*times[name], strict=True)
        row = [size, name, common.median(starts, ".1f"), common.median(boundaries, ".0f")]
        peer = [each.step for each in times[OURS[name][1]]] if name in OURS else None
        table.append(
            [*row, common.median(steps, ".4g"), common.ratios(peer, steps) if peer else ""]
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="INTERFACE", help=", ".join(OURS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - OURS.keys():
        parser.error(f"no interface {', '.join(unknown)}; choose from {', '.join(OURS)}")
    common.unwind_on_signals()
    common.describe_machine()
    with network.only_loopback():
        common.table(
            f"{WORKERS} workers on one host. Live.",
            [
                "model",
                "interface",
                "start, s",
                "boundary, ms",
                "step, ms",
                "speed against the peer",
            ],
            (
                r
                for size in options.sizes
                for r in rows(size, options.names or [*OURS], options.rounds)
            ),
        )


if __name__ == "__main__":
    main()
