"""Samples a second on one GPU: one worker against plain PyTorch and DDP, and two that share it."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from benchmarks import common

MODULE = "benchmarks.gpu"
MODELS = ("resnet", "gpu_transformer")
WARM_UP = 10  # steps

# how it is started, and with how many workers
CONTESTANTS = {
    "plain": ("plain", 1),
    "plain, never waiting": ("unwaited", 1),
    "no launcher": ("unlaunched", 1),
    "paceline -n 1": ("paceline", 1),
    "DDP, 1 on NCCL": ("nccl", 1),
    "paceline -n 2": ("paceline", 2),
    "DDP, 2 on gloo": ("gloo", 2),
}


class Clock:
    """Times the steps after the warm-up, but for the last, with which a pass ends."""

    def __init__(self, steps: int) -> None:
        self._marks = (WARM_UP, WARM_UP + steps)
        self._times: list[float] = []

    def watch(self, done: int) -> None:
        import torch

        if done in self._marks:
            torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    @property
    def seconds(self) -> float:
        start, end = self._times
        return end - start


def loss_of(model: Any, x: Any, y: Any) -> Any:
    import torch

    with torch.autocast("cuda", torch.bfloat16):
        return torch.nn.functional.cross_entropy(model(x), y)


def train(order: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    import paceline
    from benchmarks import workloads

    by, rank, ranks = order["by"], order.get("rank", 0), order["workers"]
    workload, clock = workloads.build(order["workload"]), Clock(order["steps"])
    model, optimizer, steps = workload.model, workload.optimizer, WARM_UP + order["steps"] + 1
    if by in ("paceline", "unlaunched"):
        # Workers that share a GPU are equal, and each new share would make cuDNN plan again.
        with paceline.join(model, optimizer, strategy="sync:balance=false") as run:
            for x, y in run.batches(workload.loader(steps)):
                loss = loss_of(model, x, y)
                loss.backward()
                if order["run_step"]:
                    run.step(loss)
                else:
                    optimizer.step()
                    optimizer.zero_grad()
                clock.watch(run.steps)
        rank = run.rank
    else:
        if by in ("nccl", "gloo"):
            store = dist.FileStore(order["store"], ranks)
            dist.init_process_group(by, store=store, rank=rank, world_size=ranks)
            model = torch.nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=True, static_graph=True
            )
        for step, (x, y) in enumerate(workload.loader(steps, rank, ranks), 1):
            loss = loss_of(model, x, y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if by != "unwaited":
                loss.item()
            clock.watch(step)
        if dist.is_initialized():
            dist.destroy_process_group()
    if rank == 0:
        common.report(order["steps"] * workload.batch / clock.seconds)


def contest(by: str, workers: int, **order: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        order |= {"by": by, "workers": workers, "store": f"{folder}/store"}
        if by == "paceline":
            processes = [common.launch(["-n", workers], MODULE, "--work", json.dumps(order))]
        else:
            loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            orders = [json.dumps(order | {"rank": rank}) for rank in range(workers)]
            processes = [common.start(["-m", MODULE, "--work", o], loopback) for o in orders]
        rate: float = common.result_of(*processes)
        return rate


def compare(models: Iterable[str], rounds: int, steps: int, run_step: bool) -> None:
    for name in models:
        measure = partial(contest, workload=name, steps=steps, run_step=run_step)
        rates = common.in_turn({k: partial(measure, *v) for k, v in CONTESTANTS.items()}, rounds)
        rows = [
            [contestant, common.median(values, ",.0f"), common.ratios(values, rates["plain"])]
            for contestant, values in rates.items()
        ]
        common.table(f"{name}. Live.", ["contestant", "samples/s", "/ plain"], rows)
        for ours, theirs in (
            ("paceline -n 1", "DDP, 1 on NCCL"),
            ("paceline -n 2", "DDP, 2 on gloo"),
        ):
            print(f"{ours} / {theirs}: {common.ratios(rates[ours], rates[theirs])}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {MODULE}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--run-step", action="store_true", help="in place of optimizer.step()")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        train(options.work)
        return
    from paceline.launcher.machine import gpus

    if not (visible := gpus()):
        sys.exit("this benchmark needs a CUDA device")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible[0]
    common.describe_machine()
    compare(options.model or MODELS, options.rounds, options.steps, options.run_step)


if __name__ == "__main__":
    main()
