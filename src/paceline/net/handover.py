"""A listener that also takes connections which another process of its machine has made.

The head and the agents pass it their descriptors, so the bytes do not pass through those processes.
"""

import os
import socket

from paceline.net.secret import Secret


class Inbox(socket.socket):
    """A Unix socket at which descriptors arrive. It is used like a listener."""

    def accept(self) -> tuple[socket.socket, None]:
        _, fds, _, _ = socket.recv_fds(self, 1, 1)
        try:
            os.set_inheritable(fds[0], False)
            return socket.socket(fileno=fds[0]), None
        except (IndexError, OSError):  # any user of this machine may send to it
            for fd in fds:
                os.close(fd)
            raise ConnectionAbortedError("no socket has arrived") from None


class PeerListener(socket.socket):
    """Takes over a TCP listener and an inbox, by their descriptors."""

    def __init__(self, listener: int, inbox: int) -> None:
        super().__init__(fileno=listener)
        self.inbox = Inbox(fileno=inbox)
        self.name: str = self.inbox.getsockname().decode().rpartition("/")[2]

    def close(self) -> None:
        self.inbox.close()
        super().close()


def with_inbox(listener: socket.socket, name: str, secret: Secret) -> PeerListener:
    with listener, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(_address(name, secret))
        return PeerListener(listener.detach(), inbox.detach())


def sockets_of(listener: socket.socket) -> list[socket.socket]:
    return [listener, listener.inbox] if isinstance(listener, PeerListener) else [listener]


def hand_over(sock: socket.socket, name: str, secret: Secret) -> None:
    """Waits while that listener's inbox is full. Raises `OSError` if the run has no such one."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(_address(name, secret))
        socket.send_fds(sender, [b"+"], [sock.fileno()])


def _address(name: str, secret: Secret) -> str:
    """It is in no file system. It depends on the secret, so a run reaches only its own inboxes."""
    return f"\0paceline/{secret.derive(name.encode()).key[:16].hex()}/{name}"
