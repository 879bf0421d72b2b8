"""A split model's parts on their way from one lead straight to a joining one.

The coordinator would have to hold them all. So the joiner listens, and puts what comes into a
temporary file. The state source sends one parameter at a time, before it answers the `Brief`.
"""

import secrets
from collections import deque
from functools import partial
from typing import Any

from paceline.comm.catchup.arrival import Arrival
from paceline.coordinator.messages import Heartbeat, Message
from paceline.coordinator.pauses import Slices
from paceline.errors import ProtocolError, RunFailed, Unreachable
from paceline.net.addresses import Endpoint
from paceline.net.call import HeadCall
from paceline.net.connection import Connection
from paceline.net.hub import Closed, Hub
from paceline.net.loop import background
from paceline.net.peers import dial_peer, host_towards, listen_for_peers
from paceline.recovery.checkpoint import parts
from paceline.state import tree
from paceline.worker.placement import Placement
from paceline.worker.resume.snapshots import Snapshot


class PartsListener:
    """The event loop serves it, until `close`."""

    def __init__(self, place: Placement) -> None:
        host = host_towards(place.coordinator, place.secret)
        listener, self.endpoint = listen_for_peers(host, place.secret)
        self._arrival, self._loop = Arrival(), background()
        self._hub = self._loop.call(
            partial(Hub, listener, place.secret, self._receive, loop=self._loop)
        )

    def snapshot(self, briefing: dict[str, Any]) -> Snapshot:
        """The briefing names its sender's ticket, as an earlier sender may have been lost."""
        if trouble := briefing.get("trouble"):
            raise RunFailed(f"the run's state could not be sent to this group: {trouble}")
        run, ticket = briefing["run"], briefing["ticket"]
        found = [self._arrival.part(f"{ticket}/{each}") for each in range(run["parts"]["count"])]
        return Snapshot(*parts.join(run, briefing["model"], found))

    def close(self) -> None:
        self._loop.call(self._hub.close)

    def _receive(self, connection: Connection, message: Message | Closed) -> None:
        if isinstance(message, Slices):
            self._arrival.add(message)
            self._hub.send(connection, Heartbeat())


def send_parts(place: Placement, endpoint: Endpoint, briefing: dict[str, Any]) -> dict[str, Any]:
    """Returns the rest of the briefing, once the joiner has its parts or is lost or silent."""
    ticket = secrets.token_hex(8)
    messages = (
        Slices(f"{ticket}/{number}", [bytes(data)])
        for number, part in enumerate(briefing.pop("parts"))
        for data in tree.slices_of(part, "the optimizer's state")
    )
    try:
        with HeadCall(endpoint, place.secret, place.job.timeout, dial_peer) as call:
            deque(call.ask_all(messages), maxlen=0)
    except (OSError, ProtocolError, Unreachable) as error:
        return {"trouble": str(error)}
    return briefing | {"ticket": ticket}
