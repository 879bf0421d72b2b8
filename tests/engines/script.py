"""A training script that seeds nothing but its data, and the plain loop that is its oracle.

Its argument is a JSON object that says what is to go wrong, once, and on which rank. An
`endless` run stops only after a process has trained that was started after its rank was killed.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

EPOCHS, BATCHES = 3, 4


def build(weights=None):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(16 * BATCHES, 8, dtype=torch.float64, generator=generator)
    data = TensorDataset(x, torch.randint(3, (len(x),), generator=generator))
    model = torch.nn.Linear(8, 3).double()
    if weights:
        model.load_state_dict(weights)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), data


def plain(weights, epochs):
    model, optimizer, data = build(weights)
    for _ in range(epochs):
        for x, y in DataLoader(data, 16):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def own_loop(exits=False):
    """Without a `with` block, so that the run ends with the interpreter."""
    import paceline

    model, optimizer, data = build()
    run = paceline.join(model, optimizer)
    if run.is_main:
        torch.save(model.state_dict(), "first.pt")
    for epoch in run.epochs(10):
        for x, y in run.batches(DataLoader(data, 16)):
            if exits and epoch == 1:
                sys.exit(0)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        if epoch == 2:
            break
    torch.save({"model": model.state_dict(), "steps": run.steps}, f"result-{run.rank}.pt")


def far_apart(far, grouped=False, late=()):
    """Those ranks have a slow link. There is no `with` block, and the loader has a lasting process.

    The `late` ones do not come back to `join` until the run is over.
    """
    import paceline
    from paceline.comm.group import GroupExchange
    from paceline.net.link import Link

    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    if grouped:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    if rank in far:
        if not first_time(f"begun-{rank}") and first_time(f"waiting-{rank}") and rank in late:
            while not Path("over").exists():
                time.sleep(0.02)
        os.environ["PACELINE_HOST"], Link.round_trip = "far", property(lambda link: 0.001)
        gather = GroupExchange.gather
        GroupExchange.gather = lambda *arguments: time.sleep(0.1) or gather(*arguments)
    model, optimizer, data = build()
    loader = DataLoader(data, 16, num_workers=1, persistent_workers=True)
    run = paceline.join(model, optimizer)
    if run.is_main:
        torch.save(model.state_dict(), "first.pt")
    for _ in run.epochs(10**6):
        for x, y in run.batches(loader):
            time.sleep(0.02)
            run.step(run.backward(x, y, loss_fn=F.cross_entropy))
        if run.is_main and Path("returned").exists():
            run.stop()
    torch.save({"model": model.state_dict(), "steps": run.steps}, f"result-{run.rank}.pt")


def main(kill=(), raises=(), endless=False, split=False, patience=None, short=()):
    import paceline
    from paceline.launcher.engines import plan

    plan.PATIENCE = patience or plan.PATIENCE
    rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
    returned = endless and (Path(f"killed-{rank}").exists() or Path("stop").exists())
    model, optimizer, data = build()
    if split:
        data, _ = random_split(data, [48, 16])
    with paceline.join(model, optimizer) as run:
        print(f"hello from {run.rank}", flush=True)
        if run.is_main and first_time("begun"):
            torch.save(model.state_dict(), "first.pt")
        for epoch in run.epochs(10**6 if endless else EPOCHS):
            for x, y in run.batches(DataLoader(data, 16)):
                if epoch >= 1 and run.rank in kill and first_time(f"killed-{run.rank}"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if epoch >= 1 and run.rank in raises and first_time("raised"):
                    raise ValueError("trouble in a piece")
                if epoch >= 1 and run.rank in short:
                    raise torch.OutOfMemoryError(f"no room for {len(x)}")
                if returned:
                    first_time("returned")
                elif endless:
                    time.sleep(0.02)
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            if run.is_main and Path("returned").exists():
                run.stop()
    torch.save({"model": model.state_dict(), "steps": run.steps}, f"result-{run.rank}.pt")


if __name__ == "__main__":
    orders = json.loads(sys.argv[1]) if sys.argv[1:] else {}
    script = own_loop if orders.pop("own_loop", False) else main
    (far_apart if "far" in orders else script)(**orders)
