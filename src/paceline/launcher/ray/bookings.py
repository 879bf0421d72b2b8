"""Which actors a run should be asking Ray for, and on which nodes. It does no I/O."""

from collections import Counter
from dataclasses import dataclass
from itertools import count


@dataclass(eq=False)
class Booking:
    """Room for one worker or one server."""

    server: bool
    node: str | None = None
    since: int = 0  # when it was last filled or emptied, in the order of all such events
    failures: int = 0  # of actors in a row


class Bookings:
    def __init__(self, workers: int, shards: int, replicas: int) -> None:
        self.workers = [Booking(server=False) for _ in range(workers)]
        self.servers = [Booking(server=True) for _ in range(shards * replicas)]
        self._shards = shards
        self._replicas = replicas
        self._order = count(1)

    def fill(self, booking: Booking, node: str) -> None:
        booking.node, booking.since = node, next(self._order)

    def empty(self, booking: Booking) -> None:
        if booking.node:
            booking.node, booking.since = None, next(self._order)

    def remove(self, booking: Booking) -> None:
        (self.servers if booking.server else self.workers).remove(booking)

    def wanted(self) -> dict[Booking, str | None]:
        """The empty bookings to ask for now, each with Ray's selector for the ids of its nodes.

        Servers come first, or workers beyond the least could take all the room.
        """
        workers = [booking for booking in self.workers if not booking.node]
        servers = [booking for booking in self.servers if not booking.node]
        if not servers:
            return dict.fromkeys(workers)
        if self._replicas == 1:
            return dict.fromkeys(servers)
        first = min(servers, key=lambda each: each.since)  # one at a time, to know where each is
        barred = ",".join(sorted(self._barred(first)))
        wanted = {first: f"!in({barred})" if barred else None}
        if barred and first.since:  # the run is under way, and those nodes are no use to it
            wanted |= dict.fromkeys(workers, f"in({barred})")
        return wanted

    def victim(self, server: Booking, least: int) -> Booking | None:
        """The newest worker whose room that server could use, if the run can do without one.

        While a shard is sure to have a replica left, the oldest stays: no other may have joined.
        """
        placed = sorted((each for each in self.workers if each.node), key=lambda each: each.since)
        if len(placed) <= least:
            return None
        if sum(not booking.node for booking in self.servers) < self._replicas:
            del placed[0]
        barred = self._barred(server) if self._replicas > 1 else set()
        return next((booking for booking in reversed(placed) if booking.node not in barred), None)

    def _barred(self, booking: Booking) -> set[str]:
        """The coordinator gives a node no shard twice if it has no more servers than shards.

        A replacement gets whichever shard is short, so it avoids all servers that have outlived
        the one that it replaces.
        """
        held = Counter(other.node for other in self.servers)
        return {
            other.node
            for other in self.servers
            if other.node and (held[other.node] >= self._shards or other.since < booking.since)
        }
