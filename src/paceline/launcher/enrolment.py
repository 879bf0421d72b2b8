"""An agent's line to the head server."""

import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import ProtocolError, RunFailed, Unreachable, UsageError
from paceline.launcher.job import ProcessSpec
from paceline.net.addresses import Endpoint, format_endpoint, own_host
from paceline.net.call import Call
from paceline.net.handshake import FIRST_CONTACT
from paceline.net.head_server_messages import CallBack, Enrolled, Register, Shutdown, Start
from paceline.net.relay import call_back
from paceline.net.secret import Head, Secret
from paceline.net.shared import host_identity, host_name
from paceline.recovery.resume.remote_store import RemoteStore

_SLACK = 5.0  # seconds beyond the timeout
_FILES = 60.0  # beyond the timeout, for the head's disk to take a file


class Enrolment:
    """Raises `PacelineError` if the head server cannot be reached, or refuses. One thread uses it.

    Args:
        offer: the fields of `Register`, after the machine's names.
    """

    def __init__(self, endpoint: Endpoint, secret: Secret, **offer: Any) -> None:
        self.where = format_endpoint(endpoint)
        own_host("127.0.0.1")  # so that a wrong PACELINE_INTERFACE is refused now
        self._call = call = Call(endpoint, secret, FIRST_CONTACT)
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
        store = RemoteStore(head_server, self._secret, start.number, self.timeout + _FILES)
        return replace(process_spec, secret=self._run_secret, remote_store=store)

    def close(self) -> None:
        with suppress(OSError):
            self._call.connection.flush()
        self._call.connection.close()
