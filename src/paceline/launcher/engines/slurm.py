"""What srun tells a task, and what sbatch and salloc leave in a shell that is no task."""

import os
import re
from collections.abc import Mapping

from paceline.errors import UsageError
from paceline.launcher.engines.task import EngineTask, number_in, port_for, text_in

_SPECIAL_STEPS = 0xFFFFFFF0  # and above: the batch script, the interactive shell, and so on
_STEPS_APART = 17  # so that neighbouring jobs have different ports for their first steps


def task_of(environment: Mapping[str, str]) -> EngineTask | None:
    if "SLURM_STEP_NUM_TASKS" not in environment or _in_shell(environment):
        return None
    if (step := number_in(environment, "SLURM_STEP_ID")) >= _SPECIAL_STEPS:
        return None
    job = number_in(environment, "SLURM_JOB_ID")
    size = number_in(environment, "SLURM_STEP_NUM_TASKS", least=1)
    nodes = number_in(environment, "SLURM_STEP_NUM_NODES", least=1)
    return EngineTask(
        engine="srun",
        rank=number_in(environment, "SLURM_PROCID", below=size),
        size=size,
        local_rank=number_in(environment, "SLURM_LOCALID"),
        host=first_node(text_in(environment, "SLURM_STEP_NODELIST")) if nodes > 1 else None,
        port=port_for(job * _STEPS_APART + step),
        key=f"Slurm step {job}.{step}",
        cores=_cores(environment, -(-size // nodes)),
        sole=size == nodes > 1,
    )


def job_of(environment: Mapping[str, str]) -> str | None:
    """A name that a job keeps when it is requeued."""
    return f"Slurm job {job}" if (job := environment.get("SLURM_JOB_ID")) else None


def requeued(environment: Mapping[str, str]) -> bool:
    return environment.get("SLURM_RESTART_COUNT", "0") != "0"


def tasks_in_job(environment: Mapping[str, str]) -> int:
    text = environment.get("SLURM_NTASKS", "")
    return int(text) if text.isdecimal() else 1


def first_node(nodes: str) -> str:
    """Of a list such as `rack[1-2]n[07-09,12],login`."""
    match = re.match(r"(?:[^,\[\]]|\[\d+[-,\d]*\])+(?=,|$)", nodes)
    if not match:
        raise UsageError(
            f"SLURM_STEP_NODELIST is {nodes!r}, which is not a list of nodes such as gpu[01-04]."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[0])


def _in_shell(environment: Mapping[str, str]) -> bool:
    """Typed at the prompt of `srun --pty`. A step that is started there inherits the port."""
    own = environment.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in environment and not own and os.isatty(0)


def _cores(environment: Mapping[str, str], neighbours: int) -> int | None:
    if (each := environment.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        return max(1, int(each))
    together = environment.get("SLURM_CPUS_ON_NODE", "")
    return max(1, int(together) // neighbours) if together.isdecimal() else None
