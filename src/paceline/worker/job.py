"""The settings of a run. The command makes them once, and every process is given them whole."""

import hashlib
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from paceline.cluster.description import Cluster
from paceline.net.head_server_messages import Script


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


def describe_script(program: str, is_module: bool, arguments: list[str]) -> Script:
    digest = None
    if not is_module:
        with suppress(OSError):  # it will say so when it is run
            digest = hashlib.sha256(Path(program).read_bytes()).hexdigest()[:12]
    return Script(Path(program).name, digest, arguments)
