"""The run with replicas, which die at seeded positions and may be started again."""

import math

from core.harness import Cluster, Scenario

from paceline.coordinator import messages as m


class Replicated(Cluster):
    """Args:
    places: a letter for the host of each server.
    lifetimes: by address and life, how many positions a server passes. A shard's last lives on.
    """

    def __init__(self, seed, places, lifetimes, restarts, **scenario):
        scenario = Scenario(**scenario, places=places[::-1])
        scenario.replicas = len(places) // scenario.servers
        super().__init__(scenario, seed)
        self.fallen = []  # the positions at which servers died
        self._lifetimes, self._restarts = lifetimes, restarts

    def strike(self, process, position):
        if process.address >= 0:
            return super().strike(process, position)
        self._reached[process] += 1
        lifetime = self._lifetimes.get((process.address, process.nth), math.inf)
        if self._reached[process] >= lifetime and self._can_spare(process.address):
            self.fallen.append(position)
            self._kill(process, position)

    def _can_spare(self, address):
        if not (servers := self.coordinator.server_set.server_infos):
            return not self.fallen
        living = [info.shard for other, info in servers.items() if other not in self.died]
        return address not in servers or living.count(servers[address].shard) > 1

    def _record(self, event):
        super()._record(event)
        if self._restarts and event["event"] == "server-lost":
            delay = 3 * self.rng.random() * self.scenario.latency
            self.net.after(delay, None, self._restart, m.server_address(event["server"]))

    def _restart(self, address):
        del self.died[address]
        self._start(address, 0.0)
