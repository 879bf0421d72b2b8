"""A task's way into the run, and rank 0's care for the head."""

import atexit
import os
import subprocess
import sys
import time
from contextlib import suppress
from types import TracebackType

import msgspec
import torch

from paceline.errors import ProtocolError, RunFailed, Unreachable, WorkerSetAside
from paceline.launcher import machine
from paceline.launcher.engines import slurm, torchrun
from paceline.launcher.engines.plan import EnginePlan, plan_for
from paceline.launcher.engines.task import EngineTask, Origin
from paceline.launcher.enlist import enlist
from paceline.net.addresses import format_endpoint
from paceline.net.secret import read_secret
from paceline.worker import placement
from paceline.worker.placement import Placement

_RETRY = 0.1  # seconds
_FIRST_REMARK, _LATER_REMARKS = 10.0, 60.0
_LAST_WORDS = 5.0  # for a head whose run has failed. If it stays longer, others train on
_STALE = (
    ". If rank 0 has moved, torchrun may have kept its old address. "
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 prevents that"
)


def take_place(task: EngineTask, origin: Origin) -> Placement:
    plan = plan_for(task, origin, os.environ)
    place = _enlist(task, plan, origin)
    if not task.local_rank:
        _warn_of_lost_work(task, plan, place)
    return place


def _warn_of_lost_work(task: EngineTask, plan: EnginePlan, place: Placement) -> None:
    """On every node, since rank 0 may now be on one that knows nothing of the earlier attempt."""
    again = (torchrun.returns if task.engine == "torchrun" else slurm.requeued)(os.environ)
    if not again or place.life or place.checkpoint:
        return
    cause = "there is no PACELINE_OUT to keep checkpoints in"
    if plan.job.out:
        cause = (
            f"rank 0 has found no checkpoint in {plan.job.out}. If it has moved to another node, "
            "the earlier ones are still on the old one. Put PACELINE_OUT on a file system that all "
            "nodes share, and set PACELINE_RESUME=1"
        )
    _say(f"warning: the job has been restarted, and TRAINING STARTS AGAIN FROM STEP 0: {cause}")


def _enlist(task: EngineTask, plan: EnginePlan, origin: Origin) -> Placement:
    secret = read_secret(plan.widest)
    if task.cores and machine.thread_environment(1):
        torch.set_num_threads(min(task.cores, torch.get_num_threads()))
    _shorten_consequences(task.rank, origin)
    if origin.again:
        try:
            return enlist(plan.head_server, secret, task.rank, script=plan.job.script)
        except Unreachable as error:
            _say(f"worker {task.rank} ends, as the run has ended or cannot be reached: {error}")
            raise SystemExit(0) from None
    head: _HeadProcess | None = None
    started, where = time.monotonic(), format_endpoint(plan.head_server)
    remark_at = _FIRST_REMARK
    while True:
        try:
            return enlist(plan.head_server, secret, task.rank, script=plan.job.script)
        except ProtocolError as error:
            hint = "If the port is not this job's, name another HOST:PORT in PACELINE_LISTEN"
            raise RunFailed(f"{str(error).rstrip('.')}. {hint}") from None
        except Unreachable as error:
            trouble = str(error)
        # A rank 0 that has been started again finds its head, if the others have trained on.
        if task.rank == 0 and head is None:
            head = _HeadProcess(plan, origin, task.sole)
        if head and head.process.poll() is not None:
            raise RunFailed("the run could not begin: its head has ended")
        if (waited := time.monotonic() - started) > plan.patience:
            raise RunFailed(f"rank 0 has begun no run at {where} in {plan.patience:g} s: {trouble}")
        if waited > remark_at:
            remark_at += _LATER_REMARKS
            awaited = "its head" if head else "rank 0 to reach paceline.join"
            cause = trouble.partition(". ")[0]
            stale = task.engine == "torchrun" and task.host and not head
            _say(f"worker {task.rank} is waiting for {awaited} ({cause}){_STALE if stale else ''}")
        time.sleep(_RETRY)


class _HeadProcess:
    """Made before `enlist` succeeds, so that the head hears of the exit before it is waited for."""

    def __init__(self, plan: EnginePlan, origin: Origin, sole: bool) -> None:
        self._pid = os.getpid()
        self._sole = sole
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "paceline.launcher.engines.head", str(self._pid)],
            stdin=subprocess.PIPE,
            cwd=origin.folder,
            env=os.environ | {"PACELINE_SEED": ""},  # or it would import torch, to seed it
            start_new_session=True,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as orders:
            orders.write(msgspec.msgpack.encode(plan))
        atexit.register(self._wait)

    def _wait(self) -> None:
        if os.getpid() != self._pid:
            return
        place = placement.current
        finished = isinstance(place, Placement) and place.finished()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(None if finished else _LAST_WORDS)
        if self._sole and self.process.returncode is None:
            _say("worker 0 has left the run, and stays until its end, as Slurm would end the head")
            self.process.wait()
        if finished and self.process.returncode and not hasattr(sys, "last_value"):
            os._exit(1)  # the engine must hear of it, as when the model was not written


def _shorten_consequences(rank: int, origin: Origin) -> None:
    """The end of the run reaches every task. A line from each is enough."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, WorkerSetAside):
            atexit.register(origin.run_again)  # by when a run without a block has been ended
        elif isinstance(error, RunFailed):
            _say(f"worker {rank} ends: {error}")
        else:
            earlier(kind, error, trace)

    sys.excepthook = hook


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"paceline: {text}\n".encode(errors="replace"))
