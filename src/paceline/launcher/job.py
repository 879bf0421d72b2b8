"""What to launch."""

import hashlib
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from paceline.cluster.description import Cluster
from paceline.coordinator.limits import Limit
from paceline.coordinator.messages import Ending, name_of
from paceline.net.addresses import Endpoint
from paceline.net.head_server_messages import Script
from paceline.net.secret import Secret
from paceline.recovery.journal.line import Succession
from paceline.report.view import View
from paceline.worker.resume.remote_store import RemoteStore


class Job(Struct, frozen=True, kw_only=True):
    program: str  # a script's path, or a module's name
    is_module: bool = False
    arguments: list[str]
    workers: int  # on the launcher's machine. Under a split, every count here is of processes
    servers: int = 1  # if the strategy uses any
    servers_elsewhere: bool = False  # they wait for room on other machines, even a lone one
    replicas: int = 1  # servers that hold each shard
    strategy: str | None = None
    compress: str | None = None
    parallel: str | None = None
    seed: int
    timeout: float = 30.0
    stagger: bool = False
    out: str | None = None
    tensorboard: bool = False
    listen: str = "127.0.0.1"
    trust_network: bool = False
    cluster: Cluster | None = None
    simulated: bool = False
    duration: float | None = None  # virtual seconds after which a simulated run is stopped
    most_steps: int | None = None  # likewise
    evaluate_every: float | None = None  # virtual seconds
    batch_seconds: float | None = None  # as measured, if the cluster needs that
    checkpoint_seconds: float | None = None
    checkpoint_steps: int | None = None
    thrifty: bool = False  # nobody has asked for that interval, so a slow link may stretch it
    resume: bool = False
    min_workers: int = 1
    max_restarts: int = 0
    etcd: tuple[str, ...] = ()
    awaited: int = 0  # founders that other machines are to bring
    resizable: bool = False  # its founders are one group, which may go on with `min_workers`
    engine: str | None = None  # its name for the job, if torchrun or srun has started the workers
    started_by: tuple[str, ...] = ()  # names by which that engine's restart knows its own folder

    @property
    def founders(self) -> int:
        """The workers that are there from the start."""
        return self.cluster.founders if self.cluster else self.workers + self.awaited

    @property
    def saves(self) -> bool:
        return bool(self.out and (self.checkpoint_seconds or self.checkpoint_steps))

    @property
    def checkpoint_dir(self) -> Path:
        assert self.out
        return Path(self.out, "checkpoints")

    @property
    def digest(self) -> str | None:
        """Of the script's own file."""
        return self.script.digest

    @property
    def script(self) -> Script:
        script = describe_script(self.program, self.is_module, self.arguments)
        return Script(script.name, script.digest, script.arguments, self.engine)

    @property
    def model_file(self) -> Path | None:
        return Path(self.out, "model.safetensors") if self.out else None


def misfit(job: Job, size: int) -> str | None:
    """Why the job's processes cannot make groups of that size, if they cannot."""
    counts = {"--min-workers": job.min_workers} if job.min_workers > 1 or not job.workers else {}
    if job.resizable:
        return None
    if job.engine:
        counts = {"the number of tasks": job.founders} | (counts if job.min_workers > 1 else {})
    elif job.cluster:
        counts["the number of workers in the cluster file"] = len(job.cluster.workers)
        counts["the number of the cluster file's workers without join"] = job.founders
    else:
        counts["-n"] = job.founders
    reasons = (indivisible(what, count, size) for what, count in counts.items())
    return next(filter(None, reasons), None)


def indivisible(what: str, count: int, size: int) -> str | None:
    if not (rest := count % size):
        return None
    near = " or ".join(str(n) for n in (count - rest, count - rest + size) if n)
    return (
        f"under this split a worker is a group of {size} processes, and {what}, which counts "
        f"processes, is {count}. Make it {near}."
    )


def describe_script(program: str, is_module: bool, arguments: list[str]) -> Script:
    digest = None
    if not is_module:
        with suppress(OSError):  # it will say so when it is run
            digest = hashlib.sha256(Path(program).read_bytes()).hexdigest()[:12]
    return Script(Path(program).name, digest, arguments)


class ProcessSpec(Struct, frozen=True):
    """One process of a job. With no address, it is a coordinator that runs no script."""

    address: int | None
    job: Job
    servers: int
    coordinator: Endpoint
    secret: Secret
    environment: dict[str, str]
    life: int = 0  # how many processes have had this address before
    checkpoint: str | None = None  # that the run goes on from
    finished_before: Ending | None = None  # how an earlier launch of this script has ended there
    launcher: int = 0  # its process
    succession: Succession | None = None
    post: int = 0  # tells apart coordinators that run at once
    remote_store: RemoteStore | None = None  # for those on other machines
    size: int = 1  # the processes of a worker, once a script has said
    limits: dict[int, Limit] = {}  # that earlier attempts have found

    @property
    def title(self) -> str:
        """For the user. It may change while the process runs, as `name` does not."""
        if self.size == 1 or self.address is None or self.address < 0:
            return self.name
        return f"{name_of(self.address // self.size)}, process {self.address % self.size}"

    @property
    def name(self) -> str:
        if self.address is not None:
            return name_of(self.address)
        return f"coordinator {self.post}" if self.job.etcd else "coordinator"


class ExitStatus(Struct, frozen=True):
    """A process has started or, if there is a status, ended. A negative one is a signal."""

    name: str
    pid: int
    status: int | None


class Edits:
    """Each process reads the script when it starts, so one that starts late may run another."""

    """Sees only the script's own file, and not what that imports."""

    def __init__(self, program: str, is_module: bool, view: View) -> None:
        self._program = program
        self._is_module = is_module
        self._view = view
        self._known = self._digest()

    def remark(self, name: str) -> None:
        """Before the process `name` starts on this machine. Each edit is told once."""
        if (digest := self._digest()) != self._known:
            self._known = digest
            self._view.note(
                f"warning: {self._program} has been edited since the run began. From {name} on, "
                "processes that start run the new text, and any others keep to the old"
            )

    def _digest(self) -> str | None:
        return describe_script(self._program, self._is_module, []).digest
