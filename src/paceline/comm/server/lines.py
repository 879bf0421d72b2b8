"""A worker's connections to the servers. No wait for one outlasts the coordinator's verdict."""

import socket
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from paceline.coordinator.messages import Gone, Message, ServerInfo
from paceline.errors import ProtocolError
from paceline.net import keepalive
from paceline.net.connection import Connection, Destination
from paceline.net.link import Link
from paceline.net.loop import in_thread, wait_for
from paceline.net.peer_state import Meter
from paceline.net.secret import Secret


@dataclass(eq=False)
class ReplicaConnection:
    server_info: ServerInfo
    connection: Connection


class Lines:
    """A line ends when it breaks or its server is dropped. Without a shard, the worker gives up."""

    def __init__(
        self, link: Link, rank: int, secret: Secret, timeout: float, destination: Destination
    ) -> None:
        self.all: list[ReplicaConnection] = []
        self.of: list[list[ReplicaConnection]] = []  # by shard, the senior replica first
        self.meter = Meter()  # of the servers' replies, if those are on another machine
        self._link = link
        self._far = bool(link.round_trip)
        self._rank = rank
        self._secret = secret
        self._patience = timeout + keepalive.SLACK
        self._cut: set[ServerInfo] = set()  # whose keepalive sockets have broken
        self._destination = destination
        self._dialled: set[ServerInfo] = set()
        self._server_infos = link.servers  # as they were when the lines were last held against them
        self._by_fd: dict[int, ReplicaConnection] = {}

    def dial(self, shards: int) -> list[ReplicaConnection]:
        """Connect to the servers that are new, and return their lines."""
        self.of = self.of or [[] for _ in range(shards)]
        server_infos = [
            server_info for server_info in self._link.servers if server_info not in self._dialled
        ]
        self._dialled.update(server_infos)
        calls = {each: in_thread(partial(self._connect, each)) for each in server_infos}
        new: list[ReplicaConnection] = []
        reason = "it was lost"
        for server_info, call in calls.items():
            if not self.outlasts(server_info, call):
                continue
            try:
                line = ReplicaConnection(server_info, Connection(call.result()))
            except (OSError, ProtocolError) as error:
                self._report(server_info, reason := str(error))
                continue
            line.connection.destination = self._destination
            self._by_fd[line.connection.fd] = line
            for lines in (self.all, self.of[server_info.shard], new):
                lines.append(line)
        self._require_every_shard(reason)
        return new

    def outlasts(self, server_info: ServerInfo, work: Future[Any]) -> bool:
        """Wait for a thread's work with a server. False if that is dropped first."""
        while server_info in self._link.servers:
            if work.done():
                return True
            self._link.wait(work)
        return False

    def ask(self, questions: dict[ReplicaConnection, Message]) -> dict[ReplicaConnection, Message]:
        """The answers, from those lines that last."""
        for line, question in questions.items():
            line.connection.queue(question)
        answers: dict[ReplicaConnection, Message] = {}
        while any(line not in answers and line in self.all for line in questions):
            answers.update(self.receive())
        return answers

    def ask_shards(self, shards: Iterable[int], question: Message) -> list[Message]:
        """One answer from each, by whichever replica lives to give it."""
        answers: dict[int, Message] = {}
        shards = list(shards)
        while lines := [self.of[shard][0] for shard in shards if shard not in answers]:
            for line, answer in self.ask(dict.fromkeys(lines, question)).items():
                answers[line.server_info.shard] = answer
        return [answers[shard] for shard in shards]

    def receive(self) -> list[tuple[ReplicaConnection, Message]]:
        """Send what is queued, and wait until something happens, such as the end of a line."""
        if self._server_infos is not self._link.servers:
            self._server_infos = self._link.servers
            for line in [line for line in self.all if line.server_info not in self._server_infos]:
                self._end(line, "it was lost")
            return []
        stalled = []
        for line in self.all:
            try:
                if not line.connection.flush():
                    stalled.append(line.connection.fd)
            except OSError as error:
                self._broke(line, error)
                return []
        received = []
        for fd in wait_for([self._link.fd, *self._by_fd], stalled):
            if fd == self._link.fd:
                self._link.pump()
            else:
                line = self._by_fd[fd]
                before = line.connection.received
                try:
                    received += [(line, message) for message in line.connection.pump()]
                except (OSError, ProtocolError) as error:
                    self._broke(line, error)
                    continue
                if self._far:
                    size = line.connection.received - before
                    self.meter.read(line, size, line.connection.in_frame, monotonic())
        return received

    def _broke(self, line: ReplicaConnection, error: Exception) -> None:
        silence = f"no packet has come for {self._patience:g} s"
        reason = silence if line.server_info in self._cut else str(error)
        if len(self.of[line.server_info.shard]) > 1:
            self._report(line.server_info, reason)
        self._end(line, reason)

    def _report(self, server_info: ServerInfo, error: str) -> None:
        reason = f"worker {self._rank}'s connection to it failed: {error}"
        self._link.send(Gone(server_info.address, reason, server_info.life))

    def _end(self, line: ReplicaConnection, reason: str) -> None:
        """Whatever the server has yet to send can then reach no tensor."""
        self.all.remove(line)
        self.meter.forget(line)
        self.of[line.server_info.shard].remove(line)
        del self._by_fd[line.connection.fd]
        line.connection.close()
        self._require_every_shard(reason)

    def _require_every_shard(self, reason: str) -> None:
        if not all(self.of):  # the coordinator has the last word on why
            self._link.give_up(self._rank, f"its connection to a server failed: {reason}")

    def _connect(self, server_info: ServerInfo) -> socket.socket:
        """On a thread that nobody need wait for, since a frozen server never shakes hands."""
        way = server_info.endpoint, self._secret, self._patience
        watched = keepalive.hold(*way) if keepalive.needed(server_info.endpoint[0]) else None
        sock = keepalive.dial(*way)

        def cut() -> None:
            self._cut.add(server_info)
            with suppress(OSError):  # every wait for the line then ends
                sock.shutdown(socket.SHUT_RDWR)

        if watched:
            keepalive.on_break(watched, cut)
        return sock
