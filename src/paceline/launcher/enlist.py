"""A process that another engine has started, and that is its own agent at the head server."""

import atexit
import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from types import TracebackType

import msgspec

from paceline.errors import RunFailed
from paceline.launcher.child import take_place
from paceline.launcher.enrolment import Enrolment
from paceline.net.addresses import Endpoint
from paceline.net.connection import Connection, keep_from_forks
from paceline.net.head_server_messages import Ended, Kill, Said, Script, Shutdown, Start
from paceline.net.link import Link
from paceline.net.messages import Crashed, decode_order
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
    From here on a thread keeps the head informed. It learns of an uncaught exception and of the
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
        start = _await_start(head)
    except BaseException:
        head.close()
        raise
    ours, theirs = socket.socketpair()
    keep_from_forks(theirs)
    place = placement.current = take_place(head.process_spec_of(start), Link(theirs), None)
    _Relay(head, start.number, Connection(ours), place.launcher)
    return place


def _await_start(head: Enrolment) -> Start:
    while True:
        for message in head.tend():
            if isinstance(message, Start):
                return message
            if isinstance(message, Shutdown):
                raise RunFailed(message.reason) if message.status else SystemExit(0)
        _wait([head.fd])


class _Relay:
    def __init__(self, head: Enrolment, number: int, script: Connection, launcher: Link) -> None:
        self._head = head
        self._number = number
        self._script = script
        self._launcher = launcher
        self._pid = os.getpid()
        self._status = 0
        self._exiting = threading.Event()
        self._earlier_hook, sys.excepthook = sys.excepthook, self._confess
        self._thread = threading.Thread(target=self._relay, name="paceline-relay", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def _confess(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() == self._pid:
            self._status = 1
            text = "".join(traceback.format_exception(kind, error, trace))
            self._launcher.send(Crashed(text, isinstance(error, RunFailed)))
        self._earlier_hook(kind, error, trace)

    def _exit(self) -> None:
        if os.getpid() == self._pid:
            self._exiting.set()
            self._thread.join(_GRACE)

    def _relay(self) -> None:
        head = self._head
        while True:
            exiting, before = self._exiting.is_set(), None
            while before != (before := self._script.received):
                for message in self._script.pump():
                    head.send(Said(self._number, msgspec.msgpack.encode(message)))
            if exiting:
                head.send(Ended(self._number, self._status))
                head.close()
                return
            for message in head.tend():
                if isinstance(message, Kill):
                    os.kill(self._pid, message.signal)
                elif isinstance(message, Said):
                    self._script.queue(decode_order(message.message))
                    self._script.drain()
                elif isinstance(message, Shutdown):
                    head.close()
                    self._end(message)
                    return
            _wait([head.fd, self._script.fd])

    def _end(self, farewell: Shutdown) -> None:
        """It may be waiting for a coordinator whose machine has vanished."""
        if farewell.status and not self._exiting.wait(_GRACE):
            with suppress(OSError):
                os.write(2, f"paceline: error: {farewell.reason}\n".encode())
            os.kill(self._pid, signal.SIGKILL)


def _wait(fds: list[int]) -> None:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    poller.poll(_TURN * 1000)
