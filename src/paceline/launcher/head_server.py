"""The head's listener, at which other machines enrol. It outlasts coordinators and attempts.

The event loop talks to them, so a launcher that is busy does not pass for a dead one, and no
machine can block it. What they say reaches the launcher's thread through `collect`.
"""

import itertools
import math
import shlex
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.status import Status
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import PacelineError
from paceline.launcher.transfers import Transfers
from paceline.net.addresses import Endpoint, endpoint_of, format_endpoint, listen
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.head_server_messages import (
    CallBack,
    CopyCheckpoint,
    Ended,
    Enrolled,
    FileRequest,
    Leaving,
    Printed,
    Register,
    Said,
    Script,
    Shutdown,
    StatusReply,
)
from paceline.net.hub import Closed, Hub
from paceline.net.loop import Bell, background
from paceline.net.messages import Inquiry
from paceline.net.relay import Relay
from paceline.net.secret import HEAD, Head, Secret
from paceline.net.shared import host_identity
from paceline.recovery.checkpoint.manifest import open_checkpoint
from paceline.report.progress import Progress
from paceline.report.view import View, counted
from paceline.worker.job import Job

_SLACK = 1.0  # seconds beyond the timeout, so that the coordinator's verdict comes first
_LAST_WORDS = 1.0  # for agents to hang up
REFUSED = 2  # an agent's exit status


@dataclass
class Hosting:
    """Gives a launch a head server, on `port` of the job's `listen`.

    Both callbacks run in the launcher's thread and must not block. `RunFailed` ends the run.

    Args:
        port: 0 for any.
        listening: called once, before any process starts.
        turn: called at least ten times a second while an attempt runs.
    """

    secret: Secret
    port: int = 0
    listening: Callable[["HeadServer"], None] = lambda head_server: None
    turn: Callable[["HeadServer"], None] = lambda head_server: None


@dataclass(eq=False)
class EnrolledMachine:
    """An agent, as the head knows it."""

    offer: Register
    connection: Connection
    id: str  # in the endpoints of its listeners
    name: str = ""
    relayed: bool = False  # the user has been told that the relay carries bytes to it
    copied: Path | None = None  # the last checkpoint that it has been told to copy
    present: bool = True
    leaving: bool = False
    since: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    received: int = 0  # bytes, by then
    silent_at: float = -math.inf  # when it had last been silent for half of the timeout

    @property
    def available(self) -> bool:
        return self.present and not self.leaving


