"""A byte-level transformer, and the loops that train it. Each is a contestant's process."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import common
from paceline.state.layout import keep_freed_memory

Order = dict[str, Any]

_WARM = 2  # steps that are not timed


class Embedding(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Parameter(torch.zeros(length, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.places


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def build(order: Order) -> tuple[nn.Sequential, DataLoader]:
    torch.manual_seed(0)
    width, length = order["width"], order["length"]
    blocks = [Block(width) for _ in range(order["blocks"])]
    ends = nn.LayerNorm(width), nn.Linear(width, 256)
    model = nn.Sequential(Embedding(width, length), *blocks, *ends)
    text = torch.randint(256, (order["batch"] * (_WARM + order["steps"]), length + 1))
    if order.get("english"):  # the manual that comes with Python
        manual = torch.tensor(list("".join(topics.values()).encode())).unfold(0, length + 1, 1)
        text = manual[torch.randint(len(manual), (len(text),))]
    return model, DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), order["batch"])


def loss_fn(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def _timed(batches: Any, step: Callable[[Tensor, Tensor], float]) -> Order:
    ends, peaks, losses = [], [], []
    for x, y in batches:
        losses.append(step(x, y))
        ends.append(time.perf_counter())
        peaks.append(resident("VmHWM"))
    seconds = statistics.median(b - a for a, b in pairwise(ends[_WARM - 1 :]))
    loss = statistics.mean(losses[-1 - len(losses) // 10 :])
    return {"seconds": seconds, "loss": loss, "training": peaks[-2]}  # the last step gathers


def plain(order: Order, parts: int) -> Order:
    model, loader = build(order)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(xs: Tensor, ys: Tensor) -> float:
        total = 0.0
        for x, y in zip(xs.chunk(parts), ys.chunk(parts), strict=True):
            (loss := loss_fn(model(x), y) / parts).backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return _timed(loader, step)


def split(order: Order, parallel: str) -> Order:
    import paceline

    model, loader = build(order)
    with paceline.join(model, torch.optim.AdamW(model.parameters()), parallel=parallel) as run:

        def step(x: Tensor, y: Tensor) -> float:
            run.step(loss := run.backward(x, y, loss_fn=loss_fn))
            return loss.item()

        for _ in run.epochs(1):
            result = _timed(run.batches(loader), step)
    return result


def pipelined(
    model: nn.Sequential, name: str, cut: list[int], count: int, loss_fn: Callable[..., Tensor]
) -> Callable[[Tensor, Tensor], float]:
    """A step of the schedule of that name, in `count` micro-batches. One process has the loss."""
    from torch.distributed.pipelining import PipelineStage, schedules

    rank, size, kind = dist.get_rank(), dist.get_world_size(), schedules.get_schedule_class(name)
    parts = [model[start:stop] for start, stop in pairwise([0, *cut, len(model)])]
    ranks = [n % size for n in range(len(parts))]
    if name == "ZBVZeroBubble":
        ranks[size:] = reversed(ranks[size:])
    own = [n for n, holder in enumerate(ranks) if holder == rank]
    stages = [PipelineStage(parts[n], n, len(parts), torch.device("cpu")) for n in own]
    single = issubclass(kind, schedules.PipelineScheduleSingle)
    schedule = kind(stages[0] if single else stages, count, loss_fn=loss_fn)
    optimizer = torch.optim.AdamW([p for n in own for p in parts[n].parameters()])

    def step(x: Tensor, y: Tensor) -> float:
        losses: list[Tensor] = []
        last = {"target": y, "losses": losses} if ranks[-1] == rank else {}
        schedule.step(*[x] * (rank == 0), **last, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses) / count

    return step


def pipelining(order: Order, way: tuple[str, list[int]]) -> Order:
    """`way` is a schedule's name, and the layers with which the later stages begin."""
    if not dist.is_initialized():
        store = dist.FileStore(f"{order['folder']}/store", 2)
        dist.init_process_group("gloo", store=store, rank=order["rank"], world_size=2)
    model, loader = build(order)
    result = _timed(loader, pipelined(model, *way, 8, loss_fn))
    dist.all_reduce(loss := torch.tensor(result["loss"]))
    return result | {"loss": loss.item()}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(order: Order) -> None:
    """It leaves a file, since under paceline all processes but the first exit inside `join`."""
    rank = order.setdefault("rank", common.launched_address())
    common.pin(rank)
    plain(order | {"width": 32, "blocks": 1, "steps": 1}, 1)  # what torch loads lazily is its own
    if order.get("timed"):
        keep_freed_memory()  # as join does, so that the others are at their best too
    own, results = resident("VmRSS"), []
    try:
        loop = {"plain": plain, "paceline": split, "pipelining": pipelining}[order["by"]]
        results = [loop(order, way) for way in order["ways"]]
    finally:
        found = {"results": results, "own": own, "peak": resident("VmHWM")}
        Path(order["folder"], f"{rank}.json").write_text(json.dumps(found))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
