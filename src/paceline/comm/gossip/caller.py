"""A worker's calls on its peers. Each ends with an answer, or with that peer out of the run."""

import select
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Literal

from paceline.comm.gossip.service import blank, payload
from paceline.coordinator.messages import Gone, Message
from paceline.errors import ProtocolError
from paceline.net import dial_peer, has_relay
from paceline.net.addresses import Endpoint
from paceline.net.connection import Connection, poll_milliseconds
from paceline.net.link import Link
from paceline.net.messages import Ask, Attach, Model
from paceline.net.secret import Secret
from paceline.state.layout import Block, Layout


class Caller:
    def __init__(self, layout: Layout, link: Link, secret: Secret, timeout: float) -> None:
        self.endpoints: dict[int, Endpoint] = {}  # of the peers that are not known to be lost
        self.lives: dict[int, int] = {}
        self._layout = layout
        self._link = link
        self._secret = secret
        self._timeout = timeout
        self._connections: dict[int, Connection] = {}

    def meet(self, endpoints: dict[int, Endpoint]) -> None:
        """A rank may now be another process. Only in a run with a head does its endpoint tell."""
        for peer in list(self._connections):
            if not has_relay(self._secret) or endpoints.get(peer) != self.endpoints[peer]:
                self.forget(peer)
        self.endpoints = endpoints

    def call(self, peer: int, ask: Ask, sent: Block | None = None) -> Block | None:
        """A peer that cannot be reached is reported, so a `Gone` for it is sure to come.

        A pairing whose connection breaks may also end without an answer, and with the peer kept.
        """
        if peer not in self.endpoints:
            return None
        try:
            return self._ask_either_way(peer, ask, sent)
        except (OSError, ProtocolError) as error:
            reason = f"worker {ask.worker} could not reach it: {error}"
            self._link.send(Gone(peer, reason, self.lives.get(peer)))
            self.forget(peer)
            return None

    def ask(self, peer: int, ask: Ask, sent: Block | None = None) -> Block:
        if peer not in self._connections:
            self._attach(peer, ask.worker, "any")
        answer = blank(self._layout)
        views = payload(answer)
        connection = self._connections[peer]
        connection.destination = lambda said: views if isinstance(said, Model) else ()
        self._converse(peer, ask, payload(sent) if sent else ())
        connection.destination = lambda said: ()
        return answer

    def forget(self, peer: int) -> None:
        self.endpoints.pop(peer, None)
        if connection := self._connections.pop(peer, None):
            connection.close()

    def close(self) -> None:
        for peer in list(self._connections):
            self.forget(peer)

    def _ask_either_way(self, peer: int, ask: Ask, sent: Block | None) -> Block | None:
        """A failure of the direct path is not to cost a peer that the head still reaches."""
        try:
            return self.ask(peer, ask, sent)
        except (OSError, ProtocolError):
            if not has_relay(self._secret):
                raise
        if broken := self._connections.pop(peer, None):
            broken.close()
        self._attach(peer, ask.worker, "relay")
        return None if sent else self.ask(peer, ask)  # the peer may have had the pairing already

    def _attach(self, peer: int, rank: int, way: Literal["any", "relay"]) -> None:
        self._connections[peer] = self._dial(peer, way)
        self._converse(peer, Attach(rank, None), ())

    def _dial(self, peer: int, way: Literal["any", "relay"]) -> Connection:
        """On a thread, because a frozen peer accepts the connection and then says nothing."""
        dialled: Future[socket.socket] = Future()
        endpoint = self.endpoints[peer]
        bell, rope = socket.socketpair()

        def connect() -> None:
            with rope:
                try:
                    dialled.set_result(dial_peer(endpoint, self._secret, None, way))
                except Exception as error:
                    dialled.set_exception(error)

        threading.Thread(target=connect, name="paceline-dial", daemon=True).start()
        with bell:
            self._wait(peer, bell.fileno(), select.POLLIN)
        return Connection(dialled.result())

    def _converse(self, peer: int, message: Message, views: Sequence[memoryview]) -> None:
        connection = self._connections[peer]
        connection.queue(message, views)
        while not connection.flush():
            self._wait(peer, connection.fd, select.POLLOUT)
        while not connection.pump():
            self._wait(peer, connection.fd, select.POLLIN)

    def _wait(self, peer: int, fd: int, event: int) -> None:
        """A frozen peer is dropped after one timeout. A second means that the link to it is cut."""
        poller = select.poll()
        poller.register(fd, event)
        poller.register(self._link.fd, select.POLLIN)
        timeouts, deadline = 0, time.monotonic() + self._timeout
        while timeouts < 2:
            if any(isinstance(said, Gone) and said.address == peer for said in self._link.inbox):
                raise ConnectionAbortedError("it has been dropped")
            left = max(0.0, deadline - time.monotonic())
            ready = dict(poller.poll(poll_milliseconds(left)))
            if fd in ready:
                return
            if ready:
                self._link.pump()
            else:
                timeouts, deadline = timeouts + 1, time.monotonic() + self._timeout
        raise TimeoutError(f"no answer in {2 * self._timeout:g} s")
