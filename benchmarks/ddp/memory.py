"""Peak memory: a worker's against DDP's, and a server's against its bound.

A worker's figure is the peak of private and shared memory over two epochs, in copies of the model.
It includes the holes that freed gradients leave in glibc's heap, which move by a tenth of a model
between runs. A server's peak is transient: it encodes its optimizer state for each worker at the
end.
"""

import json
import os
import re
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.ddp.contestants import started, train

_EPOCHS = 2


def _private_bytes(pid: int) -> int:
    try:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def measured(order: dict[str, Any]) -> None:
    """Note the memory before there is a model, and train."""
    import torch

    from benchmarks import workloads

    warm = workloads.build("tiny_mlp")  # so that what torch loads lazily is in the baseline
    warm.model(warm.rows.x[:2]).sum().backward()
    warm.optimizer.step()
    before = _private_bytes(os.getpid())
    workload = workloads.build(order["workload"])
    if order.get("adam"):
        workload.optimizer = torch.optim.AdamW(workload.model.parameters(), fused=True)
    size = sum(parameter.nbytes for parameter in workload.model.parameters())
    note = Path(order["notes"], f"{order['rank']}.tmp")
    note.write_text(json.dumps([os.getpid(), before, size]))
    note.rename(note.with_suffix(".json"))
    train(order | {"epochs": _EPOCHS}, workload, order["steps"], lambda steps: None)


def _trace(ranks: list[int], **order: Any) -> list[float]:
    """Every 5 ms: these processes' private memory plus all shared memory, in models."""
    trace, shared_before = [], shutil.disk_usage("/dev/shm").used
    order["thrifty"] = True
    with tempfile.TemporaryDirectory() as notes, started(measured, notes=notes, **order) as running:
        files = [Path(notes, f"{rank}.json") for rank in ranks]
        while all(process.poll() is None for process in running):
            time.sleep(0.005)
            if all(file.exists() for file in files):
                noted = [json.loads(file.read_text()) for file in files]
                used = shutil.disk_usage("/dev/shm").used - shared_before
                used += sum(_private_bytes(pid) - before for pid, before, _ in noted)
                trace.append(used / noted[0][2])
        common.results_of(*running)
    return trace


def workers(rounds: int) -> None:
    rows = []
    for label, adam in (("momentum SGD", False), ("AdamW", True)):
        trace = partial(_trace, [0, 1], workload="large_mlp", steps=3, workers=2, adam=adam)
        contestants = [
            {"by": "paceline", "own_loop": True},
            {"by": "paceline", "own_loop": True, "tcp": True},
            {"by": "paceline"},
            {"by": "paceline", "tcp": True},
            {"by": "ddp", "view": False},
            {"by": "ddp"},
        ]
        peaks = [[max(trace(**c)) / 2 for _ in range(min(rounds, 2))] for c in contestants]
        rows.append([label, *(f"{max(values):.2f}" for values in peaks)])
    header = ["optimizer", "one host", "two hosts", "run.step, one host", "run.step, two hosts"]
    header += ["DDP", "DDP, bucket views"]
    common.table("Peak memory a worker, in copies of a 200 MB model. Live.", header, rows)


def server(rounds: int) -> None:
    rows = []
    for label, tcp in (("shared memory", False), ("TCP", True)):
        order = {"workload": "wide_mlp", "steps": 600, "workers": 4, "strategy": "async"}
        trace = _trace([-1], by="paceline", tcp=tcp, **order)
        tenth = len(trace) // 10
        early, late = (statistics.median(trace[n * tenth : (n + 1) * tenth]) for n in (2, 8))
        rows.append([label, f"{early:.2f}", f"{late:.2f}", f"{max(trace):.2f}", 2 + 2 * 4])
    common.table(
        "A server's memory with 4 async workers and momentum SGD over 1,200 updates, in copies of "
        "the model. Live.",
        ["link", "early", "late", "peak", "bound"],
        rows,
    )
