"""Which workers share a host, and the links as they carry tensors."""

from collections import Counter

from msgspec.structs import replace

from paceline.sim.cluster.description import Cluster, NetworkLink

_PAYLOAD = 0.95  # of a link's bytes. The rest is the headers of TCP, IP and Ethernet


class Topology:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.hosts = [worker.host or rank for rank, worker in enumerate(cluster.workers)]
        self.sizes = Counter(self.hosts)
        self.leaders = sorted({host: rank for rank, host in enumerate(self.hosts)}.values())

    @property
    def one_host(self) -> bool:
        return len(self.sizes) == 1

    def beside_server(self, worker: int) -> bool:
        return self.hosts[worker] == self.cluster.server_host

    def neighbours(self, worker: int) -> int:
        """The workers of its host, itself included."""
        return self.sizes[self.hosts[worker]]

    def linked(self, socket: float, to_servers: bool) -> Cluster:
        """The cluster with all workers there for good, and no link faster than a `socket`."""

        def real(link: NetworkLink) -> NetworkLink:
            return NetworkLink(min(socket, _PAYLOAD * (link.bandwidth or 2 * socket)), link.latency)

        workers, server = self.cluster.workers, self.cluster.server
        if server.free and self.cluster.server_host:
            server = workers[self.hosts.index(self.cluster.server_host)].link
        inside = self.one_host and (not to_servers or self.beside_server(0))
        return Cluster(
            tuple(
                replace(
                    worker, link=real(NetworkLink() if inside else worker.link), join=0.0, die=None
                )
                for worker in workers
            ),
            real(NetworkLink() if inside else server),
        )
