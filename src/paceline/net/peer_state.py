"""What the mesh keeps for each other process: its links, and the messages that are under way."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from statistics import median
from typing import Any

import numpy as np

from paceline.coordinator.messages import Message
from paceline.coordinator.rounds import PeerFrame
from paceline.errors import PacelineError
from paceline.linux import tcp_info
from paceline.net.addresses import Endpoint
from paceline.net.arena import Arenas
from paceline.net.connection import Connection

Key = tuple[int, int, int, int]
"""Names a message between two peers: the generation, the channel, the operation, and its part."""


FASTEST = 125e6  # bytes a second, beyond which the processor's time for them counts as much
_TIMED = 16 << 10  # fewer bytes may all come in one packet
_FEWEST, _REMEMBERED = 5, 9  # rates


class LinkFailed(PacelineError):
    """A peer has died, cannot be reached, or has been given up."""


class Pending:
    """What a coroutine of the mesh awaits."""

    __slots__ = ("done", "error", "resume", "value")

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.error: Exception | None = None
        self.resume: Callable[[], None] | None = None

    def __await__(self) -> Generator["Pending", None, Any]:
        if not self.done:
            yield self
        if self.error:
            raise self.error
        return self.value


class Meter:
    """Times how fast bytes arrive on all links together, while some frame has arrived in part.

    The rest of such a frame is on its way, so neither the delay nor a late sender is counted.
    """

    def __init__(self) -> None:
        self._rates: deque[float] = deque(maxlen=_REMEMBERED)
        self._unfinished: set[object] = set()  # links
        self._since, self._first, self._later = 0.0, 0, 0

    @property
    def rate(self) -> float:
        """Bytes a second, or 0 if that is not known yet."""
        return median(self._rates) if len(self._rates) >= _FEWEST else 0.0

    def read(self, link: object, nbytes: int, unfinished: bool, now: float) -> None:
        if self._unfinished:
            self._later += nbytes
        else:
            self._since, self._first, self._later = now, nbytes, 0
        (self._unfinished.add if unfinished else self._unfinished.discard)(link)
        if not self._unfinished and self._first + self._later >= _TIMED:
            seconds = now - self._since
            self._rates.append(min(self._later / seconds, FASTEST) if seconds else FASTEST)

    def forget(self, link: object) -> None:
        self._unfinished.discard(link)


class PeerLink:
    def __init__(self, peer: "Peer", connection: Connection, relayed: bool) -> None:
        self.peer, self.connection, self.relayed = peer, connection, relayed
        self.info = tcp_info(connection.socket)  # when it was last judged
        self.usable = False  # both ends have taken it up
        self.sending: Pending | None = None  # of the frame that the socket has not taken whole
        self.arriving: deque[list[memoryview]] = deque()  # the payloads of frames not yet handled
        connection.destination = self._allocate

    def _allocate(self, message: Message) -> list[memoryview]:
        if not isinstance(message, PeerFrame):
            return []
        if (views := self.peer.arenas.receive(message)) is not None:
            self.arriving.append(views)
            return []
        self.arriving.append([np.empty(size, np.uint8).data for size in message.sizes])
        return self.arriving[-1]


class Peer:
    """Another process. Once it has failed, a later generation makes a new `Peer` for it."""

    def __init__(self, endpoint: Endpoint, since: int) -> None:
        self.endpoint = endpoint
        self.since = since  # the generation in which its links were made
        self.failure: str | None = None
        self.links: list[PeerLink] = []
        self.dialled = False  # this end has made a link, and so can make more
        self.width = 1  # the links that have been asked for
        self.linked = Pending()
        self.arenas = Arenas()
        self.errors: list[str] = []  # of this end's dials
        self.on_failure: Callable[[str], None] | None = None
        self.unsent: deque[tuple[PeerFrame, Sequence[memoryview], Pending]] = deque()
        self.messages: dict[Key, Pending] = {}  # that have arrived or are awaited, but not both

    @property
    def relayed(self) -> bool:
        return all(link.relayed for link in self.links if link.usable)
