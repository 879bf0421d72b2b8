"""An agent's line to the head server, and its wait for a head that cannot be reached."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import ProtocolError, RunFailed, Unreachable, UsageError
from paceline.launcher.job import ProcessSpec
from paceline.net.addresses import Endpoint, format_endpoint, own_host
from paceline.net.call import HeadCall
from paceline.net.handshake import FIRST_CONTACT
from paceline.net.head_server_messages import CallBack, Enrolled, Register, Shutdown, Start
from paceline.net.loop import in_thread
from paceline.net.relay import call_back
from paceline.net.secret import Head, Secret
from paceline.net.shared import host_identity, host_name
from paceline.report.view import View
from paceline.worker.resume.remote_store import RemoteStore

_SLACK = 5.0  # seconds beyond the timeout
_FILES = 60.0  # beyond the timeout, for the head's disk to take a file

_LONGEST_WAIT = 24  # hours, which outlast a night without a link
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # seconds between two calls
_TURN = 0.1  # seconds


class Enrolment:
    """Raises `PacelineError` if the head server cannot be reached, or refuses. One thread uses it.

    Args:
        offer: the fields of `Register`, after the machine's names.
    """

    def __init__(self, endpoint: Endpoint, secret: Secret, **offer: Any) -> None:
        self.where = format_endpoint(endpoint)
        own_host("127.0.0.1")  # so that a wrong PACELINE_INTERFACE is refused now
        self._call = call = HeadCall(endpoint, secret, FIRST_CONTACT)
        try:
            answer = call.ask(Register(host_name(), host_identity(), **offer))
        except OSError as error:
            answer = Shutdown(
                1, f"{self.where} has not taken this machine: {error}", temporary=True
            )
        if not isinstance(answer, Enrolled):
            self.close()
            if isinstance(answer, Shutdown):
                raise (Unreachable if answer.temporary else UsageError)(answer.reason)
            raise RunFailed(f"{self.where} has the secret, but does not answer as a head does")
        self.fd = call.connection.fd
        self.timeout = answer.timeout
        self._secret = secret
        self._run_secret: Secret | None = None  # of the processes that it has started last
        self._heard = self._spoken = time.monotonic()

    def send(self, message: Message) -> None:
        """It leaves with the next `tend`."""
        self._call.connection.queue(message)

    def tend(self) -> list[Message]:
        """Call it several times a second. It never waits. The last message is a `Shutdown`."""
        connection, now = self._call.connection, time.monotonic()
        if now - self._spoken >= heartbeat_period(self.timeout):
            self._spoken = now
            connection.queue(Heartbeat())
        with suppress(OSError):  # reading finds the end, after what the head has said last
            connection.flush()
        messages = list(self._call.inbox)
        self._call.inbox.clear()
        try:
            before = None
            while before != (before := connection.received):
                messages += connection.pump()
        except (OSError, ProtocolError):
            messages.append(Shutdown(1, f"the head at {self.where} is gone", temporary=True))
        if messages:
            self._heard = now
        elif now - self._heard > self.timeout + _SLACK:
            silence = f"has been silent for {self.timeout:g} s"
            messages.append(Shutdown(1, f"the head at {self.where} {silence}", temporary=True))
        for message in messages:
            # Before this machine has started a process, a call back is for an earlier attempt.
            if isinstance(message, CallBack) and self._run_secret:
                call_back(message, self._run_secret, self.timeout + _SLACK)
        return [message for message in messages if not isinstance(message, CallBack | Heartbeat)]

    def process_spec_of(self, start: Start) -> ProcessSpec:
        """With the key, and the address by which this machine has reached the head."""
        process_spec = msgspec.msgpack.decode(start.process_spec, type=ProcessSpec)
        sent, head_server = process_spec.secret, self._call.endpoint
        assert sent.head
        self._run_secret = replace(
            self._secret.derive(start.salt),
            encrypt=sent.encrypt,
            head=Head(head_server, sent.head.machine),
        )
        return replace(process_spec, secret=self._run_secret, remote_store=self.store(start.number))

    def store(self, number: int = -1) -> RemoteStore:
        """Without the number of a process, it can only be read."""
        return RemoteStore(self._call.endpoint, self._secret, number, self.timeout + _FILES)

    def close(self) -> None:
        with suppress(OSError):
            self._call.connection.flush()
        self._call.connection.close()


def await_head(
    enrol: Callable[[], Enrolment],
    trouble: str | None,
    view: View,
    leave: Callable[[], str | None],
) -> Enrolment | Shutdown:
    """Call `enrol` until the head answers, or else say why the agent is to end. Raises a refusal.

    Args:
        trouble: why the last enrolment has ended, if there was one.
        leave: asked each turn. A reason ends the wait at once.
    """

    def say(trouble: str) -> None:
        limit = f"{_LONGEST_WAIT:g} h"
        view.note(f"{trouble.rstrip('.')}. This machine keeps calling the head, for up to {limit}")

    if trouble:
        say(trouble)
    deadline, pause = time.monotonic() + _LONGEST_WAIT * 3600, _FIRST_PAUSE
    call = _call_after(pause if trouble else 0, enrol)
    while not (reason := leave()):
        if not wait([call], _TURN).done:
            continue
        try:
            return call.result()
        except Unreachable as error:
            if time.monotonic() > deadline:
                return Shutdown(1, f"the head has not answered for {_LONGEST_WAIT:g} h: {error}")
            if not trouble:
                say(trouble := str(error))
        call = _call_after(pause := min(2 * pause, _LONGEST_PAUSE), enrol)
    return Shutdown(1, reason)


def _call_after(seconds: float, enrol: Callable[[], Enrolment]) -> Future[Enrolment]:
    """On a thread, since a call to an address that drops packets takes seconds to fail."""

    def call() -> Enrolment:
        time.sleep(seconds)
        return enrol()

    return in_thread(call)
