"""The launcher's hold on its processes: their output, their messages and their ends."""

import os
import selectors
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, ClassVar, Protocol

import msgspec

from paceline.coordinator.messages import Message
from paceline.errors import RunFailed
from paceline.launcher import script
from paceline.launcher.fork_server import kill_group, send_process_spec
from paceline.launcher.job import ExitStatus, ProcessSpec
from paceline.net.connection import Connection
from paceline.net.handover import sockets_of
from paceline.report.view import View

_LONGEST_LINE = 1 << 16
# The order in which one turn deals with them.
_MESSAGES, _OUTPUT, _EXIT_STATUSES, _OTHERS = range(4)


@dataclass(eq=False)
class Process:
    remote: ClassVar[bool] = False

    process_spec: ProcessSpec
    connection: Connection | None  # if it is on this machine
    log: BinaryIO | None
    pid: int | None = None
    status: int | None = None
    announced: bool = False
    crashed: bool = False
    vanished: bool = False  # with its machine
    cleared: bool = False  # the launcher has killed it, as stuck or as the rest of a lost group
    set_aside: bool = False  # as in `Dismiss`: it is started again for free
    leaving: bool = False  # it has had notice of preemption
    errors: deque[str] = field(default_factory=lambda: deque(maxlen=20))  # the last lines
    stack: list[str] | None = None  # innermost first, if it has crashed in native code
    unended: dict[bool, bytes] = field(default_factory=dict)  # a line so far, by `is_error`

    @property
    def name(self) -> str:
        return self.process_spec.title

    @property
    def started(self) -> bool:
        return self.pid is not None

    @property
    def renewable(self) -> bool:
        """Whether another can be started in its place."""
        return True

    @property
    def cut_off(self) -> bool:
        """Whether its machine has just lost its link. That costs none of the restarts."""
        return False

    @property
    def ending(self) -> str:
        assert self.status is not None
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"

    def send(self, *messages: Message) -> None:
        assert self.connection
        for message in messages:
            self.connection.queue(message)
        with suppress(OSError):
            self.connection.flush()

    def kill(self, number: int) -> None:
        if self.pid:
            kill_group(self.pid, number)


class Observer(Protocol):
    def heard(self, process: Process, message: Message) -> None: ...

    def printed(self, process: Process, line: str, is_error: bool) -> None: ...

    def ended(self, process: Process) -> None: ...


def start_fork_server(fd: int, environment: dict[str, str], preload: bool) -> Any:
    if script.stand_in:
        return script.stand_in.fork_fork_server(fd, environment, preload)
    mode = "preload" if preload else "bare"
    if not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        # So that a set of strings has one order on every machine, and after a resume.
        environment = environment | {"PYTHONHASHSEED": "0"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "paceline.launcher.fork_server", str(fd), mode],
        stdin=subprocess.DEVNULL,
        env=os.environ | environment,
        pass_fds=[fd],
        start_new_session=True,  # Ctrl-C is for the launcher to act on
    )


