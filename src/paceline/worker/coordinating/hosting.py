"""The live coordinator: the core, with sockets and a clock. A server may share its process."""

import os
import socket
import time
from typing import Protocol

from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.messages import (
    Dismiss,
    Gone,
    Heartbeat,
    Hello,
    Message,
    name_of,
    server_address,
)
from paceline.net.connection import Connection
from paceline.net.hub import Closed, Hub
from paceline.net.messages import Report
from paceline.worker.placement import Placement

TICK = 0.2  # seconds
LAST_WORDS = 5.0  # seconds to wait for the final messages to leave

RESIDENT = server_address(0)


class Resident(Protocol):
    """A server in the coordinator's process."""

    def from_worker(self, connection: Connection, message: Message | Closed) -> None: ...

    def from_coordinator(self, message: Message) -> None: ...

    def work(self) -> None: ...


def new_core(place: Placement) -> Coordinator:
    core = Coordinator(
        place.workers, place.servers, place.job.timeout, place.recovery, place.job.replicas
    )
    core.out.detailed = place.job.out is not None
    return core


def sender_of(order: Message) -> int:
    """In whose name the core hears a message from the launcher."""
    return order.address if isinstance(order, Gone) else 0


class CoordinatorHost:
    """It keeps no journal, so the run ends with it."""

    def __init__(self, place: Placement) -> None:
        assert place.listener is not None
        self.hub = Hub(place.listener, place.secret, self._received)
        self.resident: Resident | None = None
        self._core = new_core(place)
        self._launcher = Connection(socket.socket(fileno=os.dup(place.launcher.fd)))
        self.hub.add(self._launcher)
        self._connections: dict[int, Connection] = {}
        self._addresses: dict[Connection, int] = {}
        self._lives: dict[int, int] = {}
        self._received_before: dict[Connection, int] = {}
        self._started = time.monotonic()

    def tell(self, message: Message, sender: int = RESIDENT) -> None:
        self._core.receive(sender, message, time.monotonic() - self._started)

    def run(self) -> None:
        """Serve until the run has ended."""
        tick_at = 0.0
        self._dispatch()
        while self._core.outcome is None:
            self.hub.serve(TICK)
            if time.monotonic() >= tick_at:
                self._tick()
                tick_at = time.monotonic() + TICK
        self.finish()

    def finish(self) -> None:
        self.resident = None
        self._dispatch()
        self._report()
        deadline = time.monotonic() + LAST_WORDS
        self.hub.flush()
        while self.hub.backlogged and time.monotonic() < deadline:
            self.hub.serve(TICK)
        self.hub.close()

    def _received(self, connection: Connection, message: Message | Closed) -> None:
        if isinstance(message, Hello):
            self._greet(connection, message)
        address = self._addresses.get(connection)
        if connection is self._launcher:
            if isinstance(message, Closed):
                self._core.end("the launcher is gone")
            else:
                self.tell(message, sender_of(message))
        elif address is None:  # without a server here it is stale, as that of a replaced process
            if self.resident:
                self.resident.from_worker(connection, message)
        elif isinstance(message, Closed):
            del self._addresses[connection]
            self.tell(Gone(address, message.reason, self._lives[address]), address)
        else:
            self.tell(message, address)
        self._dispatch()

    def _greet(self, connection: Connection, hello: Hello) -> None:
        """Of two lives of one address, the earlier is dismissed and never heard again."""
        address, known = hello.address, self._lives.get(hello.address, -1)
        dismissal = Dismiss(f"{name_of(address)} was dropped from the run, and has been replaced")
        if hello.life <= known:
            self.hub.send(connection, dismissal)
            return
        if (earlier := self._connections.get(address)) in self._addresses:
            del self._addresses[earlier]
            self.tell(Gone(address, "it has been replaced", known), address)
            self._dispatch()
            self.hub.send(earlier, dismissal)
        self._lives[address] = hello.life
        self._addresses[connection] = address
        self._connections[address] = connection

    def _dispatch(self) -> None:
        out, resident = self._core.out, self.resident
        while out.messages:
            for address, message in out.take_messages():
                if resident and address == RESIDENT:
                    resident.from_coordinator(message)
                elif connection := self._connections.get(address):
                    self.hub.send(connection, message)
            self.hub.flush()
            if resident:
                resident.work()

    def _tick(self) -> None:
        # A long message on a slow link holds up its sender's heartbeats.
        for connection, address in self._addresses.items():
            if self._received_before.get(connection) != connection.received:
                self.tell(Heartbeat(), address)
        self._received_before = {c: c.received for c in self._addresses}
        if self.resident:
            self.tell(Heartbeat())
            self.resident.work()
        self._core.tick(time.monotonic() - self._started)
        self._dispatch()
        if self._core.outcome is None:
            self._report()

    def _report(self) -> None:
        core = self._core
        self.hub.send(self._launcher, Report(core.status(), core.out.take_events(), core.outcome))
