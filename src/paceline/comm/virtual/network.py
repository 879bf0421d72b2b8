"""When tensors arrive. Each method takes the moment at which they are ready to leave."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from paceline.cluster.topology import Topology
from paceline.coordinator.exchange_time import BOUNDARY, SERVED_BOUNDARY
from paceline.coordinator.messages import Grant


class Network:
    """As it stands, shared memory, in which nothing takes time."""

    _boundary = 0  # round trips between two passes, beside the grants that end and begin them

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._ahead: set[int] = set()  # workers that have just ended an inner step
        self._opens_at = 0.0

    def push(self, worker: int, size: float, now: float, kept: bool = False) -> float:
        """A live worker has its inner steps granted ahead, so one that is `kept` does not wait."""
        if kept:
            self._ahead.add(worker)
            return now
        return self._push(worker, size, now)

    def pull(self, worker: int, size: float, now: float, grant: Grant) -> float:
        now = max(now, self._opens_at)
        if worker in self._ahead:
            self._ahead.remove(worker)
            if grant.span and not grant.fetch:
                return now
            now += self._latency(worker)  # this grant does answer the inner step's report
        return self._pull(worker, size, now)

    def between_passes(self, live: Collection[int]) -> float:
        """The seconds that the barriers take."""
        return self._boundary * 2 * max(map(self._topology.to_server, live))

    def reopen(self, live: Collection[int], now: float) -> None:
        """A pass begins, other than the first."""
        self._opens_at = now + self.between_passes(live)

    def _push(self, worker: int, size: float, now: float) -> float:
        return now + self._latency(worker)

    def _pull(self, worker: int, size: float, now: float) -> float:
        return now + self._latency(worker)

    def _latency(self, worker: int) -> float:
        return 0.0


class ServerNetwork(Network):
    """The server's link carries one message at a time in each direction, first come first served.

    With several servers, the one that holds the largest `share` of the model sets the pace.
    """

    _boundary = SERVED_BOUNDARY - 1

    def __init__(self, topology: Topology, share: float) -> None:
        super().__init__(topology)
        self._share = share
        self._free_at = {"in": 0.0, "out": 0.0}

    def _push(self, worker: int, size: float, now: float) -> float:
        return self._carry("in", worker, size, now)

    def _pull(self, worker: int, size: float, now: float) -> float:
        return self._carry("out", worker, size, now)

    def _latency(self, worker: int) -> float:
        return self._topology.to_server(worker)

    def _carry(self, direction: str, worker: int, size: float, now: float) -> float:
        topology, through = self._topology, now
        if size and not topology.beside_server(worker):
            seconds = topology.server.seconds(size * self._share)
            self._free_at[direction] = through = max(now, self._free_at[direction]) + seconds
            through = max(through, now + topology.cluster.workers[worker].link.seconds(size))
        return through + self._latency(worker)


class AllreduceNetwork(Network):
    """An allreduce begins when the last worker is done.

    Within a window no worker waits for the coordinator. If that has `led` the round, it hears of
    each gradient, orders the sum, hears that it is done, and orders the update.
    """

    _boundary = BOUNDARY

    def __init__(self, topology: Topology, led: bool) -> None:
        super().__init__(topology)
        self._led = led
        self._reduced_at = 0.0

    def reduce(self, live: Collection[int], seconds: float, now: float) -> float:
        """Sum for so many seconds. Returns when the update can be made, or ordered."""
        orders = 2 * max(map(self._latency, live)) if self._led else 0.0
        self._reduced_at = now + seconds + orders
        return self._reduced_at

    def _pull(self, worker: int, size: float, now: float) -> float:
        return max(now, self._reduced_at) + self._latency(worker)

    def _latency(self, worker: int) -> float:
        return self._topology.to_server(worker) if self._led else 0.0


class PeerNetwork(Network):
    """A worker's link carries one meeting at a time. Only the one that asked for it waits."""

    _boundary = SERVED_BOUNDARY - 1

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        self._free_at: defaultdict[int, float] = defaultdict(float)
        self._done_at: defaultdict[int, float] = defaultdict(float)

    def meet(self, worker: int, peer: int, size: float, both_ways: bool, now: float) -> None:
        wire = self._topology.wire((worker, peer))
        asked = max(now + self._latency(worker), self._done_at[worker])
        start = max(asked, self._free_at[worker], self._free_at[peer])
        end = start + (1 + both_ways) * size / wire.bandwidth
        self._free_at[worker] = self._free_at[peer] = end
        self._done_at[worker] = end + 2 * wire.latency

    def gather(self, live: Sequence[int], size: float, now: float) -> None:
        """The first worker reads every model, and then all read the mean from it."""
        root, *others = live
        now = max(now, *[self._done_at[worker] for worker in live])
        for other in others:
            self.meet(root, other, size, False, now)
        for other in others:
            self.meet(other, root, size, False, self._done_at[root])
        self._done_at.update(dict.fromkeys(live, max(self._done_at[worker] for worker in live)))

    def _pull(self, worker: int, size: float, now: float) -> float:
        return max(now + self._latency(worker), self._done_at[worker])

    def _latency(self, worker: int) -> float:
        return self._topology.to_server(worker)