class Processes:
    def __init__(self, observer: Observer, environment: dict[str, str], preload: bool) -> None:
        self.all: dict[str, Process] = {}
        self._observer = observer
        self._selector = selectors.DefaultSelector()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._fork_server = start_fork_server(theirs.fileno(), environment, preload)
        self._watch(self._socket.fileno(), _EXIT_STATUSES, self._read_exit_status)

    @property
    def running(self) -> list[Process]:
        return [process for process in self.all.values() if process.status is None]

    def start(
        self, process_spec: ProcessSpec, log: BinaryIO | None, listener: socket.socket | None
    ) -> Process:
        ours, theirs = socket.socketpair()
        process = self.all[process_spec.name] = Process(process_spec, Connection(ours), log)
        self._watch(ours.fileno(), _MESSAGES, partial(self._read_messages, process))
        outlets = []
        for is_error in (False, True):
            inlet, outlet = os.pipe()
            outlets.append(outlet)
            self._watch(inlet, _OUTPUT, partial(self._read_output, process, inlet, is_error))
        fds = outlets + [
            sock.fileno() for sock in (theirs, *(sockets_of(listener) if listener else ()))
        ]
        with theirs, suppress(ConnectionError):  # the next turn finds the fork server gone
            send_process_spec(self._socket, process_spec, fds)
        for outlet in outlets:
            os.close(outlet)
        return process

    def adopt(self, process: Process) -> None:
        """It runs elsewhere, and its owner tells the observer of it."""
        self.all[process.process_spec.name] = process

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        """It is called after all that local processes have to say in that turn."""
        self._watch(fd, _OTHERS, on_readable)

    def turn(self, timeout: float) -> bool:
        """Deal with what has happened, waiting for that if need be. False if nothing has."""
        ready = [key.data for key, _ in self._selector.select(timeout)]
        for _, handle in sorted(ready, key=lambda entry: entry[0]):
            handle()
        return bool(ready)

    def end_lines(self, processes: list[Process] | None = None) -> None:
        """Pass on lines without an end, whose pipes a script's own child may still hold open."""
        for process in processes or self.all.values():
            for is_error in (False, True):
                self._split_lines(process, is_error, b"")

    def signal(self, processes: list[Process], number: int) -> None:
        for process in processes:
            if process.status is None:
                process.kill(number)

    def close(self) -> None:
        self.signal(self.running, signal.SIGKILL)
        self._socket.close()
        if not any(process.pid for process in self.all.values()):
            self._fork_server.kill()  # rather than wait for its imports
        try:
            self._fork_server.wait(10)
        except subprocess.TimeoutExpired:
            self._fork_server.kill()
        for key in self._selector.get_map().values():
            if key.data[0] == _OUTPUT:
                os.close(key.fd)
        self._selector.close()
        for process in self.all.values():
            if process.connection:
                process.connection.close()

    def _watch(self, fd: int, priority: int, handle: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, (priority, handle))

    def _read_messages(self, process: Process) -> None:
        assert process.connection
        try:
            before = None
            while before != (before := process.connection.received):
                for message in process.connection.pump():
                    self._observer.heard(process, message)
        except ConnectionError:
            self._selector.unregister(process.connection.fd)
            process.connection.close()

    def _read_output(self, process: Process, fd: int, is_error: bool) -> None:
        data = os.read(fd, _LONGEST_LINE)
        if process.log:
            with suppress(OSError):
                process.log.write(data)
        self._split_lines(process, is_error, data)
        if not data:
            self._selector.unregister(fd)
            os.close(fd)

    def _split_lines(self, process: Process, is_error: bool, data: bytes) -> None:
        *lines, last = (process.unended.pop(is_error, b"") + data).split(b"\n")
        last = last[last.rfind(b"\r", 0, -1) + 1 :]  # a progress bar redraws its line
        if data and len(last) <= _LONGEST_LINE:
            process.unended[is_error] = last
        elif last:
            lines.append(last)
        for line in lines:
            text = line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
            if is_error:
                process.errors.append(text)
            self._observer.printed(process, text, is_error)

    def _read_exit_status(self) -> None:
        try:
            data = self._socket.recv(4096)
        except ConnectionError:
            data = b""
        if not data:
            self._selector.unregister(self._socket)
            raise RunFailed("the parent of the run's processes has died, and they with it")
        exit_status = msgspec.msgpack.decode(data, type=ExitStatus)
        process = self.all[exit_status.name]
        process.pid, process.status = exit_status.pid, exit_status.status
        if exit_status.status is not None:
            self._observer.ended(process)


class Restarts:
    """How many more times a launch may start something again."""

    def __init__(self, most: int, view: View) -> None:
        self._most = most
        self._used = 0
        self._view = view

    @property
    def left(self) -> bool:
        return self._used < self._most

    def take(self, name: str) -> bool:
        """Whether `name` may be started again. The user is told either way."""
        if not self.left:
            if self._most:
                self._view.note(f"{name} is not started again: --max-restarts is {self._most}")
            return False
        self._used += 1
        self._view.note(f"{name} is started again ({self._used} of at most {self._most} restarts)")
        return True
