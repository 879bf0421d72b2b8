"""How long training stands still after `kill -9` of one of three workers.

A step is 10 ms of sleep and a tiny model. The pause is the longest gap between two steps of
worker 0 that make progress.
"""

import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import common, network, torchft_setup

STEPS, FATAL_STEP, WORKERS = 100, 50, 3


class Script:
    def __init__(self, folder: str, rank: int, workload: str = "tiny_mlp") -> None:
        from benchmarks import workloads

        self.folder, self.rank = Path(folder), rank
        self.workload = workloads.build(workload)
        self.model, self.optimizer = self.workload.model, self.workload.optimizer

    def loss(self, model: Any, step: int, batch: Any = None) -> Any:
        from torch.nn.functional import cross_entropy

        if self.rank == 1 and step >= FATAL_STEP and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
        x, y = batch or self.workload.rows.__getitems__(list(range(64)))
        return cross_entropy(model(x), y)

    def stamp(self, step: int) -> None:
        if self.rank == 0:
            with (self.folder / "stamps").open("a") as file:
                print(json.dumps([step, time.monotonic()]), file=file)


def with_paceline(folder: str, workload: str, hosts: str) -> None:
    import paceline

    script = Script(folder, common.launched_address(), workload)
    if hosts == "apart":
        os.environ["PACELINE_HOST"] = str(script.rank)
    with paceline.join(script.model, script.optimizer) as run:
        for batch in run.batches(script.workload.loader(STEPS)):
            loss = script.loss(script.model, run.steps, batch)
            loss.backward()
            run.step(loss)
            script.stamp(run.steps)


def with_torchrun(folder: str) -> None:
    """It checkpoints at every step, so that a restart loses nothing."""
    import torch
    import torch.distributed as dist

    script = Script(folder, int(os.environ["RANK"]))
    store = dist.FileStore(f"{folder}/store-{os.environ['TORCHELASTIC_RESTART_COUNT']}", WORKERS)
    dist.init_process_group("gloo", store=store, rank=script.rank, world_size=WORKERS)
    checkpoint, first = script.folder / "checkpoint", 0
    if checkpoint.exists():
        first, weights, state = torch.load(checkpoint)
        script.model.load_state_dict(weights)
        script.optimizer.load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(script.model)
    for step in range(first, STEPS):
        script.loss(model, step).backward()
        script.optimizer.step()
        script.optimizer.zero_grad()
        script.stamp(step + 1)
        if script.rank == 0:
            saved = [step + 1, script.model.state_dict(), script.optimizer.state_dict()]
            torch.save(saved, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
    dist.barrier()
    dist.destroy_process_group()


def with_torchft(folder: str, rank: str, lighthouse: str) -> None:
    import torch.distributed as dist
    import torchft

    script = Script(folder, int(rank))
    dist.FileStore(f"{folder}/start", WORKERS).set(rank, "")
    dist.FileStore(f"{folder}/start", WORKERS).wait([str(r) for r in range(WORKERS)])
    state, load = script.model.state_dict, script.model.load_state_dict
    with torchft_setup.manager(int(rank), lighthouse, state, load, timeout=10) as manager:
        optimizer = torchft.Optimizer(manager, script.optimizer)
        while manager.current_step() < STEPS:
            optimizer.zero_grad()
            script.loss(script.model, manager.current_step()).backward()
            # Not through its DDP wrapper, whose hook raises if a peer dies at the wrong moment.
            for work in [manager.allreduce(p.grad) for p in script.model.parameters()]:
                work.wait()
            optimizer.step()
            script.stamp(manager.current_step())
        os._exit(0)


def _paceline(strategy: str, workload: str, hosts: str, folder: str) -> None:
    flags = ["-n", WORKERS, "--strategy", strategy]
    common.results_of(common.launch(flags, __spec__.name, "with_paceline", folder, workload, hosts))


def _torchrun(folder: str) -> None:
    command = ["-m", "torch.distributed.run", "--nproc-per-node", WORKERS, "--max-restarts", 1]
    command += ["--monitor-interval", 0.05, "--master-addr", "127.0.0.1"]
    command += ["-m", __spec__.name, "with_torchrun", folder]
    common.results_of(common.start(command, {"GLOO_SOCKET_IFNAME": "lo"}))


def _torchft(heartbeat_ms: int | None, folder: str) -> None:
    with torchft_setup.lighthouse(1000, heartbeat_timeout_ms=heartbeat_ms) as address:
        command = ["-m", __spec__.name, "with_torchft", folder]
        workers = [
            common.start([*command, rank, address], {"GLOO_SOCKET_IFNAME": "lo"})
            for rank in range(WORKERS)
        ]
        try:
            common.results_of(workers[0], workers[2], timeout=120)
        finally:
            workers[1].kill()


def _pause(train: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        assert Path(folder, "killed").exists()
        first_seen: dict[int, float] = {}
        for step, when in map(json.loads, Path(folder, "stamps").read_text().splitlines()):
            first_seen.setdefault(step, when)
    times = [when for step, when in first_seen.items() if step > FATAL_STEP - 10]
    return max(later - earlier for earlier, later in pairwise(times))


def after_a_kill(rounds: int) -> None:
    contestants = {
        "paceline, allreduce in one host": partial(_paceline, "sync", "tiny_mlp", "together"),
        "paceline, allreduce over TCP": partial(_paceline, "sync", "tiny_mlp", "apart"),
        "paceline, allreduce in one host, wide MLP": partial(
            _paceline, "sync", "wide_mlp", "together"
        ),
        "paceline, sync:via=server": partial(_paceline, "sync:via=server", "tiny_mlp", "together"),
        "DDP, restarted by torchrun": _torchrun,
    }
    if importlib.util.find_spec("torchft"):
        contestants["torchft"] = partial(_torchft, None)
        contestants["torchft, heartbeat timeout 0.5 s"] = partial(_torchft, 500)
    with network.only_loopback():
        pauses = common.in_turn({k: partial(_pause, v) for k, v in contestants.items()}, rounds)
    rows = [[name, common.spread(values)] for name, values in pauses.items()]
    common.table("Pause after kill -9 of one of 3 workers. Paced, seconds.", ["", "pause"], rows)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
