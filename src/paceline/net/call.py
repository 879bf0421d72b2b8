"""A connection to a head server, on which no wait is for ever."""

from collections import deque
from typing import Self

from paceline.coordinator.messages import Message
from paceline.net.addresses import Endpoint, format_endpoint
from paceline.net.connection import Connection
from paceline.net.handshake import dial
from paceline.net.loop import wait_for
from paceline.net.secret import Secret


class HeadCall:
    """Raises as `dial` does, and later `OSError`, as when nothing moves for `patience` seconds."""

    def __init__(self, endpoint: Endpoint, secret: Secret, patience: float) -> None:
        self.connection = Connection(dial(endpoint, secret, patience))
        self.inbox: deque[Message] = deque()  # what came on the heels of an answer
        self.endpoint: Endpoint = self.connection.socket.getpeername()[:2]  # with no name in it
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.connection.close()

    def ask(self, question: Message) -> Message:
        connection = self.connection
        connection.queue(question)
        while not self.inbox:
            unsent = [] if connection.flush() else [connection.fd]
            if not wait_for([connection.fd], unsent, self._patience):
                where = format_endpoint(self.endpoint)
                raise TimeoutError(f"{where} has not answered for {self._patience:g} s")
            self.inbox.extend(connection.pump())
        return self.inbox.popleft()
