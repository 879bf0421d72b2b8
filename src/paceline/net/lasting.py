"""A link that outlasts the coordinator: it finds the next one, and loses no message on the way."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl
from termios import FIONREAD

from paceline.coordinator.messages import Dismiss, Heartbeat, Message
from paceline.errors import ProtocolError, RunFailed
from paceline.net.addresses import Endpoint
from paceline.net.connection import Connection
from paceline.net.handshake import FIRST_CONTACT
from paceline.net.link import Link
from paceline.net.messages import Inquiry, Serving
from paceline.net.peers import dial_peer, has_relay
from paceline.net.secret import Secret
from paceline.recovery.journal.etcd import Leader
from paceline.recovery.journal.line import Numbered, NumberedChannel, Receipt

_LOOK_EVERY = 0.25  # seconds
_QUIET = 2.0  # a coordinator answers each heartbeat
_ANSWER_WITHIN = 2.0
_REDIAL_AFTER = 0.05


class LastingLink(Link):
    """A thread of its own reconnects, so no call waits for that. It never reads a message.

    `fd` is an epoll that holds the socket of the moment, so whoever polls it misses nothing.

    Args:
        patience: seconds without any coordinator after which to give up.
        leader: asks who leads, if a successor may come while the last one's connection is open.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        secret: Secret,
        address: int,
        life: int,
        patience: float,
        leader: Callable[[], Leader | None] | None = None,
    ) -> None:
        self._to = "the coordinator"
        self._endpoint, self._secret = endpoint, secret
        self._address, self._life = address, life
        self._patience, self._leader = patience, leader
        self._line = NumberedChannel()
        self._term = 0
        self._failure: str | None = None
        self._reading = threading.Lock()
        self._closed = threading.Event()
        connection = self._reach()
        self._sockets = select.epoll()
        self._alarm = os.eventfd(0)
        self._sockets.register(self._alarm, select.EPOLLIN)
        self._attach(connection, self._sockets.fileno())
        self._host = super().local_host
        self._open(connection)
        threading.Thread(target=self._keep, name="paceline-link", daemon=True).start()

    @property
    def local_host(self) -> str:
        return self._host

    def send(self, message: Message) -> None:
        self._note("to", message)
        with self._sending, suppress(OSError):
            beat = isinstance(message, Heartbeat)
            line = self._line
            frame = Receipt(line.received) if beat else line.post(message)
            try:
                self._connection.queue(frame)
            except Exception:  # as for want of memory. Nothing after a gap would be heard
                if not beat:
                    line.retract()
                raise
            self._connection.drain()

    def close(self) -> None:
        with self._reading:
            if self._closed.is_set():
                return
            self._closed.set()
            self._sockets.close()
            os.close(self._alarm)
        super().close()

    def _read(self) -> list[Message]:
        messages = []
        with self._reading:
            if self._closed.is_set():
                raise RunFailed("the connection to the coordinator was lost")
            try:
                arrived = self._connection.pump()
            except OSError:
                if self._failure or self.dismissed:
                    raise RunFailed(self._failure or "this process has left the run") from None
                self._unwatch()
                self._connection.shut_down()
                return []
            if self._failure and not arrived:
                raise RunFailed(self._failure)
            for message in arrived:
                if isinstance(message, Receipt):
                    self._line.confirm(message.count)
                elif isinstance(message, Numbered):
                    if (inner := self._line.take(message)) is not None:
                        messages.append(inner)
                elif isinstance(message, Dismiss):
                    messages.append(message)
        return messages

    def _keep(self) -> None:
        try:
            while self._await_change():
                connection = self._reach()
                self._connection.shut_down()  # to free a sender
                with self._sending, self._reading:
                    if self._closed.is_set():
                        connection.close()
                        return
                    self._unwatch()
                    self._connection.close()
                    self._open(connection)
        except RunFailed as error:
            self._fail(str(error))
        else:
            self._fail("this process has left the run")

    def _fail(self, reason: str) -> None:
        with self._reading:
            self._failure = reason
            if not self._closed.is_set():
                os.eventfd_write(self._alarm, 1)

    def _open(self, connection: Connection) -> None:
        """What the socket does not take at once leaves with the next heartbeat."""
        self._connection = connection
        self._sockets.register(connection.fd, select.EPOLLIN)
        for message in self._line.reconnect(self._address, self._life):
            connection.queue(message)
        with suppress(OSError):
            connection.flush()

    def _unwatch(self) -> None:
        with suppress(FileNotFoundError):
            self._sockets.unregister(self._connection.fd)

    def _await_change(self) -> bool:
        """Until the coordinator has gone or been succeeded. False if that no longer matters."""
        connection, poller = self._connection, select.poll()
        poller.register(connection.fd, select.POLLRDHUP)
        count, heard = 0, time.monotonic()
        while not poller.poll(_LOOK_EVERY * 1000 if self._leader else None):
            if self._closed.is_set():
                break
            if count != (count := connection.received + _unread(connection)):
                heard = time.monotonic()
            elif time.monotonic() - heard > _QUIET and self._succeeded():
                break
        return not (self._closed.is_set() or self.dismissed)

    def _succeeded(self) -> bool:
        """A leader is published after it has fenced the last, so to leave that one is no loss."""
        leader = self._leader() if self._leader else None
        if leader and leader.term > self._term:
            self._endpoint = leader.endpoint
            return True
        return False

    def _reach(self) -> Connection:
        waited = 0.0
        while True:
            start = time.monotonic()
            try:
                return self._call()
            except (OSError, ProtocolError) as error:
                if waited >= self._patience or self._closed.wait(_REDIAL_AFTER):
                    raise RunFailed(
                        f"no coordinator has answered for {self._patience:g} s: {error}"
                    ) from None
            self._succeeded()
            waited += min(time.monotonic() - start, FIRST_CONTACT)  # this may have been frozen

    def _call(self) -> Connection:
        """Until `Reconnect` has been sent, a connection can be given up with no harm."""
        far = has_relay(self._secret)  # a handshake through the head's port is five round trips
        timeout = FIRST_CONTACT if far else _ANSWER_WITHIN
        connection = Connection(dial_peer(self._endpoint, self._secret, timeout))
        try:
            connection.queue(Inquiry())
            connection.drain()
            poller = select.poll()
            poller.register(connection.fd, select.POLLIN)
            while not (answers := connection.pump()):
                if not poller.poll(_ANSWER_WITHIN * 1000):
                    raise TimeoutError("timed out")
            if not isinstance(answers[0], Serving):
                raise ProtocolError("it keeps no journal")
        except BaseException:
            connection.close()
            raise
        self._term = answers[0].term
        return connection


def _unread(connection: Connection) -> int:
    """Bytes that have arrived while the script has been busy."""
    try:
        return int.from_bytes(ioctl(connection.fd, FIONREAD, bytes(4)), sys.byteorder)
    except OSError:
        return 0
