"""Throughput while one of four paced workers is killed and started again every 15 s.

The rules are the same for all contestants:

- A sample takes a worker 1 ms of sleep, and a step of four workers has 256 samples.
- Only committed samples count, and those that are redone count once.
- A worker is dead from the signal until its successor has built its model and is about to call the
  library. Otherwise it is live, also while it waits, and also if the contestant restarts it.
- The live workers could give the contestant's own rate before the first kill, times their share
  of the four.
- Workers are forked from a process that has imported torch, as paceline's launcher does it.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common, network, torchft_setup
from benchmarks.board import Board, wait_until
from benchmarks.recovery import endless

PERIOD, WORKERS = 15.0, 4
_PACE = 0.001  # seconds a sample
_PART = 64  # samples. The board counts these, since a step of torchft has one from each worker
_EPOCH = 235  # steps, as of MNIST
_CALM = 5.0  # seconds


class Script:
    def __init__(self, folder: str, rank: int) -> None:
        from benchmarks import workloads

        self.board, self.workload = Board(folder), workloads.build("tiny_mlp")
        self.model, self.optimizer = self.workload.model, self.workload.optimizer
        while self.board.closed == rank + 1:
            time.sleep(0.01)
        self.board.sign(rank)

    def loss(self, model: Any, batch: Any = None) -> Any:
        from torch.nn.functional import cross_entropy

        x, y = batch or self.workload.rows.__getitems__(list(range(_PART)))
        time.sleep(_PACE * len(x))
        return cross_entropy(model(x), y)

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def with_paceline(folder: str) -> None:
    """Its workers share no memory, so they sum over TCP as the others do."""
    import paceline

    script = Script(folder, rank := common.launched_address())
    os.environ["PACELINE_HOST"] = str(rank)
    with paceline.join(script.model, script.optimizer) as run:
        for _ in run.epochs(1000):
            for batch in run.batches(script.workload.loader(_EPOCH)):
                loss = script.loss(script.model, batch)
                loss.backward()
                run.step(loss)
                script.board.reach(run.steps * WORKERS)


def with_torchrun(folder: str) -> None:
    """It checkpoints at every step, so that a restart loses next to nothing."""
    import torch
    import torch.distributed as dist

    from paceline.launcher.fork_server import bind_to

    bind_to(os.getppid())
    script = Script(folder, rank := int(os.environ["RANK"]))
    store = dist.FileStore(f"{folder}/store-{os.environ['TORCHELASTIC_RESTART_COUNT']}", WORKERS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORKERS)
    checkpoint, steps = Path(folder, "checkpoint"), 0
    if checkpoint.exists():
        steps, state = torch.load(checkpoint)
        script.load(state)
    model = torch.nn.parallel.DistributedDataParallel(script.model)
    while True:
        script.loss(model).backward()
        script.optimizer.step()
        script.optimizer.zero_grad()
        script.board.reach((steps := steps + 1) * WORKERS)
        if rank == 0:
            torch.save([steps, script.state()], checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)


def with_torchft(folder: str, rank: int, lighthouse: str) -> None:
    import torchft
    from torch.nn.utils import parameters_to_vector

    script = Script(folder, rank)
    with torchft_setup.manager(
        rank,
        lighthouse,
        script.state,
        script.load,
        timeout=2,
        heartbeat_interval=timedelta(milliseconds=50),
    ) as manager:
        optimizer = torchft.Optimizer(manager, script.optimizer)
        while True:
            optimizer.zero_grad()
            script.loss(script.model).backward()
            # Not through its DDP wrapper, whose hook raises if a peer dies at the wrong moment.
            gradients = [parameter.grad for parameter in script.model.parameters()]
            manager.allreduce(flat := parameters_to_vector(gradients)).wait()
            parts = flat.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view_as(gradient))
            optimizer.step()
            script.board.reach(manager.batches_committed())


def start_torchrun(folder: str) -> None:
    import torch._dynamo  # noqa: F401
    from torch.distributed import run

    flags = ["--nproc-per-node", WORKERS, "--max-restarts", 1000, "--monitor-interval", 0.05]
    flags += ["--master-addr", "127.0.0.1", "--start-method", "fork", "--run-path"]
    run.main([*map(str, flags), __file__, "with_torchrun", folder])


def start_torchft(folder: str, lighthouse: str) -> None:
    """It has no launcher of its own."""
    import torch._dynamo  # noqa: F401
    import torchft  # noqa: F401

    from paceline.launcher.fork_server import bind_to

    parent, ranks, lacking = os.getpid(), {}, list(range(WORKERS))
    while True:
        for rank in lacking:
            if not (pid := os.fork()):
                bind_to(parent)
                with_torchft(folder, rank, lighthouse)
            ranks[pid] = rank
        lacking = [ranks.pop(os.wait()[0])]


def _rate(board: Board, first: float) -> float:
    """Samples a second since then."""
    (first, start), *_, (last, end) = board.stamps(first, board.steps)
    return (last - first) * _PART / (end - start)


class Churn(NamedTuple):
    calm: float  # samples a second before the first kill
    rate: float  # and from then on
    live: float  # workers, on average
    pauses: list[float]  # the longest of each period, in seconds


def measure(command: list[object], kills: int, away: float = 0.0, period: float = PERIOD) -> Churn:
    with endless.started(command, GLOO_SOCKET_IFNAME="lo") as board:
        wait_until(lambda: len(board.running("worker")) == WORKERS, "the workers")
        first = board.advance(25 * WORKERS)
        time.sleep(_CALM)
        calm, dead, pauses = _rate(board, first), 0.0, []
        first, began = board.steps, time.monotonic()
        for number in range(kills):
            rank, before, signed = number % WORKERS, board.steps, len(board.roster())
            board.closed = rank + 1
            board.running("worker")[f"worker {rank}"].kill()
            killed = time.monotonic()
            time.sleep(away)
            board.closed = 0
            time.sleep(began + (number + 1) * period - time.monotonic())
            back = [when for address, _, when in board.roster()[signed:] if address == rank]
            dead += min(back, default=time.monotonic()) - killed
            pauses.append(max(board.gaps(before, board.steps), default=period))
        seconds = time.monotonic() - began
        rate, live = (board.steps - first) * _PART / seconds, WORKERS - dead / seconds
    return Churn(calm, rate, live, pauses)


def _row(title: str, churn: Churn) -> list[str]:
    calm, rate, live, pauses = churn
    shares = [f"{rate / (calm * workers / WORKERS):.1%}" for workers in (live, WORKERS)]
    return [title, f"{calm:,.0f}", f"{rate:,.0f}", f"{live:.2f}", *shares, common.spread(pauses)]


@contextmanager
def contestants() -> Iterator[dict[str, list[object]]]:
    """Gives their commands by title. It cuts this process off from the network for good."""
    flags = ["-n", WORKERS, "--max-restarts", 1000, "--out", "{}/run"]
    commands = {
        "paceline": ["-m", "paceline", "run", *flags, "-m", __name__, "with_paceline", "{}"],
        "DDP, restarted by torchrun": ["-m", __name__, "start_torchrun", "{}"],
    }
    with network.only_loopback(), ExitStack() as stack:
        if importlib.util.find_spec("torchft"):
            lighthouse = torchft_setup.lighthouse(100, quorum_tick_ms=10, heartbeat_timeout_ms=250)
            address = stack.enter_context(lighthouse)
            title = "torchft, join timeout 0.1 s"
            commands[title] = ["-m", __name__, "start_torchft", "{}", address]
        yield commands


def compare(kills: int, away: float) -> None:
    with contestants() as commands:
        common.table(
            f"One of {WORKERS} workers is killed every {PERIOD:g} s, {kills} times, and started "
            f"again {f'after {away:g} s' if away else 'at once'}. Paced, samples/s.",
            [
                "",
                "undisturbed",
                "with kills",
                "live workers",
                "of what the live could give",
                "of undisturbed",
                "longest pause of a period, s",
            ],
            (_row(title, measure(command, kills, away)) for title, command in commands.items()),
        )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
