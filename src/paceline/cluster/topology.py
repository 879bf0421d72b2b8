"""Which workers of a cluster share a host, and what lies between those that do not."""

import math
from collections import Counter
from collections.abc import Iterable

from paceline.cluster.description import Cluster
from paceline.coordinator.exchange_time import Wire


class Topology:
    """A message between two hosts takes the latency of both links, and the slower one's pace."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.hosts = [worker.host or rank for rank, worker in enumerate(cluster.workers)]
        self.sizes = Counter(self.hosts)
        self.server = cluster.server  # its link, which the coordinator shares
        if self.server.free and cluster.server_host:
            self.server = cluster.workers[self.hosts.index(cluster.server_host)].link

    @property
    def one_host(self) -> bool:
        return len(self.sizes) == 1

    def beside_server(self, worker: int) -> bool:
        return self.hosts[worker] == self.cluster.server_host

    def neighbours(self, worker: int) -> int:
        """The workers of its host, itself included."""
        return self.sizes[self.hosts[worker]]

    def counts(self, workers: Iterable[int]) -> list[int]:
        """How many of them each of their hosts has."""
        return list(Counter([self.hosts[worker] for worker in workers]).values())

    def to_server(self, worker: int) -> float:
        """The seconds for a message between a worker and the servers or the coordinator."""
        if self.beside_server(worker):
            return 0.0
        return self.cluster.workers[worker].link.latency + self.server.latency

    def wire(self, workers: Iterable[int]) -> Wire:
        """The slowest way between two of them."""
        links = {self.hosts[worker]: self.cluster.workers[worker].link for worker in workers}
        if len(links) < 2:
            return Wire()
        bandwidth = min([link.bandwidth or math.inf for link in links.values()])
        return Wire(bandwidth, sum(sorted([link.latency for link in links.values()])[-2:]))
