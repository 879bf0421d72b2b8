"""The training loops of paceline, DDP and a lone process, and how each is started.

DDP has bucket views and a static graph. Peers get the setting of glibc that `join` makes, except
where memory is measured. On namespaces paceline has `balance=false`, so that it sets no machine
aside and the link is what is timed.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks import common, network

Watcher = Callable[[int], None]
"""Called after each piece, with the steps done so far."""


def train(order: dict[str, Any], workload: Any, steps: int, watch: Watcher) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.nn.functional import cross_entropy

    import paceline

    model, optimizer = workload.model, workload.optimizer
    pace, epochs = order.get("pace"), order.get("epochs", 1)

    def backward(x: Any, y: Any) -> Any:
        loss = cross_entropy(model(x), y)
        _sleep(pace, order["rank"], len(x))
        loss.backward()
        return loss

    if order["by"] == "paceline":
        options = {key: order.get(key) for key in ("strategy", "compress")}
        with paceline.join(model, optimizer, **options) as run:
            loop = _own_loop if order.get("own_loop") else _with_run_step
            loop(run, workload, epochs, steps, backward, watch)
        return
    if order["by"] == "ddp":
        store = dist.FileStore(order["store"], order["workers"])
        dist.init_process_group(
            "gloo", store=store, rank=order["rank"], world_size=order["workers"]
        )
        model = torch.nn.parallel.DistributedDataParallel(
            model,
            bucket_cap_mb=order.get("bucket", 25),
            gradient_as_bucket_view=order.get("view", True),
            static_graph=True,
        )
        if order.get("compress") == "fp16":
            model.register_comm_hook(None, fp16_compress_hook)
    loader = workload.loader(epochs * steps, order["rank"], order["workers"])
    for step, (x, y) in enumerate(loader, 1):
        loss = backward(x, y)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        watch(step)


def _own_loop(
    run: Any, workload: Any, epochs: int, steps: int, backward: Any, watch: Watcher
) -> None:
    for _ in run.epochs(epochs):
        for x, y in run.batches(workload.loader(steps)):
            backward(x, y)
            workload.optimizer.step()
            workload.optimizer.zero_grad()
            watch(run.steps)


def _with_run_step(
    run: Any, workload: Any, epochs: int, steps: int, backward: Any, watch: Watcher
) -> None:
    """It is a loop of its own, since one that shows both forms begins as the other does."""
    for _ in run.epochs(epochs):
        for x, y in run.batches(workload.loader(steps)):
            run.step(backward(x, y))
            watch(run.steps)


def _sleep(pace: list[float] | None, rank: int, samples: int) -> None:
    if pace:
        time.sleep(pace[rank] * samples)


@contextmanager
def started(task: Callable[..., None], **order: Any) -> Iterator[list[subprocess.Popen[str]]]:
    """Start the processes of a contestant, each of which calls `task(order)`."""
    with tempfile.TemporaryDirectory() as folder:
        order |= {"task": [task.__module__, task.__name__], "store": f"{folder}/store"}
        if order["by"] == "paceline" and not order.get("unlaunched"):
            processes = [common.start(["-m", __name__, "launch", json.dumps(order)])]
        else:
            interface = network.INTERFACE if order.get("namespaces") else "lo"
            processes = [
                common.start(
                    ["-m", __name__, "work", json.dumps(order | {"rank": rank})],
                    {"GLOO_SOCKET_IFNAME": interface},
                )
                for rank in range(order["workers"])
            ]
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()


def contest(task: Callable[..., None], **order: Any) -> Any:
    with started(task, **order) as processes:
        return common.result_of(*processes)


def _launch(order: dict[str, Any]) -> int:
    from paceline.launcher.local import launch
    from paceline.report.view import View
    from paceline.worker.job import Job

    if namespaces := order.get("namespaces"):
        network.enter(namespaces[0])
    if order.get("encrypted"):
        import trustme

        authority, file = trustme.CA(), f"{order['store']}.pem"
        authority.issue_cert("paceline").private_key_and_cert_chain_pem.write_to_path(file)
        authority.cert_pem.write_to_path(file, append=True)
        os.environ["PACELINE_TLS"] = file
    job = Job(
        program=__spec__.name,
        is_module=True,
        arguments=["work", json.dumps(order)],
        workers=order["workers"],
        seed=0,
        out=order.get("out"),
        strategy=common.with_every_worker(order.get("strategy")) if namespaces else None,
        listen=network.ADDRESSES[0] if namespaces else "127.0.0.1",
    )
    return launch(job, View())


def _work(order: dict[str, Any]) -> None:
    rank = order.setdefault("rank", common.launched_address())
    if rank >= 0 and (namespaces := order.get("namespaces")):
        network.enter(namespaces[rank])
    if rank >= 0 and order.get("pinned"):
        common.pin(rank)
    if order.get("tcp"):
        os.environ["PACELINE_HOST"] = str(rank)
    if order["by"] != "paceline" and not order.get("thrifty"):
        from paceline.state.layout import keep_freed_memory

        keep_freed_memory()  # as join does, so that the peers are at their best too
    module, name = order["task"]
    getattr(importlib.import_module(module), name)(order)
    _leave_group()


def _leave_group() -> None:
    """Only once DDP is gone: if it outlives the group, it joins gloo's threads under the GIL."""
    import torch.distributed as dist

    if dist.is_initialized():
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit({"launch": _launch, "work": _work}[sys.argv[1]](json.loads(sys.argv[2])))
