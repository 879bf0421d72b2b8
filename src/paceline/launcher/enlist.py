"""A process that another engine has started, and that is its own agent at the head server."""

import atexit
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial
from types import TracebackType

import msgspec

from paceline.coordinator.messages import Message
from paceline.errors import ProtocolError, RunFailed
from paceline.launcher.child import crash_of, take_place
from paceline.launcher.enrolment import Enrolment
from paceline.net.addresses import Endpoint
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.head_server_messages import Ended, Kill, Said, Script, Shutdown, Start
from paceline.net.link import Link, reject
from paceline.net.loop import background, wait_for
from paceline.net.messages import decode_order
from paceline.net.secret import Secret
from paceline.worker import placement
from paceline.worker.placement import Placement

_TURN = 0.1  # seconds
_GRACE = 5.0  # for the script to meet the run's end by itself


def enlist(
    endpoint: Endpoint, secret: Secret, rank: int, *, script: Script | None = None
) -> Placement:
    """Take `rank` in the run whose head server is at `endpoint`, and set `placement.current`.

    A founder's rank begins the run, and any other joins it, as does one whose last holder is gone.
    From here on the event loop informs the head. That learns of an uncaught exception and of the
    exit, but not of the output. The head never starts the process again, and ends it when the run
    fails or goes back to a checkpoint. It also ends if the head is gone.

    Args:
        rank: a negative one is a server's address. It waits until the run needs that server, and
            raises `SystemExit(0)` if it finishes without.
        script: to be checked against the head's.

    Raises:
        PacelineError: the head cannot be reached or has refused, as when a living process has the
            rank, or the run has failed meanwhile.
    """
    head = Enrolment(endpoint, secret, workers=0, script=script, address=rank)
    try:
        start, later = _await_start(head)
    except BaseException:
        head.close()
        raise
    ours, theirs = socket.socketpair()
    keep_from_forks(theirs)
    place = placement.current = take_place(head.process_spec_of(start), Link(theirs), None)
    _OwnAgent(head, start.number, Connection(ours), place.launcher, later)
    return place


def _await_start(head: Enrolment) -> tuple[Start, list[Message]]:
    """Also returns the messages that have come after it."""
    while not (messages := head.tend()):
        wait_for([head.fd], timeout=_TURN)
    first, *later = messages
    if isinstance(first, Shutdown):
        raise RunFailed(first.reason) if first.status else SystemExit(0)
    if not isinstance(first, Start):
        raise ProtocolError(f"the head has sent {type(first).__name__} before any process")
    return first, later


class _OwnAgent:
    def __init__(
        self, head: Enrolment, number: int, script: Connection, launcher: Link, later: list[Message]
    ) -> None:
        self._head = head
        self._number = number
        self._script = script
        self._launcher = launcher
        self._pid = os.getpid()
        self._status = 0
        self._exiting = self._turning = self._closed = False
        self._earlier_hook, sys.excepthook = sys.excepthook, self._confess
        self._loop = loop = background()
        loop.soon(partial(self._begin, later))
        atexit.register(self._exit)

    def _confess(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() == self._pid:
            self._status = 1
            self._launcher.send(crash_of(error, "".join(traceback.format_exception(error))))
        self._earlier_hook(kind, error, trace)

    def _exit(self) -> None:
        if os.getpid() == self._pid:
            with suppress(TimeoutError):
                self._loop.call(self._leave, _GRACE)

    # On the event loop

    def _begin(self, messages: list[Message]) -> None:
        self._timer = self._loop.heartbeat(_TURN, self._turn)
        for message in messages:
            self._obey(message)
        for fd in () if self._closed else (self._head.fd, self._script.fd):
            self._loop.on_readable(fd, self._turn)

    def _turn(self) -> None:
        """It sends the heartbeats, so it may be called in the middle of itself."""
        if self._turning or self._closed:
            return
        self._turning = True
        try:
            self._pass_on()
            for message in self._head.tend():
                self._obey(message)
            self._script.flush()
        finally:
            self._turning = False

    def _pass_on(self) -> None:
        before = None
        while before != (before := self._script.received):
            for message in self._script.pump():
                self._head.send(Said(self._number, msgspec.msgpack.encode(message)))

    def _obey(self, message: Message) -> None:
        if isinstance(message, Kill):
            os.kill(self._pid, message.signal)
        elif isinstance(message, Said):
            self._script.queue(decode_order(message.message))
        elif not isinstance(message, Shutdown):
            reject(message)
        elif not self._closed:  # the end of the connection may follow the head's farewell
            self._close()
            if message.status:
                self._loop.later(_GRACE, partial(self._end, message))

    def _leave(self) -> None:
        self._exiting = True
        if not self._closed:
            self._timer.cancel()
            self._pass_on()
            self._head.send(Ended(self._number, self._status))
            self._close()

    def _close(self) -> None:
        self._closed = True
        self._timer.cancel()
        for fd in self._head.fd, self._script.fd:
            self._loop.forget(fd)
        self._head.close()

    def _end(self, farewell: Shutdown) -> None:
        """The script may be waiting for a coordinator whose machine has vanished."""
        if not self._exiting:
            with suppress(OSError):
                os.write(2, f"paceline: error: {farewell.reason}\n".encode())
            os.kill(self._pid, signal.SIGKILL)
