"""What torchrun tells a process. Its store is left alone, since anyone can read and write it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from paceline import linux
from paceline.launcher.engines.task import EngineTask, number_in, port_for, text_in


def task_of(environment: Mapping[str, str]) -> EngineTask | None:
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    size = number_in(environment, "WORLD_SIZE", least=1)
    apart = number_in(environment, "LOCAL_WORLD_SIZE", least=1) < size
    port = number_in(environment, "MASTER_PORT")
    return EngineTask(
        engine="torchrun",
        rank=number_in(environment, "RANK", below=size),
        size=size,
        local_rank=number_in(environment, "LOCAL_RANK"),
        host=text_in(environment, "MASTER_ADDR") if apart else None,
        port=port_for(port),
        key=f"torchrun {environment['TORCHELASTIC_RUN_ID']} at port {port}",
    )


def agent() -> str | None:
    """A name for the torchrun above this process, which gives each of its own a session.

    Its count of restarts would not do: that stays 0 if the failure was on another node, and rises
    if the first attempt was refused because the folder holds some other run.
    """
    try:
        parent = linux.parent_and_start(os.getsid(0))[0]
        return f"torchrun {linux.boot_id()[:8]}-{parent}-{linux.parent_and_start(parent)[1]}"
    except OSError:
        return None


def returns(environment: Mapping[str, str]) -> bool:
    """Whether this node's torchrun has had a process in a run before. From now on it has.

    The mark lies in that torchrun's own folder for logs, above the folders of its attempts.
    """
    with suppress(OSError, IndexError):  # it keeps no logs
        mark = Path(environment.get("TORCHELASTIC_ERROR_FILE", "")).parents[2] / "paceline-joined"
        if mark.exists():
            return True
        mark.touch()
    return environment.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
