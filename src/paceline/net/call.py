"""A connection to a listener that answers each message, such as a head server. No wait hangs."""

import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from paceline.coordinator.messages import Message
from paceline.net.addresses import Endpoint, format_endpoint
from paceline.net.connection import Connection
from paceline.net.handshake import dial
from paceline.net.loop import wait_for
from paceline.net.secret import Secret

_AHEAD = 16  # questions that may be on their way


class HeadCall:
    """Raises as `dial` does, and later `OSError`, as when nothing moves for `patience` seconds."""

    def __init__(
        self,
        endpoint: Endpoint,
        secret: Secret,
        patience: float,
        dial: Callable[[Endpoint, Secret, float], socket.socket] = dial,
    ) -> None:
        self.connection = Connection(dial(endpoint, secret, patience))
        self.inbox: deque[Message] = deque()  # what came on the heels of an answer
        self.endpoint: Endpoint = self.connection.socket.getpeername()[:2]  # with no name in it
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.connection.close()

    def ask(self, question: Message) -> Message:
        self.connection.queue(question)
        return self._answer()

    def ask_all(self, questions: Iterable[Message], ahead: int = _AHEAD) -> Iterator[Message]:
        """The answers, in order. No question waits for the one before, so a far link stays full."""
        unanswered = 0
        for question in questions:
            self.connection.queue(question)
            if unanswered < ahead - 1:
                unanswered += 1
            else:
                yield self._answer()
        for _ in range(unanswered):
            yield self._answer()

    def _answer(self) -> Message:
        connection = self.connection
        connection.flush()
        while not self.inbox:
            unsent = [] if connection.flush() else [connection.fd]
            if not wait_for([connection.fd], unsent, self._patience):
                where = format_endpoint(self.endpoint)
                raise TimeoutError(f"{where} has not answered for {self._patience:g} s")
            self.inbox.extend(connection.pump())
        return self.inbox.popleft()
