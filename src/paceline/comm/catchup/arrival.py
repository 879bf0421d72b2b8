"""A joiner's state on its way from the state source, under every strategy and split.

The coordinator would have to hold and journal it all. So the joiner listens, and puts what comes
into a temporary file. Only the last few megabytes go through the coordinator, with the invitation,
and a small state needs no call at all.
"""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from paceline.coordinator.messages import Blob, Heartbeat, Message
from paceline.coordinator.pauses import Invite, Slices
from paceline.errors import ProtocolError, RunFailed, Unreachable
from paceline.net.addresses import Endpoint
from paceline.net.call import HeadCall
from paceline.net.connection import Connection
from paceline.net.hub import Closed, Hub
from paceline.net.loop import background
from paceline.net.peers import listen_for_peers
from paceline.net.secret import Secret
from paceline.state import tree
from paceline.state.stored import Slice, Spool

_MESSAGE = 4 << 20  # bytes of state, after which a message is full
_AHEAD = 3  # messages that may be on their way
_TICKET, _TROUBLE = "ticket", "trouble"  # no part has such a name


def send_ahead(
    parts: Iterable[tuple[str, object]], call: Callable[[], HeadCall]
) -> dict[str, Blob]:
    """Returns the rest, for the invitation, once the joiner has all else or is lost or silent.

    It takes one part at a time. The rest has a ticket, as an earlier sender may have been lost.
    """
    ticket, rest = secrets.token_hex(8), dict[str, Blob]()

    def full_messages() -> Iterator[Slices]:
        size = 0
        for name, part in parts:
            for data in tree.slices_of(part):
                rest.setdefault(name, []).append(bytes(data))
                if (size := size + len(data)) >= _MESSAGE:
                    yield Slices(ticket, dict(rest))
                    rest.clear()
                    size = 0

    messages = full_messages()
    if first := next(messages, None):
        messages = chain([first], messages)
        del first
        try:
            with call() as joiner:
                deque(joiner.ask_all(messages, _AHEAD), maxlen=0)
        except (OSError, ProtocolError, Unreachable) as error:
            return {_TROUBLE: [str(error).encode()]}
    return rest | {_TICKET: [ticket.encode()]}


class Arrival:
    def __init__(self) -> None:
        self.endpoint: Endpoint | None = None
        self._spool = Spool()
        self._blobs: dict[str, dict[str, list[Slice]]] = defaultdict(dict)  # by ticket

    @contextmanager
    def listening(self, host: str, secret: Secret) -> Iterator[None]:
        """The event loop takes the slices meanwhile."""

        def receive(connection: Connection, message: Message | Closed) -> None:
            if isinstance(message, Slices):
                self.add(message)
                hub.send(connection, Heartbeat())

        listener, self.endpoint = listen_for_peers(host, secret)
        hub = background().call(partial(Hub, listener, secret, receive, loop=background()))
        try:
            yield
        finally:
            background().call(hub.close)

    def add(self, slices: Slices) -> None:
        for name, blob in slices.parts.items():
            self._blobs[slices.ticket].setdefault(name, []).extend(map(self._spool.keep, blob))

    def parts(self, invite: Invite) -> dict[str, Any]:
        """Each is a tree whose tensors are `Stored`."""
        rest = dict(invite.parts)
        for trouble in rest.get(_TROUBLE, ()):
            raise RunFailed(f"the run's state could not be sent to this worker: {trouble.decode()}")
        ticket = b"".join(rest.pop(_TICKET, ())).decode()  # a live join has none
        self.add(Slices(ticket, rest))
        blobs = self._blobs.pop(ticket)
        return {name: tree.decode(blob, lazy=True) for name, blob in blobs.items()}
