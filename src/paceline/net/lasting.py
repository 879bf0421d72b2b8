"""A link that outlasts the coordinator: it finds the next one, and loses no message on the way."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl
from functools import partial
from termios import FIONREAD

from paceline.coordinator.messages import Heartbeat, Message
from paceline.errors import ProtocolError, RunFailed
from paceline.net.addresses import Endpoint
from paceline.net.connection import Connection
from paceline.net.handshake import FIRST_CONTACT
from paceline.net.link import Link
from paceline.net.loop import Loop, background, in_thread, wait_for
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
    """The event loop sees a connection end and has a thread dial again, so no call waits for that.

    `fd` stands for the socket of the moment, so whoever polls it misses nothing.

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
        self._replacing = threading.Lock()
        self._sockets = Loop()  # it never turns, and only lends its descriptor
        self._attach(connection, self._sockets.fd)
        self._host = super().local_host
        self._open(connection)

    @property
    def local_host(self) -> str:
        return self._host

    def _queue(self, message: Message) -> None:
        beat, line = isinstance(message, Heartbeat), self._line
        frame = Receipt(line.received) if beat else line.post(message)
        try:
            self._connection.queue(frame)
        except Exception:  # as for want of memory. Nothing after a gap would be heard
            if not beat:
                line.retract()
            raise

    def close(self) -> None:
        with self._reading:
            if self._closed.is_set():
                return
            self._closed.set()
            self._sockets.close()
            background().forget(self._connection.fd)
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
                self._sockets.forget(self._connection.fd)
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
                else:  # a dismissal, which needs no number
                    messages.append(message)
        return messages

    def _open(self, connection: Connection) -> None:
        self._connection = connection
        self._sockets.on_readable(connection.fd, self.pump)
        for message in self._line.reconnect(self._address, self._life):
            connection.queue(message)
        with suppress(OSError):
            connection.flush()
        replace = partial(self._replace, connection)
        background().on_hangup(connection.fd, lambda: in_thread(replace))
        if self._leader:
            self._look(connection, 0, time.monotonic())

    def _look(self, connection: Connection, count: int, heard: float) -> None:
        """Ask who leads whenever this connection is quiet, for as long as it is the link's."""
        if self._closed.is_set() or self._failure or connection is not self._connection:
            return
        if count != (count := connection.received + _unread(connection)):
            heard = time.monotonic()

        def ask() -> None:
            if self._succeeded():
                self._replace(connection)

        def again(_: object = None) -> None:
            background().later(_LOOK_EVERY, partial(self._look, connection, count, heard))

        if time.monotonic() - heard > _QUIET:
            in_thread(ask).add_done_callback(again)
        else:
            again()

    def _replace(self, old: Connection) -> None:
        """On a thread, once that connection's coordinator has gone or been succeeded."""
        with self._replacing:
            if self._failure or old is not self._connection:
                return
            try:
                if self._closed.is_set() or self.dismissed:
                    raise RunFailed("this process has left the run")
                connection = self._reach()
            except Exception as error:
                with self._reading:
                    self._failure = str(error)
                    self._sockets.soon(self.pump)  # which makes `fd` readable for good
                return
            old.shut_down()  # to free a sender
            with self._sending, self._reading:
                if self._closed.is_set():
                    connection.close()
                    return
                for loop in self._sockets, background():
                    loop.forget(old.fd)
                old.close()
                self._open(connection)
            background().soon(self._flush)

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
            while not (answers := connection.pump()):
                if not wait_for([connection.fd], timeout=_ANSWER_WITHIN):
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
