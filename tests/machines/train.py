"""Trains until the test says that it is enough. Only on the head may it touch the run's folder."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.worker import placement


def build():
    width = int(os.environ.get("WIDTH", "16"))
    layers = nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3)
    model = nn.Sequential(*layers).double()
    model.register_buffer("ballast", torch.randn(int(os.environ.get("BALLAST", "1"))))
    data = TensorDataset(torch.randn(64, 8, dtype=torch.float64), torch.randint(3, (64,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return model, optimizer, DataLoader(data, batch_size=16, shuffle=True)


def plain(seed, steps):
    """The oracle."""
    torch.manual_seed(seed)
    model, optimizer, loader = build()
    assert steps % len(loader) == 0
    for _ in range(steps // len(loader)):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


def keep_out_of(folder):
    def audit(event, arguments):
        if event in ("open", "os.mkdir") and str(arguments[0]).startswith(str(folder)):
            raise AssertionError(f"{arguments[0]} is on another machine")

    sys.addaudithook(audit)


if __name__ == "__main__":
    here, world = os.environ["PACELINE_HOST"], Path.cwd().parent
    if here != "head":
        keep_out_of(world / "run")
    if Path("broken").exists():
        raise ImportError(f"a package is missing on {here}")
    if "HEADROOM" in os.environ:  # as if a split's last process had a GPU with so much
        from paceline.parallel.exchange import member

        last = placement.current.address % 2
        member.headroom = lambda devices: float(os.environ["HEADROOM"]) if last else 100.0
    if Path("needs two").exists() and "stages=1" in placement.current.job.parallel:
        raise MemoryError("the model does not fit in one process")
    micro_batch = int(os.environ.get("MICRO_BATCH", "0")) or None
    model, optimizer, loader = build()
    Path(f"{paceline.role()}-{os.getpid()}.pid").touch()
    Path("trusted").write_text(str(placement.current.trusted))
    with paceline.join(model, optimizer, micro_batch=micro_batch) as run:
        print(f"worker {run.rank} is on {here}")
        for _ in run.epochs(10**6):
            for x, y in run.batches(loader):
                time.sleep(0.01)
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            if run.is_main and (world / "enough").exists():
                run.stop()
    if run.is_main:
        print(f"the main worker is on {here}", end="")