class HeadServer:
    endpoint: Endpoint
    """At which other machines find it."""
    machines: list[EnrolledMachine]
    """Those that have enrolled, and are still there."""
    wanted_workers: int = 0
    """Founders that wait for room on some machine."""
    wanted_servers: int = 0
    """Likewise. There are none until a worker has reached `join`, and so shown its exchange."""

    def __init__(self, job: Job, hosting: Hosting, view: View) -> None:
        listener = listen(job.listen, hosting.port)
        try:
            self.endpoint = endpoint_of(listener)
        except BaseException:
            listener.close()
            raise
        keep_from_forks(listener)
        self.hosting = hosting
        self.machines = []
        self.transfers = Transfers(job, self._remark)
        self.numbers = itertools.count()  # for processes
        self.roll: dict[str, list[str]] = {}  # for viewers
        self._bell = Bell()
        self.fd = self._bell.fd  # readable when there is something to collect
        self._job = job
        self._script = job.script
        self._view = view
        self._progress = Progress()
        self._statuses: list[Status] = []
        self._farewell = Shutdown(1, "its launcher has failed")
        self._inbox: deque[tuple[EnrolledMachine, Message | Closed]] = deque()
        self._remarks: deque[str] = deque()
        self._vacant = threading.Event()  # it is closing, and all agents have hung up
        self._closing = False
        self._enrolled: dict[Connection, EnrolledMachine] = {}  # this and the hub are the loop's
        self._ids = map(str, itertools.count())
        self._relay = Relay(job.timeout + _SLACK, self._ask_to_call_back)
        self._loop = background()
        self._loop.call(partial(self._open, listener))

    @property
    def waiting(self) -> str | None:
        counts = {"worker": self.wanted_workers, "server": self.wanted_servers}
        wanted = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        return f"other machines to bring {wanted}" if wanted else None

    def begin_attempt(self, salt: bytes) -> Secret:
        """Returns the secret for the head's processes. Earlier ones can no longer use the relay."""
        secret = replace(self.hosting.secret.derive(salt), head=Head(self.endpoint, HEAD))
        self._relay.secret = secret
        return secret

    def remark_on_relay(self) -> None:
        for machine in self.machines:
            if machine.id in self._relay.used and not machine.relayed:
                machine.relayed = True
                self._view.note(f"the head relays for peers that cannot reach {machine.name}")

    def send(self, machine: EnrolledMachine, message: Message) -> None:
        self._send(machine.connection, message)

    def dismiss(self, machine: EnrolledMachine, status: int, reason: str) -> None:
        machine.leaving = True
        self.send(machine, Shutdown(status, reason, final=True))

    def have_copied(self, checkpoint: Path, settings: bytes) -> None:
        """By each machine that has asked to, or else by the first on another host."""
        machines = [machine for machine in self.machines if machine.available]
        willing = [m for m in machines if m.offer.copies == "if needed" and m.id != HEAD]
        for machine in [m for m in machines if m.offer.copies == "always"] or willing[:1]:
            if machine.copied != checkpoint:
                machine.copied = checkpoint
                with suppress(PacelineError):  # a resume will say that it is damaged
                    found = open_checkpoint(checkpoint)
                    size = sum(file.size for file in found.files.values())
                    self.send(machine, CopyCheckpoint(checkpoint.name, found.steps, size, settings))

    def show(self, status: Status) -> None:
        """For `paceline status`."""
        self._progress.add(status)
        self._statuses = self._progress.landmarks

    def collect(self) -> Iterator[tuple[EnrolledMachine, Message | Closed]]:
        """What machines have said of their processes, and the end of each."""
        self._bell.hush()
        while self._remarks:
            self._view.note(self._remarks.popleft())
        for _ in range(len(self._inbox)):
            machine, message = self._inbox.popleft()
            if isinstance(message, Register):
                self._welcome(machine)
            elif isinstance(message, Shutdown):
                self._view.note(f"{machine.offer.name} is turned away: {message.reason}")
            elif isinstance(message, Leaving):
                machine.leaving = True
                self._view.note(f"{machine.name} is leaving")
            elif machine in self.machines:
                if isinstance(message, Closed):
                    machine.present = False
                    self.machines.remove(machine)
                    if machine.offer.address is None and not machine.leaving:
                        self._view.note(f"{machine.name} is lost ({message.reason})")
                yield machine, message

    def conclude(self, status: int, failure: str | None, preempted: bool) -> None:
        """What `close` is to tell the agents. They wait for a head that was `preempted`."""
        self._farewell = Shutdown(status, failure, final=True, temporary=preempted)

    def close(self) -> None:
        self._loop.call(self._say_farewell)
        self._vacant.wait(_LAST_WORDS)
        self._loop.call(self._shut)
        self.transfers.close()
        self._bell.close()

    def _welcome(self, machine: EnrolledMachine) -> None:
        offer, taken = machine.offer, {other.name for other in self.machines}
        names = itertools.chain([offer.name], (f"{offer.name} ({n})" for n in itertools.count(2)))
        machine.name = next(name for name in names if name not in taken)
        self.machines.append(machine)
        if offer.address is None:
            room = {"worker": offer.workers, "server": offer.servers}
            offered = " and ".join(counted(count, noun) for noun, count in room.items() if count)
            self._view.note(f"{machine.name} has come, with room for {offered or 'nothing'}")

    def _remark(self, text: str) -> None:
        """From any thread."""
        self._remarks.append(text)
        self._bell.ring()

    def _send(self, connection: Connection, message: Message) -> None:
        self._loop.soon(partial(self._hub.send, connection, message))

    # On the event loop

    def _open(self, listener: socket.socket) -> None:
        self._hub = Hub(listener, self.hosting.secret, self._received, self._relay, self._loop)
        self._tick(time.monotonic())

    def _say_farewell(self) -> None:
        self._closing = True
        self._ticking.cancel()
        for connection in self._enrolled:
            self._hub.send(connection, self._farewell)
        if not self._enrolled:
            self._vacant.set()

    def _shut(self) -> None:
        self._hub.close()
        self._relay.drop()

    def _ask_to_call_back(self, machine_id: str, order: CallBack) -> bool:
        for connection, machine in self._enrolled.items():
            if machine.id == machine_id:
                self._hub.send(connection, order)
                return True
        return False

    def _tick(self, due: float) -> None:
        now, timeout = time.monotonic(), self._job.timeout
        was_stopped, period = now - due > _SLACK, heartbeat_period(timeout)
        self._ticking = self._loop.later(period, partial(self._tick, now + period))
        for connection, machine in list(self._enrolled.items()):
            if was_stopped or machine.received != connection.received:
                machine.heard, machine.received = now, connection.received
            if now - machine.heard > timeout / 2:
                machine.silent_at = now
            if now - machine.heard <= timeout + _SLACK:
                self._hub.send(connection, Heartbeat())
                continue
            reason = f"silent for {timeout:g} s"
            self._hub.send(
                connection, Shutdown(1, f"this machine was dropped: {reason}", temporary=True)
            )
            self._hub.flush()
            self._hub.drop(connection)
            self._received(connection, Closed(reason))

    def _received(self, connection: Connection, message: Message | Closed) -> None:
        if machine := self._enrolled.get(connection):
            if isinstance(message, Closed):
                del self._enrolled[connection]
                self._relay.drop(machine.id)
                if self._closing and not self._enrolled:
                    self._vacant.set()
            if isinstance(message, Said | Printed | Ended | Leaving | Closed):
                self._pass_on(machine, message)
            elif not isinstance(message, Heartbeat):
                self._refuse(connection, message)
        elif isinstance(message, Register):
            machine_id = HEAD if message.host == host_identity() else next(self._ids)
            self._enrol(EnrolledMachine(message, connection, machine_id))
        elif isinstance(message, FileRequest):
            self.transfers.serve(connection.fd, message, partial(self._send, connection))
        elif isinstance(message, Inquiry):
            self._hub.send(connection, StatusReply(self._statuses, self.roll, self.waiting))
        elif not isinstance(message, Closed):
            self._refuse(connection, message)

    def _refuse(self, connection: Connection, message: Message) -> None:
        """A caller's mistake costs its connection, and not the run."""
        self._hub.drop(connection)
        self._received(connection, Closed(f"it sent {type(message).__name__} out of turn"))

    def _enrol(self, machine: EnrolledMachine) -> None:
        connection, script = machine.connection, machine.offer.script
        if self._closing:
            temporary = self._farewell.temporary
            self._hub.send(connection, Shutdown(REFUSED, "the run is over", temporary=temporary))
        elif script and (difference := _difference(self._script, script)):
            where = format_endpoint(self.endpoint)
            refusal = Shutdown(REFUSED, f"{where} runs another job: {difference}")
            self._hub.send(connection, refusal)
            self._pass_on(machine, refusal)
        else:
            self._enrolled[connection] = machine
            self._hub.send(connection, Enrolled(self._job.timeout))
            self._pass_on(machine, machine.offer)

    def _pass_on(self, machine: EnrolledMachine, message: Message | Closed) -> None:
        self._inbox.append((machine, message))
        self._bell.ring()


def _difference(ours: Script, theirs: Script) -> str | None:
    """A file may have another name, if it has the same contents."""
    if theirs.engine and theirs.engine != ours.engine:
        return f"{ours.engine or 'paceline run'}. Name another HOST:PORT in PACELINE_LISTEN"
    if ours.name != theirs.name and not (ours.digest and ours.digest == theirs.digest):
        return f"its script is {ours.name}, not {theirs.name}"
    if ours.digest != theirs.digest:
        return f"its {ours.name} has other contents. Copy it from the head"
    if ours.arguments != theirs.arguments and not theirs.engine:  # which may vary them by rank
        here, there = (shlex.join(each.arguments) or "none" for each in (ours, theirs))
        return f"its script's arguments are {here}, not {there}"
    return None
