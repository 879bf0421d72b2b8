"""Many workers: 16 paced ones on 8 network namespaces with 2 servers, and 25 live ones on one host.

python -m benchmarks.scale [--rounds N] [--steps N] [--pace SECONDS ...] [namespaces] [host]
"""

import argparse
import os
import secrets
import subprocess
import sys
import time
from functools import partial

from benchmarks import common, network

MACHINES, EACH, SERVERS, LIVE = 8, 2, 2, 25
BATCH = 32  # samples a worker
PORT = 7000
STRATEGIES = ("sync:via=server", "async")


def train(workers: int, strategy: str, steps: int, pace: float) -> None:
    """A worker takes `pace` seconds for its batch, or what it needs. The second epoch is timed."""
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import paceline

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    points = torch.randn(workers * BATCH * steps, 64)
    data = TensorDataset(points, points[:, :10].argmax(1))
    loader = DataLoader(data, BATCH * (workers if strategy.startswith("sync") else 1), shuffle=True)
    with paceline.join(model, optimizer, strategy=strategy) as run:
        losses = []
        for _ in run.epochs(2):
            began = time.monotonic()
            for x, y in run.batches(loader):
                due = time.monotonic() + pace * len(x) / BATCH
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                time.sleep(max(0.0, due - time.monotonic()))
                run.step(loss)
            seconds = time.monotonic() - began
            losses.append(run.metrics["loss"])
    if run.is_main:
        common.report({"rate": len(data) / seconds, "losses": losses})


def script(*arguments: object) -> list[object]:
    return ["-m", "benchmarks.scale", "train", *arguments]


def start_in(namespace: str, secret: str, words: list[object]) -> subprocess.Popen[str]:
    paceline = [sys.executable, "-m", "paceline", "run", *map(str, words)]
    return subprocess.Popen(
        ["ip", "netns", "exec", namespace, *paceline],
        env=os.environ | common.ONE_THREAD | {"PACELINE_SECRET": secret},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def across(hosts: dict[str, str], workers: int, strategy: str, steps: int, pace: float) -> float:
    """Samples/s. The first namespace has the servers, and no worker unless all are needed."""
    (first, address), *others = hosts.items()
    where, secret = f"{address}:{PORT}", secrets.token_hex(16)
    job = script(workers, strategy, steps, pace)
    own, each = (EACH, EACH) if workers > 1 else (0, 1)
    flags = ["--listen", where, "-n", own, "--min-workers", workers, "--servers", SERVERS]
    flags += ["--trust-network"]
    head = start_in(first, secret, [*flags, "--timeout", 120, "--max-restarts", 0, *job])
    assert head.stdout
    agents = []
    try:
        said = ""
        while "--join" not in said:
            if not (line := head.stdout.readline()):
                raise SystemExit(f"the head failed:\n{said}")
            said += line
        agents = [
            start_in(name, secret, ["--join", where, "-n", each, *job])
            for name, _ in others[: (workers - own) // each]
        ]
        return float(common.result_of(head, *agents)["rate"])
    finally:
        for process in (head, *agents):
            process.kill()


def namespaces(options: argparse.Namespace) -> None:
    workers, rows = MACHINES * EACH, []
    with network.switched(MACHINES) as hosts:
        for strategy in STRATEGIES:
            for pace in options.pace:
                run = partial(across, hosts, strategy=strategy, steps=options.steps, pace=pace)
                contestants = {"one": partial(run, 1), "all": partial(run, workers)}
                one, many = common.in_turn(contestants, options.rounds).values()
                linear = common.ratios(many, (workers * rate for rate in one))
                rates = (common.median(each, ",.0f") for each in (one, many))
                rows.append([f"`{strategy}`", f"{pace * 1000:g}", *rates, linear])
    common.table(
        f"{workers} paced workers on {MACHINES} namespaces with {SERVERS} servers, samples/s",
        ["Strategy", "ms a batch", "One worker", f"{workers} workers", "Of linear"],
        rows,
    )


def host(options: argparse.Namespace) -> None:
    rows = []
    for strategy in ("sync", "async"):
        flags = ["-n", LIVE, "--timeout", 120, "--max-restarts", 0]
        job = script(LIVE, strategy, options.steps, 0)
        result = common.result_of(common.start(["-m", "paceline", "run", *flags, *job]))
        losses = (f"{loss:.3f}" for loss in result["losses"])
        rows.append([f"`{strategy}`", f"{result['rate']:,.0f}", *losses])
    header = ["Strategy", "Samples/s", "Loss in epoch 1", "In epoch 2"]
    common.table(f"{LIVE} live workers on one host", header, rows)


def main() -> None:
    sections = {"namespaces": namespaces, "host": host}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=" or ".join(sections))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50, help="a worker's batches in an epoch")
    parser.add_argument("--pace", type=float, nargs="+", default=[0.05, 0.2], metavar="SECONDS")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}")
    common.unwind_on_signals()
    common.describe_machine()
    for name in options.sections or sections:
        sections[name](options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(int(sys.argv[2]), sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))
    else:
        main()
