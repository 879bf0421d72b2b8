"""What a step costs under each engine, against the local launcher over the same transport.

python -m benchmarks.engines [--rounds N] [--transport NAME] [--engine NAME]

It needs root, for a network with only loopback: torchrun's store listens on every interface.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import common, network, ray_nodes

MODULE = "benchmarks.engines"
WORKERS, WARM_UP = 2, 10
STEPS = {"small_cnn": 60, "wide_mlp": 40, "tiny_mlp": 1500}
TRANSPORTS = {  # the strategy, and whether every process is told that it has a host to itself
    "shared memory": ("sync", False),
    "links": ("sync", True),
    "server over TCP": ("sync:via=server", True),
}

Order = dict[str, Any]


def train(order: Order) -> None:
    """The contestant. Its result is the median step, in milliseconds."""
    import torch.nn.functional as F

    import paceline
    from benchmarks import workloads

    if order["apart"]:
        os.environ["PACELINE_HOST"] = f"process-{os.getpid()}"
    workload, stamps = workloads.build(order["workload"]), []
    with paceline.join(workload.model, workload.optimizer, strategy=order["strategy"]) as run:
        common.pin(run.rank)
        for x, y in run.batches(workload.loader(WARM_UP + STEPS[order["workload"]])):
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            stamps.append(time.perf_counter())
    if run.is_main:
        common.report(1000 * statistics.median(b - a for a, b in pairwise(stamps[WARM_UP:])))


def local(order: Order) -> float:
    return common.result_of(common.launch(["-n", WORKERS], MODULE, "--order", json.dumps(order)))


def torchrun(order: Order) -> float:
    flags = [f"--nproc-per-node={WORKERS}", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *flags, "-m", MODULE, "--order", json.dumps(order)]
    return common.result_of(common.start(command))


def ray(order: Order) -> float:
    """On a cluster of one node, which is up only for this contestant."""
    if not ray_nodes.possible():
        raise SystemExit("Ray is started only without a network: run this as root, with iproute2")
    with ray_nodes.cluster(cpus=WORKERS) as cluster:
        command = [sys.executable, "-m", "paceline", "run", "--ray", cluster.address, "-n", WORKERS]
        command += ["-m", MODULE, "--order", json.dumps(order)]
        process = subprocess.Popen(
            cluster.on_the_head(command, Path.cwd()),
            env=cluster.environment | common.ONE_THREAD,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return common.result_of(process)


ENGINES: dict[str, Callable[[Order], float]] = {"torchrun": torchrun, "ray": ray}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workload", choices=STEPS, default="small_cnn")
    parser.add_argument("--transport", choices=TRANSPORTS, action="append")
    parser.add_argument("--engine", choices=ENGINES, action="append")
    parser.add_argument("--order", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.order:
        return train(options.order)
    common.unwind_on_signals()
    common.describe_machine()
    engines = {"local": local} | {name: ENGINES[name] for name in options.engine or ENGINES}
    rows = []
    for transport in options.transport or ["shared memory"]:
        strategy, apart = TRANSPORTS[transport]
        order = {"workload": options.workload, "strategy": strategy, "apart": apart}
        contestants = {name: partial(engine, order) for name, engine in engines.items()}
        with network.only_loopback():
            times = common.in_turn(contestants, options.rounds)
        for name, own in times.items():
            ratio = "" if name == "local" else common.ratios(own, times["local"])
            rows.append([transport, name, common.spread(own), ratio])
    title = f"{options.workload}, {WORKERS} workers. Live, ms a step."
    common.table(title, ["transport", "engine", "step", "against local"], rows)


if __name__ == "__main__":
    sys.exit(main())
