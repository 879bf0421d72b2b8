"""Leads a connection from the head's port to a listener of the run, on any machine.

A listener on the head's machine is handed the connection. For a listener elsewhere, the agent of
that machine calls the head back, and hands its end of the new connection to the listener. The head
then copies bytes between the two. Each direction has a thread, so a slow peer holds up no other.

The handshake and TLS are always between the two ends, and check the listener's random name. So
equal private addresses on different networks cannot be confused.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from paceline.errors import ProtocolError
from paceline.net import keepalive
from paceline.net.connection import keep_from_forks
from paceline.net.handover import hand_over
from paceline.net.handshake import new_name, request_relay
from paceline.net.head_server_messages import CallBack
from paceline.net.secret import HEAD, Secret

_BACK = "back"  # in place of a machine, in the request of an agent that calls back
_BUFFER = 256 << 10  # bytes


class Relay:
    """The head's half.

    Args:
        patience: seconds for an agent to call back, and for a machine to answer keepalives.
        ask: sends a message to a machine's agent. False if there is no such machine.
    """

    def __init__(self, patience: float, ask: Callable[[str, CallBack], bool]) -> None:
        self.secret: Secret | None = None  # of the processes that are running now
        self.used: set[str] = set()  # machines to which it has carried bytes
        self._patience = min(patience, threading.TIMEOUT_MAX)
        self._ask = ask
        self._awaited: dict[str, SimpleQueue[socket.socket]] = {}  # by ticket
        self._open: dict[socket.socket, str] = {}  # each with the machine that was dialled
        self._lock = threading.Lock()  # so that no socket is closed while `drop` uses it

    def serve(self, sock: socket.socket, target: str) -> None:
        """Take over a connection whose relay request has passed. It never waits."""
        machine, _, name = target.partition("/")
        sock.setblocking(True)
        keepalive.probe(sock, self._patience)
        if machine == HEAD and self.secret:
            _start(_hand_over, sock, name, self.secret)
        elif machine == _BACK and (answer := self._awaited.pop(name, None)):
            answer.put(sock)
        elif self._ask(machine, CallBack(ticket := new_name(), name)):
            self._awaited[ticket] = answer = SimpleQueue()
            _start(self._splice, sock, machine, ticket, answer)
        else:
            sock.close()

    def drop(self, machine: str | None = None) -> None:
        """End the connections to that machine, or to all."""
        with self._lock:
            for sock, dialled in self._open.items():
                if machine in (None, dialled):
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_RDWR)

    def _splice(
        self, near: socket.socket, machine: str, ticket: str, answer: SimpleQueue[socket.socket]
    ) -> None:
        with (
            suppress(Empty),
            self._holding(near, machine),
            self._holding(answer.get(timeout=self._patience), machine) as far,
        ):
            forth = _start(self._copy, near, far, lambda: self.used.add(machine))
            if not self._copy(far, near):
                self.drop(machine)  # a connection with data in flight sends no keepalives
            forth.join()
        self._awaited.pop(ticket, None)

    @contextmanager
    def _holding(self, sock: socket.socket, machine: str) -> Iterator[socket.socket]:
        with self._lock:
            self._open[sock] = machine
        try:
            yield sock
        finally:
            with self._lock, sock:
                del self._open[sock]

    @staticmethod
    def _copy(
        source: socket.socket, sink: socket.socket, on_bytes: Callable[[], None] = lambda: None
    ) -> bool:
        """Until the source has ended. False if it has stopped answering, rather than closed."""
        buffer, closed = memoryview(bytearray(_BUFFER)), True
        try:
            while count := source.recv_into(buffer):
                on_bytes()
                with suppress(OSError):  # the other direction passes on the sink's end
                    sink.sendall(buffer[:count], socket.MSG_NOSIGNAL)
        except OSError as error:
            closed = isinstance(error, ConnectionError)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        return closed


def call_back(order: CallBack, secret: Secret, patience: float) -> None:
    """An agent's half. It never waits. If it fails, the dialler finds its connection closed."""

    def call() -> None:
        with suppress(OSError, ProtocolError):
            sock = request_relay(f"{_BACK}/{order.ticket}", secret, time.monotonic() + patience)
            keep_from_forks(sock)
            keepalive.probe(sock, patience)
            _hand_over(sock, order.listener, secret)

    _start(call)


def _hand_over(sock: socket.socket, name: str, secret: Secret) -> None:
    with sock, suppress(OSError):
        hand_over(sock, name, secret)


def _start(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="paceline-relay", daemon=True)
    thread.start()
    return thread
