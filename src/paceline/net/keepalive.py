"""Notices a network that drops packets in silence, between two processes that are both alive.

A *keepalive socket* is a connection that carries nothing but the kernel's keepalives. So unlike one
with data, it does not break because its peer is slow, busy or frozen: the coordinator judges those.
"""

import math
import socket
from collections.abc import Callable
from functools import partial

from paceline import linux
from paceline.net.addresses import Endpoint, is_loopback
from paceline.net.connection import keep_from_forks
from paceline.net.loop import background
from paceline.net.peers import dial_peer
from paceline.net.secret import Secret

SLACK = 1.0
"""Seconds to add to the timeout, so that the coordinator's verdict on a silent peer comes first."""


def needed(host: str) -> bool:
    return not is_loopback(host)


def probe(sock: socket.socket, patience: float) -> None:
    """While it is idle, it fails once the other host has not answered for `patience` seconds.

    The probes also keep a router from forgetting the connection.
    """
    period = math.ceil(min(patience / 100, 32767))  # the kernel's limits are that, and 127 probes
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, linux.TCP_KEEPIDLE, period)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, period)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, math.ceil(min(patience / period, 127)))


def watch(sock: socket.socket, patience: float) -> None:
    """As `probe`, and also while it connects or sends."""
    probe(sock, patience)
    milliseconds = int(min(patience * 1000, 2**31 - 1))
    sock.setsockopt(socket.IPPROTO_TCP, linux.TCP_USER_TIMEOUT, milliseconds)


def hold(endpoint: Endpoint, secret: Secret, patience: float) -> socket.socket:
    """A keepalive socket to a peer. If it is relayed, the relay watches the second half."""
    return dial_peer(endpoint, secret, None, prepare=partial(watch, patience=patience))


def dial(endpoint: Endpoint, secret: Secret, patience: float) -> socket.socket:
    """A connection for data. Only its handshake is watched: a full window would pass for a cut."""
    sock = hold(endpoint, secret, patience)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
    sock.setsockopt(socket.IPPROTO_TCP, linux.TCP_USER_TIMEOUT, 0)
    return sock


def on_break(keepalive: socket.socket, callback: Callable[[], None]) -> None:
    """Close it when it ends, and call back on the event loop unless the peer has closed it."""

    def ended() -> None:
        with keepalive:
            try:
                keepalive.recv(1)
            except OSError as error:
                if not isinstance(error, ConnectionError):
                    callback()

    keep_from_forks(keepalive)
    keepalive.setblocking(False)
    background().on_hangup(keepalive.fileno(), ended)
