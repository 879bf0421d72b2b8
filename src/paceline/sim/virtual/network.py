"""When tensors arrive. Each method takes the moment at which they are ready to leave."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from paceline.sim.cluster.description import Cluster


class Network:
    """As it stands, shared memory, in which nothing takes time."""

    def push(self, worker: int, size: float, now: float) -> float:
        return now

    def pull(self, worker: int, size: float, now: float) -> float:
        return now

    def updated(self, live: Collection[int], size: float, now: float) -> None:
        """An update has been committed. If it takes an allreduce, each worker sends `size`."""


class ServerNetwork(Network):
    """The server's link carries one message at a time in each direction, first come first served.

    With several servers, the one that holds the largest `share` of the model sets the pace.
    """

    def __init__(self, cluster: Cluster, share: float) -> None:
        self._cluster = cluster
        self._share = share
        self._free_at = {"in": 0.0, "out": 0.0}

    def push(self, worker: int, size: float, now: float) -> float:
        return self._carry("in", worker, size, now)

    def pull(self, worker: int, size: float, now: float) -> float:
        return self._carry("out", worker, size, now)

    def _carry(self, direction: str, worker: int, size: float, now: float) -> float:
        server, own = self._cluster.server, self._cluster.workers[worker].link
        through = now
        if size:
            through = max(now, self._free_at[direction]) + server.seconds(size * self._share)
            self._free_at[direction] = through
        return max(through, now + own.seconds(size)) + own.latency + server.latency


class RingNetwork(Network):
    """An allreduce begins when the last worker is done, and goes at the slowest link's pace."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._reduced_at = 0.0

    def push(self, worker: int, size: float, now: float) -> float:
        return now + self._latency(worker)

    def pull(self, worker: int, size: float, now: float) -> float:
        return max(now, self._reduced_at) + self._latency(worker)

    def updated(self, live: Collection[int], size: float, now: float) -> None:
        self.reduce(live, size, 2 * math.ceil(math.log2(len(live))), now)

    def reduce(self, members: Collection[int], size: float, hops: int, now: float) -> None:
        links = [self._cluster.workers[worker].link for worker in members]
        wire = max(link.seconds(size) for link in links)
        self._reduced_at = now + wire + hops * 2 * max(link.latency for link in links)

    def _latency(self, worker: int) -> float:
        """To the coordinator, which is where a server would be."""
        return self._cluster.workers[worker].link.latency + self._cluster.server.latency


class PeerNetwork(Network):
    """A worker's link carries one meeting at a time. Only the one that asked for it waits."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._free_at: defaultdict[int, float] = defaultdict(float)
        self._done_at: defaultdict[int, float] = defaultdict(float)

    def push(self, worker: int, size: float, now: float) -> float:
        return now + self._latency(worker)

    def pull(self, worker: int, size: float, now: float) -> float:
        return max(now + self._latency(worker), self._done_at[worker])

    def meet(self, worker: int, peer: int, size: float, both_ways: bool, now: float) -> None:
        links = [self._cluster.workers[rank].link for rank in (worker, peer)]
        asked = max(now + self._latency(worker), self._done_at[worker])
        start = max(asked, self._free_at[worker], self._free_at[peer])
        end = start + (1 + both_ways) * max(link.seconds(size) for link in links)
        self._free_at[worker] = self._free_at[peer] = end
        self._done_at[worker] = end + 2 * sum(link.latency for link in links)

    def gather(self, live: Sequence[int], size: float, now: float) -> None:
        """The first worker reads every model, and then all read the mean from it."""
        root, *others = live
        now = max(now, *[self._done_at[worker] for worker in live])
        for other in others:
            self.meet(root, other, size, False, now)
        for other in others:
            self.meet(other, root, size, False, self._done_at[root])
        self._done_at.update(dict.fromkeys(live, max(self._done_at[worker] for worker in live)))

    def _latency(self, worker: int) -> float:
        """To the coordinator."""
        return self._cluster.workers[worker].link.latency + self._cluster.server.latency
