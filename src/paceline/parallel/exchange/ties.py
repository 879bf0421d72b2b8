"""The links between a lead and its followers: how they find gloo, and learn of each other's end."""

import select
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from paceline.comm.allreduce.wire import Rendezvous, form_backend
from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.watch import heartbeat_period
from paceline.errors import RunFailed
from paceline.net.link import Link
from paceline.net.messages import StoreEntry
from paceline.net.polling import poll_milliseconds
from paceline.parallel.base import LEAD
from paceline.parallel.mail import SOCKETS, Mail

_PATIENCE = 30.0  # seconds for gloo to connect, beyond the timeout


class Ties:
    """A thread listens to each link. It calls `hear` with each message, and `lose` at its end."""

    def __init__(self, links: Mapping[int, Link], position: int, size: int, timeout: float) -> None:
        self.links = links
        self.hear: Callable[[int, Message], None] = lambda position, message: None
        self.lose: Callable[[str], None] = lambda reason: None
        self.store = Rendezvous(self._publish)
        self.interface = next((link.local_host for link in links.values()), "127.0.0.1")
        self.ended = threading.Event()
        self._position = position
        self._timeout = timeout
        self._mail: Future[Mail] = Future()
        for peer, link in links.items():
            link.keep_alive(heartbeat_period(timeout))
            _start(self._listen, peer, link)
        _start(self._connect, size)
        try:
            self.mail = self._mail.result(timeout + _PATIENCE)
        except (RuntimeError, TimeoutError) as error:
            self.close()
            why = str(error) or "no answer"
            raise RunFailed(
                f"the processes of a group cannot connect to each other: {why}"
            ) from None

    def close(self) -> None:
        self.ended.set()
        for link in self.links.values():
            link.close()

    def _connect(self, size: int) -> None:
        try:
            backend = form_backend(self.store, self._position, size, self.interface, SOCKETS)
            self._mail.set_result(Mail(backend))
        except RuntimeError as error:
            self._mail.set_exception(error)

    def _publish(self, key: str, value: bytes) -> None:
        self.store.deliver(key, value)
        for link in self.links.values():
            link.send(StoreEntry(key, value))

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
            self.store.abandon()
            if self._mail.done() and not self._mail.exception():
                self._mail.result().fail(RunFailed(f"the worker has ended: {reason}"))
            self.ended.set()

    def _take(self, peer: int, message: Message) -> None:
        if isinstance(message, StoreEntry):
            (self._publish if self._position == LEAD else self.store.deliver)(
                message.key, message.value
            )
        elif not isinstance(message, Heartbeat):
            self.hear(peer, message)


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="paceline-tie", daemon=True).start()
