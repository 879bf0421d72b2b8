"""Krizhevsky's hybrid against DDP, on AlexNet as it is commonly sized for 32x32 images.

It has 23 million parameters, nine tenths of them dense. DDP sends them all whatever the batch, so
hybrid's advantage shrinks as that grows.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from benchmarks import common, network
from benchmarks.ddp.contestants import contest

BATCH = 128  # of both processes together
WARM_UP, STEPS = 2, 4
BUCKETS = (1, 25)  # MB. Each dense layer fills one of either size


def alexnet(batch: int) -> Any:
    import torch
    from torch import nn

    from benchmarks.workloads import Rows, Workload

    def convolution(a: int, b: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, stride, 1), nn.ReLU(inplace=True)]

    def dense(a: int, b: int) -> list[nn.Module]:
        return [nn.Dropout(), nn.Linear(a, b), nn.ReLU(inplace=True)]

    torch.manual_seed(0)
    model = nn.Sequential(
        *(*convolution(3, 64, 2), nn.MaxPool2d(2), *convolution(64, 192), nn.MaxPool2d(2)),
        *(*convolution(192, 384), *convolution(384, 256), *convolution(256, 256), nn.MaxPool2d(2)),
        *(nn.Flatten(), *dense(1024, 4096), *dense(4096, 4096), nn.Linear(4096, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    rows = Rows(torch.randn(8 * batch, 3, 32, 32), torch.randint(10, (8 * batch,)))
    return Workload(model, optimizer, rows, batch)


def _rate(stamps: list[float], batch: int) -> float:
    return batch / statistics.median(b - a for a, b in pairwise(stamps[WARM_UP - 1 :]))


def with_paceline(order: dict[str, Any]) -> None:
    from torch.nn.functional import cross_entropy

    import paceline

    workload, stamps = alexnet(order["batch"]), {}
    with paceline.join(workload.model, workload.optimizer, parallel=order.get("parallel")) as run:
        for x, y in run.batches(workload.loader(WARM_UP + STEPS + 1)):
            stamps.setdefault(run.steps, time.perf_counter())  # a step may have several pieces
            run.step(run.backward(x, y, loss_fn=cross_entropy))
    if order["rank"] == 0:
        common.report(_rate(list(stamps.values())[1:], workload.batch))


def with_ddp(order: dict[str, Any]) -> None:
    """It counts with whichever bucket size is faster."""
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.nn.functional import cross_entropy
    from torch.nn.parallel import DistributedDataParallel

    store, rates = dist.FileStore(order["store"], 2), []
    dist.init_process_group("gloo", store=store, rank=order["rank"], world_size=2)
    for bucket in BUCKETS:
        workload, stamps = alexnet(order["batch"]), []
        model = DistributedDataParallel(
            workload.model,
            bucket_cap_mb=bucket,
            gradient_as_bucket_view=True,
            static_graph=True,
            init_sync=False,
        )
        if order.get("fp16"):
            model.register_comm_hook(None, fp16_compress_hook)
        for x, y in workload.loader(WARM_UP + STEPS, order["rank"], 2):
            cross_entropy(model(x), y).backward()
            workload.optimizer.step()
            workload.optimizer.zero_grad()
            stamps.append(time.perf_counter())
        rates.append(_rate(stamps, workload.batch))
    if order["rank"] == 0:
        common.report(max(rates))


def _rows(rounds: int, **order: Any) -> Iterator[list[str]]:
    from benchmarks.parallel import hybrid  # by the name under which contestants import it

    ours = partial(contest, hybrid.with_paceline, by="paceline", workers=2, **order)
    ddp = partial(contest, hybrid.with_ddp, by="ddp", workers=2, **order)
    others = {"paceline sync": ours}
    if "namespaces" in order:
        others["DDP, fp16 hook"] = partial(ddp, fp16=True)
    first = common.in_turn({"DDP": ddp, "hybrid": partial(ours, parallel="hybrid")}, rounds)
    for name in (*first, *others):
        rates = first.get(name) or [others[name]() for _ in range(rounds)]
        yield [name, common.median(rates, ",.0f"), common.ratios(rates, first["DDP"])]


def against_ddp(rounds: int, batch: int = BATCH) -> None:
    title, header = f"AlexNet, batch {batch}, 2 processes", ["", "samples/s", "against DDP"]
    with network.two_hosts("1gbit") as namespaces:
        rows = _rows(rounds, batch=batch, namespaces=namespaces)
        common.table(f"{title} at 1 Gbit/s. Live.", header, rows)
    common.table(f"{title} in one host. Live.", header, _rows(rounds, batch=batch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel.hybrid")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--batch", type=int, default=BATCH)
    options = parser.parse_args()
    common.unwind_on_signals()
    common.describe_machine()
    against_ddp(options.rounds, options.batch)
