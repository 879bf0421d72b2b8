"""One machine, DDP and torchft, whose arithmetic does not depend on timing.

So a run's loss is taken without pace on a fast network, and its seconds are those of a few paced
steps on the far hosts, times its steps. Both are cached by their settings.

DDP without PowerSGD is credited with one machine's loss. torchft's defaults here are the best of 18
settings of its period, fragments, delay, mixing weight, outer rate and momentum, on `small`.
"""

import hashlib
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # which each fork would load for its first optimizer
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from benchmarks import latency, network, torchft_setup
from benchmarks.time_to_loss import tasks
from benchmarks.time_to_loss.pace import Pace, Piece
from benchmarks.time_to_loss.setting import Outcome, Setting, parts_of_time
from benchmarks.time_to_loss.tasks import Learner, Task

_LIGHTHOUSE_PORT = 7000
_LATEST = 0.05  # of the time. Beyond it a timing would be unfair to the rival.


@dataclass(frozen=True)
class DDP:
    hook: str = "none"
    rank: int = 8  # of powersgd
    bucket: float = 200  # MiB

    def __post_init__(self) -> None:
        if self.hook not in ("none", "fp16", "powersgd"):
            raise ValueError("hook must be none, fp16 or powersgd")

    @property
    def lossless(self) -> bool:
        """Whether it is credited with one machine's loss, and only timed."""
        return self.hook != "powersgd"

    def timed(self) -> tuple[int, int]:
        """The steps of a warm-up, and those that are timed. PowerSGD starts in the third."""
        return 3 + (self.hook == "powersgd"), 3

    @contextmanager
    def attach(self, learner: Learner, rank: int, addresses: list[str]) -> Iterator[nn.Module]:
        model = nn.parallel.DistributedDataParallel(
            learner.model, init_sync=False, bucket_cap_mb=self.bucket, gradient_as_bucket_view=True
        )
        if self.hook == "fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif self.hook == "powersgd":
            state = powerSGD_hook.PowerSGDState(None, self.rank, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        yield model


@dataclass(frozen=True)
class Torchft:
    """Streaming DiLoCo. It sends float32, since its quantisation needs a GPU.

    The defaults are tuned for a ratio of 10.
    """

    period: int = 120
    fragments: int = 2
    delay: int = 55
    alpha: float = 0.5
    rate: float = 1.0
    momentum: float = 0.5
    lossless = False

    def timed(self) -> tuple[int, int]:
        return self.period // self.fragments, self.period

    @contextmanager
    def attach(self, learner: Learner, rank: int, addresses: list[str]) -> Iterator[nn.Module]:
        os.environ["RUST_LOG"] = "error"  # which is read at the import
        from torchft.local_sgd import DiLoCo

        fragments = [nn.ParameterList() for _ in range(self.fragments)]
        for parameter in sorted(learner.trained, key=torch.numel, reverse=True):
            min(fragments, key=lambda each: sum(map(torch.numel, each))).append(parameter)
        outer = [
            torch.optim.SGD(each, self.rate, self.momentum, nesterov=self.momentum > 0)
            for each in fragments
        ]
        with ExitStack() as stack:
            if rank == 0:
                place = {"host": addresses[0], "port": _LIGHTHOUSE_PORT, "least": len(addresses)}
                patience = {"quorum_tick_ms": 10, "heartbeat_timeout_ms": 600_000}
                stack.enter_context(torchft_setup.lighthouse(100, **place, **patience))
            dist.barrier()
            manager = stack.enter_context(
                torchft_setup.manager(
                    rank,
                    f"http://{addresses[0]}:{_LIGHTHOUSE_PORT}",
                    learner.model.state_dict,
                    learner.model.load_state_dict,
                    timeout=latency.PATIENCE,
                    host=addresses[rank],
                    use_async_quorum=False,
                    init_sync=False,
                )
            )
            with DiLoCo(
                manager,
                fragments,
                learner.optimizer,
                outer,
                self.period,
                use_bucketization=True,
                fragment_sync_delay=self.delay,
                fragment_update_alpha=self.alpha,
            ):
                yield learner.model
            if manager.current_step() != learner.task.steps * self.fragments // self.period:
                raise RuntimeError("torchft has not committed every exchange")
            dist.barrier()


Rival = DDP | Torchft
KINDS: dict[str, type[Rival]] = {"ddp": DDP, "torchft": Torchft}


def parse(text: str) -> Rival:
    """From `name:key=value,...`."""
    name, _, rest = text.partition(":")
    defaults = asdict(KINDS[name]())
    given = dict(pair.split("=") for pair in rest.split(",") if pair)
    return KINDS[name](
        **{
            key: json.loads(value) if key in defaults and key != "hook" else value
            for key, value in given.items()
        }
    )


def alone(task: Task, setting: Setting, cache: Path) -> Outcome:
    """The fastest machine. Its seconds are its pace, with nothing for its optimizer."""

    def learn(rank: int, addresses: list[str]) -> float:
        learner = tasks.build(task, cache)
        learner.train(learner.loader())
        return learner.held_out_loss()

    seconds = task.steps * setting.batch_seconds / max(setting.speeds)
    loss = _cached(cache, ["alone", *_named(task)], lambda: _nearby(1, learn))
    return Outcome(task.steps, loss, seconds, 1.0, 0.0)


def gradient_bytes(task: Task, cache: Path) -> int:
    return _nearby(1, lambda *_: sum(p.nbytes for p in tasks.build(task, cache).trained))


def outcome(rival: Rival, task: Task, setting: Setting, cache: Path) -> Outcome:
    workers = len(setting.speeds)
    if rival.lossless:
        loss = alone(task, setting, cache).loss
    else:
        key = ["loss", repr(rival), workers, *_named(task)]
        loss = _cached(cache, key, lambda: _loss(rival, task, workers, cache))
    key = ["step", repr(rival), task.model, *setting]
    step, busy, late = _cached(cache, key, lambda: _step(rival, task, setting, cache))
    return Outcome(task.steps, loss, step * task.steps, busy, late)


def _loss(rival: Rival, task: Task, workers: int, cache: Path) -> float:
    """Of the mean of the workers' last weights, whose exchange is not charged."""

    def work(rank: int, addresses: list[str]) -> float | None:
        learner = tasks.build(task, cache)
        with rival.attach(learner, rank, addresses) as model:
            learner.train(learner.loader(rank, workers), model)
        for parameter in learner.trained:
            dist.all_reduce(parameter.detach().div_(workers))
        return learner.held_out_loss() if rank == 0 else None

    return _nearby(workers, work)


def _step(rival: Rival, task: Task, setting: Setting, cache: Path) -> tuple[float, float, float]:
    """Only one row of each piece is really computed, so the cores hold nothing up."""
    (warm, timed), workers = rival.timed(), len(setting.speeds)

    def work(rank: int, addresses: list[str]) -> list[Piece]:
        learner = tasks.build(task._replace(steps=warm + timed + 1), cache)
        pace = Pace(learner.trained, setting.pace(rank))
        with rival.attach(learner, rank, addresses) as model:
            learner.train(pace.over(learner.loader(rank, workers), computed=1), model)
        return pace.pieces

    with setting.hosts() as hosts:
        noted = [[Piece(*piece) for piece in pieces] for pieces in _on(hosts, work)]
    seconds = sum(pieces[-1].start - pieces[warm].start for pieces in noted) / workers
    inside = [piece for pieces in noted for piece in pieces[warm:-1]]
    busy, late = parts_of_time(inside, seconds, workers)
    if late > _LATEST:
        raise SystemExit(f"{rival} was {late:.0%} late: use an idle machine, or raise --slow")
    return seconds / timed / setting.slow, busy, late


def _nearby(workers: int, work: Callable[[int, list[str]], Any]) -> Any:
    """The first one's result, on a fast network."""
    with network.switched(workers) as hosts:
        return _on(hosts, work)[0]


def _on(hosts: dict[str, str], work: Callable[[int, list[str]], Any]) -> list[Any]:
    """Fork a member of a gloo group on each host, which saves importing torch.

    This process must never train, since a fork could then not use autograd on a machine with GPUs.
    """

    def member(rank: int, host: str, folder: Path) -> None:
        os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        network.enter(host)
        os.environ["GLOO_SOCKET_IFNAME"] = network.INTERFACE
        store = dist.FileStore(str(folder / "store"), len(hosts))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=len(hosts))
        (folder / str(rank)).write_text(json.dumps(work(rank, list(hosts.values()))))
        dist.barrier()
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        running = {}
        for rank, host in enumerate(hosts):
            arguments = (rank, host, Path(folder))
            process = multiprocessing.get_context("fork").Process(target=member, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            running[process.sentinel] = process
        while running:
            process = running.pop(wait(running)[0])
            process.join()
            if process.exitcode:
                errors = Path(folder, "errors").read_text()
                raise SystemExit(f"a contestant failed:\n{errors[-4000:]}")
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(len(hosts))]


def _named(task: Task) -> Task:
    return task._replace(data=Path(task.data).name)


def _cached(cache: Path, key: list[object], compute: Callable[[], Any]) -> Any:
    path = cache / f"{key[0]}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        path.write_text(json.dumps({"key": key, "value": compute()}))
    return json.loads(path.read_text())["value"]
