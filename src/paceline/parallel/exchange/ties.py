"""The control links between a lead and its followers, over which they learn of each other's end."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic

from paceline.comm.communicator import Communicator
from paceline.comm.group import link_to
from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.rounds import Roster
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import ProtocolError, RunFailed
from paceline.net.link import Link, reject
from paceline.net.loop import background, wait_for
from paceline.net.mesh import PERMANENT, Mesh
from paceline.net.secret import Secret
from paceline.parallel.base import LEAD
from paceline.parallel.mail import Mail

_PATIENCE = 30.0  # seconds for the processes to find each other, beyond the timeout


class Ties:
    """The event loop calls `hear` with each message, and `lose` when a link ends or is silent."""

    def __init__(
        self,
        links: Mapping[int, Link],
        position: int,
        size: int,
        secret: Secret,
        timeout: float,
        host: str,
    ) -> None:
        self.links = links
        self.hear: Callable[[int, Message], None] = lambda position, message: reject(message)
        self.lose: Callable[[str], None] = lambda reason: None
        self.ended = threading.Event()
        self.mesh = Mesh(host, secret, timeout)
        self._position, self._size = position, size
        self._timeout = timeout
        self._known = {position: [self.mesh.endpoint]}
        self._settled = threading.Event()  # every endpoint is known, or a process has gone
        self._mail: Mail | None = None
        self._loop = background()
        self._heard = dict.fromkeys(links, monotonic())  # of the links that the loop reads
        self._closing = threading.RLock()
        for peer, link in links.items():
            link.keep_alive(heartbeat_period(timeout))
            self._loop.on_readable(link.fd, partial(self._read, peer))
            self._loop.soon(partial(self._check, peer))
        try:
            self.mail = self._mail = Mail(self._connect())
        except RunFailed:
            self.close()
            raise

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        return [self._known[position][0] for position in range(self._size)]

    def release(self, set_aside: str | None = None) -> None:
        """The lead leaves in good order. It tells the others if the group is set aside, and why."""
        self.ended.set()
        for peer in self.mail.peers:
            self.mail.post(peer, "orders", [("set_aside", set_aside)] if set_aside else [])
        self.mail.close()
        self.close()

    def close(self) -> None:
        self.ended.set()
        for peer, link in self.links.items():
            self._unwatch(peer)
            link.close()
        self.mesh.close()

    def _connect(self) -> Communicator:
        """Each follower tells the lead where it listens, and the lead tells all."""
        failure = "the processes of a group cannot connect to each other"
        roster = Roster(PERMANENT, {}, False, self._known)
        if self._position != LEAD:
            self.links[LEAD].send(roster)
        if self._size > 1 and not self._settled.wait(self._timeout + _PATIENCE):
            raise RunFailed(f"{failure}: no answer")
        if len(self._known) < self._size:
            raise RunFailed(f"{failure}: one of them has gone")
        for link in self.links.values() if self._position == LEAD else ():
            link.send(roster)
        peers = link_to(self.mesh, roster, range(self._size), self._position, 0)
        communicator = Communicator(self.mesh, [peers[n] for n in range(self._size)], PERMANENT)
        for why in communicator.connected().result().values():
            raise RunFailed(f"{failure}: {why}")
        return communicator

    def _read(self, peer: int) -> None:
        link = self.links[peer]
        try:
            with self._closing:
                if peer in self._heard and wait_for([link.fd], timeout=0):
                    self._heard[peer] = monotonic()
                    link.pump()
        except (RunFailed, ProtocolError):
            self._end(peer, "has gone")
        while link.inbox:
            self._take(peer, link.inbox.popleft())

    def _check(self, peer: int) -> None:
        self._read(peer)
        if (heard := self._heard.get(peer)) is None:
            return
        if (left := heard + self._timeout - monotonic()) > 0:
            self._loop.later(left, partial(self._check, peer))
        else:
            self._end(peer, f"was silent for {self._timeout:g} s")

    def _unwatch(self, peer: int) -> None:
        with self._closing:
            if self._heard.pop(peer, None) is not None:
                self._loop.forget(self.links[peer].fd)

    def _end(self, peer: int, reason: str) -> None:
        self._unwatch(peer)
        if not self.ended.is_set():
            reason = f"process {peer} of its group {reason}"
            self.lose(reason)
            if self._mail:
                self._mail.fail(RunFailed(f"the worker has ended: {reason}"))
            self.ended.set()
            self._settled.set()
            if not self._mail:  # it is still connecting
                self.mesh.close()

    def _take(self, peer: int, message: Message) -> None:
        if isinstance(message, Roster):
            self._known |= message.endpoints
            if len(self._known) == self._size:
                self._settled.set()
        elif not isinstance(message, Heartbeat):
            self.hear(peer, message)
