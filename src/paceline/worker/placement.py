"""What a launcher tells a process about its place in a run."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from paceline.coordinator.messages import Ending
from paceline.coordinator.pauses import RecoverySettings
from paceline.net.addresses import Endpoint
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.recovery.journal.line import Succession
from paceline.worker.job import Job
from paceline.worker.resume.remote_store import RemoteStore

if TYPE_CHECKING:
    from paceline.comm.virtual.world import World
    from paceline.worker.worker import Worker


@dataclass
class Placement:
    """The run's settings are in `job`. The rest is this process's own."""

    job: Job
    address: int  # a worker's rank, or a server's negative number
    workers: int  # Under a split, this and `address` count processes
    servers: int
    coordinator: Endpoint
    secret: Secret
    launcher: Link
    listener: socket.socket | None  # the coordinator's, in the process that is to hold it
    succession: Succession | None = None  # if there is a folder for the coordinator's journal
    life: int = 0  # how many processes have had this address before
    recovery: RecoverySettings | None = None
    checkpoint: Path | None = None  # that the run goes on from
    finished_before: Ending | None = None  # how an earlier launch of this script has ended there
    remote_store: RemoteStore | None = None  # if the run's folder is another machine's
    inherits: bool = False  # it is a fork of a caller, which may have built the model
    on_notice: Callable[[], None] | None = None  # at SIGTERM, if a checkpoint needs this process
    joined: bool = False
    is_main: Callable[[], bool] = bool  # once it has joined, also after the run
    finished: Callable[[], bool] = bool  # whether it has stayed to the run's good end

    @property
    def trusted(self) -> bool:
        """Whether tensors may travel unprotected, as through NCCL."""
        return self.job.trust_network or not self.secret.encrypted

    @property
    def checkpoint_dir(self) -> Path | None:
        """Where checkpoints are written, if any are."""
        return self.job.checkpoint_dir if self.job.saves else None

    def open_checkpoint(self) -> AbstractContextManager[Path]:
        """Where this process can read it meanwhile."""
        assert self.checkpoint
        if self.remote_store:
            return self.remote_store.borrowing(self.checkpoint, self.address)
        return nullcontext(self.checkpoint)


@dataclass
class Simulation:
    """The script stands for all the workers of a virtual cluster."""

    world: "World"
    job: Job
    joined: bool = False
    on_join: Callable[["Worker", list[str]], None] | None = None
    """Is given the worker, and those of `compress` and `parallel` that the script sets."""


current: Placement | Simulation | None = None
"""Set by the launcher before the script starts. None in a script that was run by itself."""

seek: Callable[[], Placement | None] = lambda: None  # noqa: E731
"""Finds the run of a process that another engine has started, if one has, and sets `current`."""

rehearsal: "Callable[[Worker, str | None], Any] | None" = None
"""Under `paceline plan`, makes what `join` returns. It is given the script's `parallel=`."""


def role() -> Literal["worker", "server"]:
    """What this process will be once it calls `join`. A server need not load any data."""
    return "server" if isinstance(current, Placement) and current.address < 0 else "worker"
