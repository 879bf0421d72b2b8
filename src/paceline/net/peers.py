"""How any process of a run reaches any other, though only the head's port may be open.

    the listener is on        the connection goes
    the dialler's machine     to the listener's own port
    the head's machine        to the head's port, and is handed over to the listener
    another machine           to the listener's own port if that answers, or else through the relay

The handshake is always between the two ends, so the relay sees no more than the network does.
"""

import math
import socket
import time
from contextlib import ExitStack, suppress
from typing import Literal

from paceline.errors import Unreachable
from paceline.net import handshake
from paceline.net.addresses import Endpoint, listen, own_host
from paceline.net.handover import with_inbox
from paceline.net.handshake import Prepare, greets_as, request_relay
from paceline.net.loop import wait_for
from paceline.net.secret import HEAD, Secret

_HEAD_START = 0.5  # seconds for a direct connection, before the relay is tried beside it

_relayed: set[str] = set()
"""Machines that this process has last reached through the relay. They get no head start."""


def has_relay(secret: Secret) -> bool:
    return secret.head is not None


def on_head(endpoint: Endpoint, secret: Secret) -> bool:
    """Whether that listener is on the head's machine. False in a run without a head."""
    return has_relay(secret) and _parts(endpoint)[1] == HEAD


def host_towards(coordinator: Endpoint, secret: Secret) -> str:
    """What `Link.local_host` will be, for a process that has no link yet. Nothing is sent."""
    remote = secret.head and secret.head.machine != HEAD
    address = secret.head.endpoint if secret.head and remote else _parts(coordinator)[0]
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return own_host(probe.getsockname()[0])


def listen_for_peers(host: str, secret: Secret) -> tuple[socket.socket, Endpoint]:
    """A listener for a `Hub`, and the endpoint that any process of the run may give `dial_peer`."""
    return open_to_peers(listen(host), secret)


def open_to_peers(listener: socket.socket, secret: Secret) -> tuple[socket.socket, Endpoint]:
    """The same for a listener that exists, which it takes over."""
    host, port = listener.getsockname()[:2]
    if not secret.head:
        return listener, (host, port)
    name = handshake.new_name()
    return with_inbox(listener, name, secret), (f"{host}/{secret.head.machine}/{name}", port)


def dial_peer(
    endpoint: Endpoint,
    secret: Secret,
    timeout: float | None,
    way: Literal["any", "direct", "relay"] = "any",
    prepare: Prepare | None = None,
) -> socket.socket:
    """Waits and raises as `dial` does. Under "direct", no process relays the bytes."""
    deadline = None if timeout is None else time.monotonic() + timeout
    address, machine, name = _parts(endpoint)
    elsewhere = secret.head and machine != secret.head.machine
    if way == "relay" and not secret.head:
        raise Unreachable("this run has no head, and so no relay")
    if way == "relay" or (elsewhere and machine == HEAD):
        sock = request_relay(f"{machine}/{name}", secret, deadline, prepare)
    elif way == "any" and elsewhere:
        sock = _race(endpoint, secret, deadline, prepare)
    else:
        sock = handshake.connect(address, deadline, prepare)
    return handshake.shake_hands(sock, address, secret, deadline, name)


def _parts(endpoint: Endpoint) -> tuple[Endpoint, str, str]:
    """The listener's own address, its machine's id, and its name."""
    host, machine, name, *_ = *endpoint[0].split("/"), "", ""
    return (host, endpoint[1]), machine, name


def _family(address: Endpoint) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def _race(
    endpoint: Endpoint, secret: Secret, deadline: float | None, prepare: Prepare | None
) -> socket.socket:
    """The connection on which the listener greets first. Only that one goes on to the handshake."""
    address, machine, name = _parts(endpoint)
    head_start = 0 if machine in _relayed else _HEAD_START
    if deadline is not None:
        head_start = min(head_start, max(0, deadline - time.monotonic()) / 2)
    try:
        direct = socket.socket(_family(address))
    except OSError:  # this machine has no IPv6
        return request_relay(f"{machine}/{name}", secret, deadline, prepare)
    with ExitStack() as stack:
        stack.enter_context(direct)
        if prepare:
            prepare(direct)
        direct.setblocking(False)
        with suppress(OSError):  # it goes on in the background, or has failed and never greets
            direct.connect(address)
        if not greets_as(direct, name, head_start):
            relayed = request_relay(f"{machine}/{name}", secret, deadline, prepare)
            left = math.inf if deadline is None else deadline - time.monotonic()
            wait_for([direct.fileno(), relayed.fileno()], timeout=left)
            if not greets_as(direct, name, 0):
                _relayed.add(machine)
                return relayed
            relayed.close()
        _relayed.discard(machine)
        stack.pop_all()
    return direct
