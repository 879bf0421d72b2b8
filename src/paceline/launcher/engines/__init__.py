"""Processes that torchrun or srun has started. Rank 0 starts a head, and all enlist at its head
server.

Every import of paceline passes through here, so the rest is imported only when it is needed.
"""

import os
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from paceline.errors import UsageError
from paceline.launcher.engines import slurm, torchrun, variables
from paceline.launcher.engines.task import EngineTask, Origin
from paceline.worker import placement

_OTHERS = (  # a rank, and how many there are, from launchers that paceline cannot work with
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def find_task(environment: Mapping[str, str]) -> EngineTask | None:
    """None if this process is on its own. torchrun comes first, because srun may have run it."""
    task = torchrun.task_of(environment) or slurm.task_of(environment)
    if task and (task.size > 1 or task.engine == "torchrun"):
        return task
    for rank, size in _OTHERS:
        if rank in environment and environment.get(size, "1") != "1":
            raise UsageError(
                f"{rank} and {size} say that this is one of {environment[size]} processes, but "
                "neither torchrun nor srun has started them, so each would train alone. Use one of "
                f"those, or paceline run. For one plain worker, unset {rank}."
            )
    return task


def prepare() -> None:
    """On import, which is as early as paceline has a say in a process that it has not started."""
    placement.seek = partial(_seek, Origin())
    with suppress(UsageError):  # `join` raises it
        if task := find_task(os.environ):
            if task.local_rank:
                _prefer_gpu(task.local_rank)
            if "--seed" in variables.given(os.environ):
                from paceline.state.randomness import seed_all

                seed_all(variables.options_in(os.environ, task.size).seed)


def _prefer_gpu(local_rank: int) -> None:
    """Make "cuda" mean this task's own device, once CUDA starts. The script may choose again."""
    import torch

    if not torch.cuda.is_initialized():
        torch.cuda._lazy_call(lambda: torch.cuda.set_device(local_rank % torch.cuda.device_count()))


def _is_imported_again() -> bool:
    """Whether this is a loader's process that runs the script to find its classes, as it does by
    default from Python 3.14 on. It has the engine's variables, and is no task."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_globals.get("__name__") == "__mp_main__" and frame.f_code.co_name == "<module>"
        for frame in frames
    )


def _seek(origin: Origin) -> placement.Placement | None:
    if _is_imported_again():
        return None
    task, flags = find_task(os.environ), variables.given(os.environ)
    if task and (task.size > 1 or flags):
        from paceline.launcher.engines.enlisting import take_place

        return take_place(task, origin)
    if not task and (tasks := slurm.tasks_in_job(os.environ)) > 1:
        _say(f"this is one worker, in a Slurm job of {tasks} tasks. For all, start it with srun")
    if flags:
        names = ", ".join(map(variables.variable_for, flags))
        _say(f"without torchrun or srun, these have no effect: {names}")
    return None


def _say(text: str) -> None:
    print(f"paceline: {text}", file=sys.stderr, flush=True)
