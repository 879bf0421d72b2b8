"""How the processes of a group find each other.

    Announce        each to the launcher. The lead's says where it listens
    Introduction    to each, once the group is whole and all have the same traits
    Enter           a follower to its lead, after the usual handshake

So no coordinator has a part in it, and none needs to know that a worker is several processes.
"""

import socket
import time
from contextlib import ExitStack

from paceline.coordinator.messages import Dismiss, Message
from paceline.errors import ProtocolError, RunFailed
from paceline.net.addresses import Endpoint
from paceline.net.connection import Connection
from paceline.net.hub import Closed, Hub
from paceline.net.link import Link, reject
from paceline.net.messages import Announce, Enter, Introduction
from paceline.net.peers import dial_peer, host_towards, listen_for_peers
from paceline.worker.placement import Placement

_SLACK = 5.0  # seconds beyond the timeout


def gather(place: Placement, size: int, traits: dict[str, str]) -> dict[int, Link]:
    """Links by position: for the lead one to each follower, and for a follower one to the lead.

    It waits until the group is whole, and sets `place.life` to the group's own, with which the lead
    is to say Hello.
    """
    position = place.address % size
    if size == 1:
        place.launcher.send(Announce("allreduce"))
        return {}
    if position:
        return {0: _call(place, position, _announce(place, size, traits, None))}
    host = host_towards(place.coordinator, place.secret)
    listener, endpoint = listen_for_peers(host, place.secret)
    with listener:
        _announce(place, size, traits, endpoint)
        return _receive(place, size, listener)


def _announce(
    place: Placement, size: int, traits: dict[str, str], endpoint: Endpoint | None
) -> Endpoint:
    place.launcher.send(Announce("allreduce", size, traits, endpoint))
    introduction = place.launcher.expect(Introduction, _end_if_dismissed)
    place.life = introduction.life
    return introduction.lead


def _end_if_dismissed(message: Message) -> None:
    if isinstance(message, Dismiss):  # the run has finished before this group was whole
        raise SystemExit(0)
    reject(message)


def _call(place: Placement, position: int, lead: Endpoint) -> Link:
    patience = place.job.timeout + _SLACK
    try:
        link = Link(dial_peer(lead, place.secret, patience), "its lead")
    except (OSError, ProtocolError) as error:
        raise RunFailed(f"process {position} cannot reach its lead: {error}") from None
    link.send(Enter(place.address, place.life))
    try:  # the lead answers when all are there, and a hub reads no more
        link.expect(Enter, reject, 2 * patience)
    except TimeoutError:
        silence = f"has been silent for {patience:g} s"
        raise RunFailed(f"the lead of process {position} {silence}") from None
    return link


def _receive(place: Placement, size: int, listener: socket.socket) -> dict[int, Link]:
    links: dict[int, Link] = {}

    def received(connection: Connection, message: Message | Closed) -> None:
        if isinstance(message, Enter) and message.life == place.life:
            position = message.address - place.address
            if 0 < position < size and position not in links:
                links[position] = Link(hub.release(connection), f"process {position}")
                stack.callback(links[position].close)
        hub.drop(connection)  # unless it is now a link, it is stale: that of an earlier group

    hub = Hub(listener, place.secret, received)
    try:
        with ExitStack() as stack:
            deadline = time.monotonic() + place.job.timeout + _SLACK
            while absent := [at for at in range(1, size) if at not in links]:
                if (left := deadline - time.monotonic()) < 0:
                    raise RunFailed(
                        f"process {absent[0]} has not reached its lead in {place.job.timeout:g} s. "
                        "Check any firewall between their machines, and PACELINE_INTERFACE."
                    )
                hub.serve(left)
            stack.pop_all()
    finally:
        hub.close()
    for link in links.values():
        link.send(Enter(place.address, place.life))
    return dict(sorted(links.items()))
