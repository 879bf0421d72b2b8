"""A worker's blocking line to the coordinator or to its launcher.

The script's thread reads it itself, which saves a thread switch in each step.
"""

import logging
import math
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from time import monotonic
from types import UnionType
from typing import Any, NoReturn, Protocol, TypeVar

from paceline.coordinator.messages import (
    Dismiss,
    Gone,
    Heartbeat,
    Message,
    ServerInfo,
    ServerList,
    Welcome,
)
from paceline.errors import ProtocolError, RunFailed, WorkerSetAside
from paceline.linux import tcp_info
from paceline.net.addresses import is_loopback, own_host
from paceline.net.connection import Connection
from paceline.net.loop import Bell, Timer, background, on_loop, wait_for

M = TypeVar("M", bound=Message)

_RETRY = 0.01  # seconds, after which the event loop tries a full socket again
_SHORTEST = 1e-6  # seconds
_OVERHEAR_EVERY = 0.25  # seconds
_BULKY = {"parts", "state", "data", "keep", "weights", "headers", "traits"}  # left out of the log

_log = logging.getLogger(__name__)


class Channel(Protocol):
    def send(self, message: Message) -> None: ...

    def receive(self) -> Message: ...

    def close(self) -> None: ...


def reject(message: Message, stale: type | UnionType | tuple[()] = ()) -> None:
    """For a message that its receiver has no use for. It is an error, unless its kind is `stale`.

    A dismissal always passes, since the connection ends next and the next wait reports that.
    """
    if not isinstance(message, (stale, Dismiss)):
        raise ProtocolError(
            f"the message {type(message).__name__} has come at a point where it has no meaning. "
            "This is a bug in paceline. PACELINE_LOG=debug shows the messages that led to it."
        )
    _log.debug("%s is stale", type(message).__name__)


