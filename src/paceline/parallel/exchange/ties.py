"""The control links between a lead and its followers, over which they learn of each other's end."""

import select
import threading
from collections.abc import Callable, Mapping

from paceline.comm.communicator import Communicator
from paceline.comm.group import link_to
from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.rounds import Roster
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import RunFailed
from paceline.net.connection import poll_milliseconds
from paceline.net.link import Link
from paceline.net.mesh import PERMANENT, Mesh
from paceline.net.secret import Secret
from paceline.parallel.base import LEAD
from paceline.parallel.mail import Mail

_PATIENCE = 30.0  # seconds for the processes to find each other, beyond the timeout


class Ties:
    """A thread listens to each link. It calls `hear` with each message, and `lose` at its end."""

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
        self.hear: Callable[[int, Message], None] = lambda position, message: None
        self.lose: Callable[[str], None] = lambda reason: None
        self.ended = threading.Event()
        self.mesh = Mesh(host, secret, timeout)
        self._position, self._size = position, size
        self._timeout = timeout
        self._known = {position: [self.mesh.endpoint]}
        self._settled = threading.Event()  # every endpoint is known, or a process has gone
        self._mail: Mail | None = None
        for peer, link in links.items():
            link.keep_alive(heartbeat_period(timeout))
            _start(self._listen, peer, link)
        try:
            self.mail = self._mail = Mail(self._connect())
        except RunFailed:
            self.close()
            raise

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        return [self._known[position][0] for position in range(self._size)]

    def close(self) -> None:
        self.ended.set()
        for link in self.links.values():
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

    def _listen(self, peer: int, link: Link) -> None:
        readable = select.poll()
        readable.register(link.fd, select.POLLIN)
        reason = f"was silent for {self._timeout:g} s"
        try:
            while link.inbox or readable.poll(poll_milliseconds(self._timeout)):
                if not link.inbox:
                    link.pump()
                while link.inbox:
                    self._take(peer, link.inbox.popleft())
        except (RunFailed, ValueError):
            reason = "has gone"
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


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="paceline-tie", daemon=True).start()
