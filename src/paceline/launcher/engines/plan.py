"""The job that a task's variables describe, and where its head server is. Every task works it
out."""

import socket
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from paceline.errors import UsageError
from paceline.launcher.engines import slurm, torchrun, variables
from paceline.launcher.engines.task import EngineTask, Origin
from paceline.launcher.folder import earlier_settings
from paceline.launcher.options import make_job
from paceline.net.addresses import Endpoint, is_loopback, parse_endpoint
from paceline.worker.job import Job

PATIENCE = 600.0  # seconds that may lie between the tasks' calls of `join`
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class EnginePlan(Struct, frozen=True):
    job: Job
    head_server: Endpoint  # as tasks dial it. It listens on the job's `listen`
    patience: float
    encrypt: bool = False  # an engine's network is trusted, unless the user says that it is not

    @property
    def widest(self) -> str:
        """The host that says whether a secret is needed."""
        return self.job.listen if is_loopback(self.head_server[0]) else self.head_server[0]


def plan_for(task: EngineTask, origin: Origin, environment: Mapping[str, str]) -> EnginePlan:
    options = variables.options_in(environment, task.size)
    options.out = options.out and origin.path(options.out)
    agent = torchrun.agent() if task.engine == "torchrun" else None
    batch = slurm.job_of(environment)
    try:
        if task.rank == 0 and options.out:
            earlier = (earlier_settings(Path(options.out)) or {}).get("started_by", ())
            options.resume |= agent in earlier or (slurm.requeued(environment) and batch in earlier)
        job = make_job(options, *origin.script())
    except UsageError as error:
        raise UsageError(variables.reworded(str(error))) from None
    listen, head_server = _addresses(task, environment.get("PACELINE_LISTEN"))
    job = replace(
        job,
        workers=0,
        awaited=task.size,
        listen=listen,
        engine=task.key,
        started_by=tuple(filter(None, (agent, batch))),
    )
    encrypt = "--trust-network" in variables.given(environment) and not job.trust_network
    return EnginePlan(job, head_server, max(PATIENCE, job.timeout), encrypt)


def _addresses(task: EngineTask, chosen: str | None) -> tuple[str, Endpoint]:
    """On which the head listens, and at which it is found."""
    if not chosen:
        host = task.host or "127.0.0.1"
        return host if is_loopback(host) else _wildcard_for(host), (host, task.port)
    try:
        host, port = parse_endpoint(chosen)
    except UsageError as error:
        raise UsageError(f"PACELINE_LISTEN: {error}") from None
    if not port:
        raise UsageError("PACELINE_LISTEN needs a port other than 0, which all tasks can know.")
    if is_loopback(host) and task.host and not is_loopback(task.host):
        raise UsageError(
            f"PACELINE_LISTEN is on {host}, which tasks on other machines cannot reach. Use "
            f"0.0.0.0:{port}, or an address of {task.host}."
        )
    return host, ((task.host or _WILDCARDS[host]) if host in _WILDCARDS else host, port)


def _wildcard_for(host: str) -> str:
    """A machine's own name may stand for loopback there, or for an address before a gateway."""
    try:
        families = {entry[0] for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):  # dialling it will say so
        families = set()
    return "::" if families == {socket.AF_INET6} else "0.0.0.0"