class Link:
    """Any thread may send; one receives. A dismissal with a reason is raised as `RunFailed`.

    `send` waits until the socket has taken the message, except on the event loop.
    """

    servers: Sequence[ServerInfo] = ()
    """The coordinator's latest word on them, whoever was listening when it came."""

    def __init__(self, sock: socket.socket, to: str = "the coordinator") -> None:
        self._to = to
        self._closed = threading.Event()
        connection = Connection(sock)
        self._attach(connection, connection.fd)

    def _attach(self, connection: Connection, fd: int) -> None:
        self.inbox: deque[Message] = deque()
        self.dismissed: Dismiss | None = None
        self.fd = fd  # readable when there is cause to pump, though no message may come of it
        self._connection = connection
        self._near = True
        with suppress(OSError, IndexError):  # it has gone already, or is on a pair of sockets
            here, there = connection.socket.getsockname()[0], connection.socket.getpeername()[0]
            self._near = here == there or is_loopback(there)
        self._sending = threading.Lock()
        self._outbox: deque[Message] = deque()  # what the event loop has yet to queue
        self._retry: Timer | None = None
        self._heartbeat: Timer | None = None
        self._bell: Bell | None = None
        self._awaited: Future[Any] | None = None  # which will ring the bell
        self._receiving = threading.RLock()
        self._observer: Callable[[Message], None] | None = None
        self._overhears = False  # the event loop has begun to look for messages
        self._overheard: list[Message] = []  # that the event loop has read, for the next `pump`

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
        if on_loop():
            self._outbox.append(message)
            self._flush()
            return
        # If the peer is gone, the next receive says so, and may find its reason.
        with self._sending, suppress(OSError):
            self._queue_outbox()
            self._queue(message)
            self._connection.drain()
        if self._outbox:
            background().soon(self._flush)

    def receive(self) -> Message:
        while not self.inbox:
            self.wait()
        return self.inbox.popleft()

    def expect(
        self,
        kind: type[M],
        others: Callable[[Message], object] | None = None,
        timeout: float = math.inf,
    ) -> M:
        """Wait for the first message of that kind, or raise `TimeoutError`.

        Messages that come before it go to `others`, such as `reject`. Without that they stay in
        the inbox, in their order.
        """
        deadline = monotonic() + timeout
        while True:
            while others and self.inbox and not isinstance(self.inbox[0], kind):
                others(self.inbox.popleft())
            if (message := self.take(kind)) is not None:
                return message
            if not self.wait(timeout=deadline - monotonic()):
                raise TimeoutError(f"{self._to} has been silent for {timeout:g} s")

    def take(self, kind: type[M]) -> M | None:
        """The first message of that kind that is in the inbox already."""
        for position, message in enumerate(self.inbox):
            if isinstance(message, kind):
                del self.inbox[position]
                return message
        return None

    def wait(self, work: Future[Any] | None = None, timeout: float = math.inf) -> bool:
        """Wait until `work` is done or bytes arrive, and pump those. False after the timeout.

        It may return early, so call it in a loop.
        """
        fds = [self.fd]
        if work:
            self._bell = self._bell or Bell()
            fds.append(self._bell.fd)
            if work is not self._awaited:
                self._awaited = work
                work.add_done_callback(self._bell.ring)
        with self._receiving:
            ready = [self.fd] if self._overheard else wait_for(fds, timeout=timeout)
        if self._bell and self._bell.fd in ready:
            self._bell.hush()
        if work and work.done():
            self._awaited = None
        if self.fd in ready:
            self.pump()
        return bool(ready)

    def pump(self) -> None:
        """Move what has arrived into the inbox."""
        with self._receiving:
            overheard, self._overheard = self._overheard, []
            messages = overheard or self._observed(self._read())
        for message in messages:
            self._note("from", message)
            if isinstance(message, Dismiss):
                self.dismissed = message
                if message.reason is not None:
                    raise (WorkerSetAside if message.set_aside else RunFailed)(message.reason)
            elif isinstance(message, Welcome | ServerList):
                self.servers = message.servers
        self.inbox.extend([message for message in messages if not isinstance(message, ServerList)])

    def overhear(self, observer: Callable[[Message], None] | None) -> None:
        """Show it each message that arrives, also while the receiver is busy with other things.

        The event loop reads them then. So the receiver must use `wait`, and not poll `fd` itself.
        """
        self._observer = observer
        if not self._overhears:
            self._overhears = True
            background().soon(self._read_early)

    def give_up(self, rank: int, reason: str) -> NoReturn:
        """Leave the run, and raise the coordinator's verdict, which may name a deeper cause."""
        self.send(Gone(rank, reason))
        while True:
            self.receive()  # whatever comes before the verdict is stale

    def keep_alive(self, period: float) -> None:
        """Send heartbeats from the event loop, so that time in the user's code is not silence."""
        self._heartbeat = background().heartbeat(period, self._beat)

    @contextmanager
    def kept_alive(self, period: float) -> Iterator[None]:
        """The same, for one long task."""
        self.send(Heartbeat())
        heartbeat = background().heartbeat(period, self._beat)
        try:
            yield
        finally:
            heartbeat.cancel()

    def _read_early(self) -> None:
        if self._observer and self._receiving.acquire(blocking=False):
            try:
                self._overheard += self._observed(self._read())
            except RunFailed:  # which the receiver will meet too
                return
            finally:
                self._receiving.release()
        if not self._closed.is_set():
            background().later(_OVERHEAR_EVERY, self._read_early)

    def _observed(self, messages: list[Message]) -> list[Message]:
        if observer := self._observer:
            for message in messages:
                observer(message)
        return messages

    def _note(self, way: str, message: Message) -> None:
        if _log.isEnabledFor(logging.DEBUG) and not isinstance(message, Heartbeat):
            names = [name for name in message.__struct_fields__ if name not in _BULKY]
            fields = ", ".join(f"{name}={getattr(message, name)!r}" for name in names)
            _log.debug("%s %s: %s(%s)", way, self._to, type(message).__name__, fields)

    def _beat(self) -> None:
        if not (self._outbox or self._retry):  # or else the bytes ahead of it are the sign of life
            self.send(Heartbeat())

    def _queue(self, message: Message) -> None:
        self._connection.queue(message)

    def _queue_outbox(self) -> None:
        while self._outbox:
            self._queue(self._outbox.popleft())

    def _flush(self) -> None:
        """On the event loop. If another thread is sending, that one has it called again."""
        if not self._sending.acquire(blocking=False):
            return
        try:
            self._queue_outbox()
            with suppress(OSError):
                if not (self._connection.flush() or self._retry):
                    self._retry = background().later(_RETRY, self._flush_again)
        finally:
            self._sending.release()
        if self._outbox:
            background().soon(self._flush)

    def _flush_again(self) -> None:
        self._retry = None
        self._flush()

    def close(self) -> None:
        self._closed.set()
        if self._heartbeat:
            self._heartbeat.cancel()
        self._connection.shut_down()
        with self._sending:
            self._connection.close()

    def _read(self) -> list[Message]:
        try:
            return self._connection.pump()
        except OSError:
            raise RunFailed(f"the connection to {self._to} was lost") from None
