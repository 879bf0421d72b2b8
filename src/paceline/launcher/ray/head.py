"""Runs a job whose workers are Ray's actors. This process is the head."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from paceline.errors import RunFailed, UsageError
from paceline.extras import require
from paceline.launcher.head_server import HeadServer, Hosting
from paceline.launcher.local import launch
from paceline.launcher.ray.messages import (
    LARGEST,
    Connected,
    Demand,
    DriverRemark,
    Failure,
    Invitation,
    News,
)
from paceline.net.addresses import format_endpoint, own_host, parse_endpoint
from paceline.net.loop import wait_for
from paceline.net.secret import new_secret, secret_for_ray
from paceline.report.events import EVENTS, SETTINGS
from paceline.report.view import View
from paceline.worker.job import Job

_REMARK_AFTER = 10.0  # seconds
_LONGEST_START = 300.0  # with the upload of the working directory
_GRACE = 5.0

_OF_A_RUN = ("checkpoints", "journal", "logs", "model.safetensors", EVENTS, SETTINGS)


def launch_on_ray(job: Job, demand: Demand, view: View) -> int:
    elsewhere = job.servers * job.replicas > 1  # a lone server shares the coordinator's process
    demand = replace(
        demand,
        address=_checked(demand.address),
        shards=job.servers if elsewhere else 0,
        replicas=job.replicas,
        excludes=excludes(job),
    )
    program, known = shipped_program(job), secret_for_ray()
    secret = known or new_secret()
    require("ray", "--ray")
    with ExitStack() as stack:
        driver = _DriverProcess(demand, view, stack)
        job = replace(
            job,
            program=program,
            workers=0,
            awaited=demand.least,
            servers_elsewhere=elsewhere,
            listen=own_host(driver.connect()),
        )

        def invite(head_server: HeadServer) -> None:
            driver.tell(Invitation(head_server.endpoint, secret.key, secret.tls))
            if known:
                view.note(
                    f"`paceline status {format_endpoint(head_server.endpoint)}` shows this run"
                )

        return launch(job, view, Hosting(secret, port=0, listening=invite, turn=driver.turn))


def _checked(address: str) -> str:
    """Only addresses that make Ray connect: given `local`, or nothing, it would start a cluster."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if "://" in address:
        raise UsageError(
            f"{address} is not the address of a Ray cluster's head. The command must run on one of "
            "the cluster's nodes, with --ray HOST:PORT as `ray start` prints it, or --ray auto."
        )
    if address != "auto":
        try:
            parse_endpoint(address)
        except UsageError:
            raise UsageError(
                f"{address!r} is not the address of a Ray cluster. Give HOST:PORT as `ray start` "
                "prints it, or auto. paceline starts no cluster itself."
            ) from None
    return address


class _DriverProcess:
    """The launcher's hold on the process that is connected to Ray."""

    def __init__(self, demand: Demand, view: View, stack: ExitStack) -> None:
        self._where = "Ray" if demand.address == "auto" else f"Ray at {demand.address}"
        self._view = view
        self._output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connected = False
        module = "paceline.launcher.ray.driver"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the launcher to act on
            )
        stack.callback(self._close)
        self.tell(demand)

    def tell(self, message: Demand | Invitation) -> None:
        with suppress(ConnectionError):  # the next turn finds it gone
            self._socket.send(msgspec.msgpack.encode(message))

    def connect(self) -> str:
        """Returns the address at which the other nodes reach this one."""
        deadline = time.monotonic() + _LONGEST_START
        while time.monotonic() < deadline:
            match self._hear(_REMARK_AFTER):
                case Connected(host):
                    self._connected = True
                    return host
                case Failure(reason):
                    raise UsageError(reason)
                case DriverRemark(text):
                    self._view.note(text)
                case None:
                    self._view.note(
                        f"waiting for {self._where} to answer, and to take the working directory"
                    )
        raise UsageError(f"{self._where} has not answered in {_LONGEST_START:g} s")

    def turn(self, head_server: HeadServer) -> None:
        match self._hear(0):
            case DriverRemark(text):
                self._view.note(text)
            case Failure(reason):
                raise RunFailed(reason)

    def _hear(self, timeout: float) -> News | None:
        if not wait_for([self._socket.fileno()], timeout=timeout):
            return None
        with suppress(ConnectionError):
            if data := self._socket.recv(LARGEST):
                news: News = msgspec.msgpack.decode(data, type=News)
                return news
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 4096, max(0, size - 4096))
        lines = tail.decode(errors="replace").strip().splitlines()
        last = f". The last that Ray wrote: {lines[-1]}" if lines else ""
        return Failure(f"the connection to {self._where} is lost{last}")

    def _close(self) -> None:
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE if self._connected else 0)
        self._process.kill()
        self._process.wait()


def shipped_program(job: Job) -> str:
    if job.is_module:
        return job.program
    if (inside := _inside(Path(job.program))) is None:
        raise UsageError(
            f"only the working directory is shipped to Ray's nodes, and {job.program} is outside "
            "it. Run the command in a folder that holds the script."
        )
    return str(inside)


def excludes(job: Job) -> tuple[str, ...]:
    """The run's folder, those of earlier runs beside it, and paceline's files of secrets."""
    names = ("PACELINE_SECRET_FILE", "PACELINE_TLS")
    paths = [Path(file).expanduser() for name in names if (file := os.environ.get(name))]
    if job.out:
        out = Path(job.out)
        runs = {out, *(log.parent for log in out.parent.glob(f"*/{EVENTS}"))}
        for run in sorted(runs):
            has_code = _inside(run) == Path() or run in Path(job.program).absolute().parents
            paths += [run / name for name in _OF_A_RUN] if has_code else [run]
    found = [inside for path in paths if (inside := _inside(path))]
    return tuple("/" + re.sub(r"[][\\*? ]", r"\\\g<0>", str(path)) for path in found)


def _inside(path: Path) -> Path | None:
    """Its name in the working directory. Ray follows the links that it finds there."""
    for whole in (Path(os.path.abspath(path)), path.resolve()):
        if whole.is_relative_to(Path.cwd()):
            return whole.relative_to(Path.cwd())
    return None
