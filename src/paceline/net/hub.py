"""Many connections served by one thread, which no peer can block."""

import math
import resource
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from paceline.coordinator.messages import Message
from paceline.errors import ProtocolError
from paceline.net import tls
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.handover import PeerListener, sockets_of
from paceline.net.handshake import Challenge
from paceline.net.loop import Loop, Timer
from paceline.net.secret import Secret

_MOST_UNPROVEN = 256  # the oldest makes room for a new one
_MOST_AT_THE_HEAD = 4096  # the same at the head's port, where all machines may dial at once
_IDLE = 30.0  # seconds for a dialler to answer
_GRACE = 1.0  # the same, when descriptors have run out
_REST = 0.1  # seconds without accepting, after that has failed


class Closed(NamedTuple):
    reason: str


Receiver = Callable[[Connection, Message | Closed], None]


class Relaying(Protocol):
    """Takes the connections that ask to be led on, and have proved its own secret."""

    secret: Secret | None

    def serve(self, sock: socket.socket, target: str) -> None: ...


class Hub:
    """Calls `receiver` with each message, and once with `Closed` when a connection ends.

    Given a `loop`, it is used only on that loop's thread. Otherwise its owner calls `serve`.
    """

    def __init__(
        self,
        listener: socket.socket,
        secret: Secret,
        receiver: Receiver,
        relay: Relaying | None = None,
        loop: Loop | None = None,
    ) -> None:
        if secret.encrypted:
            tls.identity(secret.tls)  # now, and not while the first dialler waits
        self._listeners = sockets_of(listener)
        for sock in self._listeners:
            keep_from_forks(sock)
            sock.setblocking(False)
        self._name = listener.name if isinstance(listener, PeerListener) else ""
        self._secret = secret
        self._receiver = receiver
        self._relay = relay
        self._loop, self._shares_loop = loop or Loop(), loop is not None
        self._unproven: dict[int, Challenge] = {}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_unproven = max(descriptors // 4, 1)  # training needs the others
        self._tidying: Timer | None = None
        self._connections: dict[int, Connection] = {}
        self._unflushed: dict[Connection, None] = {}
        self._stalled: set[Connection] = set()  # waiting for their sockets to take more
        self._listen()

    def add(self, connection: Connection) -> None:
        self._connections[connection.fd] = connection
        self._loop.on_readable(connection.fd, partial(self._read, connection))

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        self._loop.on_readable(fd, on_readable)

    def send(
        self, connection: Connection, message: Message, payload: Sequence[memoryview] = ()
    ) -> None:
        """Queue a message, to leave with the others of this turn."""
        if self._connections.get(connection.fd) is connection:
            connection.queue(message, payload)
            if self._shares_loop and not self._unflushed:
                self._loop.soon(self.flush)
            self._unflushed[connection] = None

    def flush(self) -> None:
        unflushed, self._unflushed = self._unflushed, {}
        for connection in unflushed:
            self._flush(connection)

    def detach(self) -> None:
        """Let the memory behind every payload change."""
        self.flush()
        for connection in self._stalled:
            connection.detach()

    def serve(self, timeout: float) -> None:
        """Wait for something to happen, and deal with it."""
        self.flush()
        self._loop.turn(math.inf if timeout < 0 else timeout)

    @property
    def backlogged(self) -> bool:
        return bool(self._unflushed or self._stalled)

    def drop(self, connection: Connection) -> None:
        if self._connections.get(connection.fd) is connection:
            self.release(connection)
            connection.close()

    def release(self, connection: Connection) -> socket.socket:
        """Serve it no longer, and leave it open."""
        del self._connections[connection.fd]
        self._loop.forget(connection.fd)
        self._unflushed.pop(connection, None)
        self._stalled.discard(connection)
        return connection.socket

    def close(self) -> None:
        for connection in list(self._connections.values()):
            self.drop(connection)
        for fd in list(self._unproven):
            self._forget(fd).close()
        for sock in self._listeners:
            self._loop.forget(sock.fileno())  # of all first, as a listener closes its inbox
        for sock in self._listeners:
            sock.close()
        self._listeners = []
        if not self._shares_loop:
            self._loop.close()

    def _listen(self) -> None:
        for sock in self._listeners:
            self._loop.on_readable(sock.fileno(), partial(self._accept, sock))

    def _flush(self, connection: Connection) -> None:
        try:
            stalled = not connection.flush()
        except OSError:
            stalled = False  # reading will find the end, after whatever the peer said last
        if stalled != (connection in self._stalled):
            self._stalled ^= {connection}
            resume = partial(self._flush, connection) if stalled else None
            self._loop.on_writable(connection.fd, resume)

    def _read(self, connection: Connection) -> None:
        try:
            messages = connection.pump()
        except (OSError, ProtocolError) as error:
            self.drop(connection)
            garbled = isinstance(error, ProtocolError)
            self._receiver(connection, Closed(str(error) if garbled else "its connection closed"))
            return
        for message in messages:
            self._receiver(connection, message)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors or memory: the dialler waits in the backlog
            if not self._expire(_GRACE):
                self._loop.forget(listener.fileno())
                self._loop.later(_REST, self._listen)
            return
        relay = self._relay
        try:
            challenge = Challenge(sock, self._secret, self._name, relay.secret if relay else None)
        except OSError:
            sock.close()
            return
        most = _MOST_AT_THE_HEAD if relay else _MOST_UNPROVEN
        if len(self._unproven) >= min(most, self._most_unproven):
            self._forget(next(iter(self._unproven))).close()
        keep_from_forks(challenge.socket)
        self._unproven[fd := challenge.socket.fileno()] = challenge
        self._loop.on_readable(fd, partial(self._examine, fd))
        self._tidying = self._tidying or self._loop.later(_GRACE, self._tidy)

    def _tidy(self) -> None:
        self._expire(_IDLE)
        self._tidying = self._loop.later(_GRACE, self._tidy) if self._unproven else None

    def _expire(self, idle: float) -> bool:
        """Close the oldest strangers that have been idle for so long. True if there were any."""
        limit, any_closed = time.monotonic() - idle, False
        while self._unproven:
            fd, challenge = next(iter(self._unproven.items()))
            if challenge.asked > limit:
                break
            self._examine(fd)  # it may have answered while this thread was busy
            if fd in self._unproven and challenge.asked <= limit:
                self._forget(fd).close()
                any_closed = True
        return any_closed

    def _examine(self, fd: int) -> None:
        try:
            if not (challenge := self._unproven[fd]).passed():
                return
            sock = self._forget(fd)
            if self._relay and challenge.target is not None:
                self._relay.serve(socket.socket(fileno=sock.detach()), challenge.target)
            else:
                self.add(Connection(sock))
        except BlockingIOError:
            pass
        except OSError:
            if fd in self._unproven:
                self._forget(fd).close()

    def _forget(self, fd: int) -> socket.socket:
        self._loop.forget(fd)
        return self._unproven.pop(fd).socket
