"""A worker's blocking line to the coordinator or to its launcher."""

import logging
import select
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, Protocol

from paceline.coordinator.messages import (
    Dismiss,
    Gone,
    Heartbeat,
    Message,
    ServerInfo,
    ServerList,
    Welcome,
)
from paceline.errors import RunFailed
from paceline.net.addresses import is_loopback, own_host
from paceline.net.connection import Connection, tcp_info

_SHORTEST = 1e-6  # seconds
_BULKY = {"parts", "state", "data", "keep", "weights", "headers", "traits"}  # left out of the log

_log = logging.getLogger(__name__)


class Channel(Protocol):
    def send(self, message: Message) -> None: ...

    def receive(self) -> Message: ...

    def close(self) -> None: ...


class Link:
    """Any thread may send; one receives. A dismissal with a reason is raised as `RunFailed`."""

    servers: Sequence[ServerInfo] = ()
    """The coordinator's latest word on them, whoever was listening when it came."""

    def __init__(self, sock: socket.socket, to: str = "the coordinator") -> None:
        self._to = to
        self._closed = threading.Event()
        connection = Connection(sock)
        self._attach(connection, connection.fd)

    def _attach(self, connection: Connection, fd: int) -> None:
        self.inbox: deque[Message] = deque()
        self.dismissed = False
        self.fd = fd  # readable when there is cause to pump, though no message may come of it
        self._connection = connection
        self._near = True
        with suppress(OSError, IndexError):  # it has gone already, or is on a pair of sockets
            here, there = connection.socket.getsockname()[0], connection.socket.getpeername()[0]
            self._near = here == there or is_loopback(there)
        self._sending = threading.Lock()
        self._readable = select.poll()
        self._readable.register(fd, select.POLLIN)

    @property
    def local_host(self) -> str:
        """Where to listen: on the interface that leads to the peer, unless the user names one."""
        return own_host(self._connection.socket.getsockname()[0])

    @property
    def round_trip(self) -> float:
        """The shortest so far in seconds, or 0 if the peer is on this machine."""
        if self._near:
            return 0.0
        try:
            return max(tcp_info(self._connection.socket).round_trip, _SHORTEST)
        except OSError:  # the connection is being replaced
            return _SHORTEST

    def send(self, message: Message) -> None:
        self._note("to", message)
        # If the peer is gone, the next receive says so, and may find its reason.
        with self._sending, suppress(OSError):
            self._connection.queue(message)
            self._connection.drain()

    def receive(self) -> Message:
        while not self.inbox:
            self._readable.poll()
            self.pump()
        return self.inbox.popleft()

    def pump(self) -> None:
        """Move what has arrived into the inbox."""
        messages = self._read()
        for message in messages:
            self._note("from", message)
            if isinstance(message, Dismiss):
                self.dismissed = True
                if message.reason is not None:
                    raise RunFailed(message.reason)
            elif isinstance(message, Welcome | ServerList):
                self.servers = message.servers
        self.inbox.extend([message for message in messages if not isinstance(message, ServerList)])

    def give_up(self, rank: int, reason: str) -> NoReturn:
        """Leave the run, and raise the coordinator's verdict, which may name a deeper cause."""
        self.send(Gone(rank, reason))
        while True:
            self.receive()

    def keep_alive(self, period: float) -> None:
        """Send heartbeats from a thread, so that time in the user's code is not silence."""
        self._beat_until(self._closed, period)

    @contextmanager
    def kept_alive(self, period: float) -> Iterator[None]:
        """The same, for one long task."""
        self.send(Heartbeat())
        self._beat_until(done := threading.Event(), period)
        try:
            yield
        finally:
            done.set()

    def _note(self, way: str, message: Message) -> None:
        if _log.isEnabledFor(logging.DEBUG) and not isinstance(message, Heartbeat):
            names = [name for name in message.__struct_fields__ if name not in _BULKY]
            fields = ", ".join(f"{name}={getattr(message, name)!r}" for name in names)
            _log.debug("%s %s: %s(%s)", way, self._to, type(message).__name__, fields)

    def _beat_until(self, done: threading.Event, period: float) -> None:
        def beat() -> None:
            while not done.wait(period):
                self.send(Heartbeat())

        threading.Thread(target=beat, name="paceline-heartbeat", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._connection.shut_down()
        with self._sending:
            self._connection.close()

    def _read(self) -> list[Message]:
        try:
            return self._connection.pump()
        except OSError:
            raise RunFailed(f"the connection to {self._to} was lost") from None
