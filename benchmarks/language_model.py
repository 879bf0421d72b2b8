"""A step of distilgpt2 with two workers, in one host and at 1 Gbit/s, against DDP.

Every contestant starts from the pretrained weights, and has the same batches, fused AdamW and
clipping, without dropout. The text is Python's language reference. A step is one batch on each
worker. Loading, warming up and validating are off the clock. Each setting begins with no
exchange. local-sgd takes whole rounds of 8 steps, and so more steps than the others.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import common, network
from benchmarks.ddp.contestants import contest

WARM_UP = 3  # DDP rebuilds its buckets in the second step, and its PowerSGD starts in the third
ONE_BUCKET = 1024  # MB
HELD_OUT = 8  # windows
RATE, CLIP = 5e-5, 1.0
ALONE = "no exchange"

DDP = {"by": "ddp", "bucket": 25}
CONTESTANTS: dict[str, dict[str, Any]] = {
    "ddp": DDP,
    "ddp-100mb": DDP | {"bucket": 100},
    "ddp-one-bucket": DDP | {"bucket": ONE_BUCKET},
    "ddp-fp16": DDP | {"hook": "fp16"},
    # With more buckets, the hook's allreduces can start in another order on each rank.
    "ddp-powersgd": DDP | {"bucket": ONE_BUCKET, "hook": "powersgd"},
    "sync": {},
    "powersgd": {"compress": "powersgd"},
    "top-k": {"compress": "top-k"},
    "1bit": {"compress": "1bit"},
    "local-sgd": {"strategy": "local-sgd:steps=8", "compress": "fixed", "round": 8},
}
SETTINGS = {  # the title, and the usual contestants
    "host": ("One host", ["ddp", "ddp-one-bucket", "sync"]),
    "1gbit": ("1 Gbit/s between two namespaces", ["ddp", "ddp-fp16", "ddp-powersgd", "powersgd"]),
}

Watcher = Callable[[float], None]


def prepare(name: str, length: int, folder: Path) -> float:
    """Put the model and the tokens where a namespace can reach them. Returns the first loss."""
    from pydoc_data.topics import topics

    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "\n".join(topics[topic] for topic in sorted(topics))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    windows = tokens.unfold(0, length, length)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    save_file({"windows": windows}, folder / "text.safetensors")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.save_pretrained(folder / "model")
    with torch.no_grad():
        return float(_loss(model, windows[:HELD_OUT]))


def learn(order: dict[str, Any]) -> None:
    import torch
    from safetensors.torch import load_file
    from torch.utils.data import DataLoader
    from transformers import AutoModelForCausalLM

    from benchmarks.workloads import Shuffled

    windows = load_file(Path(order["folder"], "text.safetensors"))["windows"]
    held, windows = windows[:HELD_OUT], windows[HELD_OUT:]
    model = AutoModelForCausalLM.from_pretrained(Path(order["folder"], "model"))  # in eval mode
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    torch.manual_seed(0)

    # Whole rounds are timed, and not the last, which under paceline also ends the pass.
    period = order.get("round", 1)
    first, timed = (-(-count // period) * period for count in (WARM_UP, order["steps"]))
    steps, batch = first + timed + 1, 2 * order["batch"]
    stamps: dict[float, float] = {}

    def watch(done: float) -> None:
        stamps.setdefault(done, time.perf_counter())

    if order["by"] != "paceline":
        batches = list(Shuffled(len(windows), batch, steps, order["rank"], 2))
    else:
        batches = list(Shuffled(len(windows), batch, steps))
        if "round" in order:  # it hands out whole batches
            size = order["batch"]
            batches = [half for whole in batches for half in (whole[:size], whole[size:])]
    loader = DataLoader(windows, batch_sampler=batches)
    train = _with_paceline if order["by"] == "paceline" else _with_torch
    train(order, model, optimizer, loader, watch)
    if order["rank"] == 0:
        with torch.no_grad():
            loss = float(_loss(model, held))
        inside = [done for done in stamps if first <= done <= first + timed]
        start, end = min(inside), max(inside)
        common.report([(stamps[end] - stamps[start]) / (end - start), loss, steps])


def _loss(model: Any, tokens: Any) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def _with_paceline(
    order: dict[str, Any], model: Any, optimizer: Any, loader: Any, watch: Watcher
) -> None:
    import paceline

    options = {key: order.get(key) for key in ("strategy", "compress")}
    with paceline.join(model, optimizer, clip_norm=CLIP, **options) as run:
        for tokens in run.batches(loader):
            loss = _loss(model, tokens)
            loss.backward()
            run.step(loss)
            watch(run.steps / 2 if "round" in order else run.steps)


def _with_torch(
    order: dict[str, Any], model: Any, optimizer: Any, loader: Any, watch: Watcher
) -> None:
    """With no exchange, two processes still compute side by side, each on its half of a batch."""
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    store = dist.FileStore(order["store"], 2)
    dist.init_process_group("gloo", store=store, rank=order["rank"], world_size=2)
    if order["by"] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(
            model,
            init_sync=False,
            broadcast_buffers=False,
            bucket_cap_mb=order["bucket"],
            gradient_as_bucket_view=True,
            static_graph=True,
        )
    if order.get("hook") == "powersgd":
        state = power.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, power.powerSGD_hook)
    elif order.get("hook") == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    dist.barrier()
    for done, tokens in enumerate(loader, 1):
        _loss(model, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        watch(done)


def compare(title: str, orders: dict[str, dict[str, Any]], rounds: int) -> None:
    """A row as each contestant ends, and then how each stands over all rounds."""
    seconds: dict[str, list[float]] = {name: [] for name in orders}

    def rows() -> Iterator[list[object]]:
        for number, name in product(range(1, rounds + 1), orders):
            began = time.monotonic()
            step, loss, steps = contest(learn, **orders[name])
            seconds[name].append(step)
            ratio, took = step / seconds[ALONE][-1], time.monotonic() - began
            yield [number, name, f"{step:.3g}", f"{ratio:.2f}", f"{loss:.4f}", steps, f"{took:.0f}"]

    header = ["round", "contestant", "s a step", "step / no exchange", "loss", "steps", "s in all"]
    common.table(f"{title}. Live.", header, rows())
    rivals = [name for name, order in orders.items() if order["by"] == "ddp"]
    best = min(rivals, key=lambda name: median(seconds[name]), default=None)
    header = ["contestant", "s a step", "step / no exchange", *[f"speed / {best}"] * bool(best)]
    summary = [
        [name, common.spread(own, ".3g"), common.ratios(own, seconds[ALONE])]
        + ([common.ratios(seconds[best], own)] if best else [])
        for name, own in seconds.items()
    ]
    common.table(f"{title}, over all rounds.", header, summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CONTESTANT", help=", ".join(CONTESTANTS))
    parser.add_argument("--setting", choices=SETTINGS, action="append", help="(default: both)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument("--batch", type=int, default=4, help="windows on each worker")
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CONTESTANTS):
        parser.error(f"there is no contestant {min(unknown)!r}")
    common.unwind_on_signals()
    common.describe_machine()
    settings = options.setting or SETTINGS
    with ExitStack() as stack:
        link = stack.enter_context(network.two_hosts("1gbit")) if "1gbit" in settings else None
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        loss = prepare(options.model, options.length, Path(folder))
        print(f"{options.model}, {options.batch} x {options.length} tokens on each of 2 workers.")
        print(f"The loss is on held-out text, and starts at {loss:.4f}.\n", flush=True)
        order = {"by": "paceline", "workers": 2, "folder": folder}
        order |= {"batch": options.batch, "steps": options.steps}
        for setting in settings:
            title, usual = SETTINGS[setting]
            here = order | {"namespaces": link if setting == "1gbit" else None}
            orders = {name: here | CONTESTANTS[name] for name in options.names or usual}
            compare(title, {ALONE: here | {"by": "alone"}} | orders, options.rounds)


if __name__ == "__main__":
    from benchmarks import language_model  # so that contestants can find `learn` by its module

    language_model.main()
