"""The model run with replicas, which die at seeded positions and may be started again."""

import copy
import math

from core.harness import Cluster, Scenario
from core.models import COORDINATOR, Died, Shard
from core.stepping import Averaging, Stepping
from core.workers import Worker

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.pauses import Pause, Paused, Resume


class Replica(Shard):
    """It may die before any message that it sends or reads."""

    def __init__(self, cluster, address, generation=0):
        self.generation, self.shard = generation, None
        self._countdown = cluster.lifetimes.get((address, generation), math.inf)
        super().__init__(cluster, address)

    def hello(self, host):
        site, endpoint = m.Site(self.cluster.places[self.address]), (str(self.generation), 0)
        self.send(m.Hello(self.address, {}, self.cluster.settings, site, endpoint, self.generation))

    def send(self, message, receiver=COORDINATOR):
        self._reach(f"sending {type(message).__name__}")
        if isinstance(message, m.Norm):
            message.squared = (self.shard + 1) * message.version
        elif isinstance(message, m.Contribution):
            message = copy.copy(message)
            message.sent = 1
        super().send(message if receiver == COORDINATOR else (self.generation, message), receiver)

    def take(self, wanted):
        while True:
            message = yield from super().take(wanted)
            self._reach(f"got {type(message).__name__}")
            match message:
                case m.Welcome(server_infos):
                    (self.shard,) = [s.shard for s in server_infos if s.address == self.address]
                    return message
                case Pause():
                    self.send(Paused())
                case m.Copy():
                    assert not self.folded
                    state = [self.shard, self.log, self.state, self.norms]
                    self.send(m.Copied(copy.deepcopy(state)))
                case m.Inherit(shard, state):
                    self.shard, self.log, self.state, self.norms = state
                    assert self.shard == shard
                    self.send(m.Inherited())
                case _:
                    return message

    def _reach(self, position):
        self._countdown -= 1
        if self._countdown <= 0 and self.cluster.can_spare(self.address):
            self.cluster.fallen.append(position)
            raise Died(position)


class Client(Worker):
    """It pushes to every replica that it knows of, and waits for each until that is dropped."""

    server_infos = ()

    def hand_in(self, contribution, grant):
        for server_info in self.server_infos:
            self.send((contribution, self.staged), server_info.address)
            self.reach("pushing")

    def next_grant(self):
        while True:
            grant, *others = yield from self._replies()
            self.reach("got Grant")
            assert all(other == grant for other in others)
            if not grant.pause:
                return grant
            self.send(Paused())
            if (yield from self.expect(Resume)).over:
                return grant

    def peek(self, grant):
        self.send(m.Peek(self.address))
        assert len(set((yield from self._replies()))) == 1, "shards answered at different versions"

    def _replies(self):
        replies = {}
        while True:
            for server_info in self.server_infos:
                for entry in self.inbox if server_info not in replies else ():
                    if entry[0] == server_info.address and entry[1][0] == server_info.life:
                        self.inbox[:] = [other for other in self.inbox if other is not entry]
                        replies[server_info] = entry[1][1]
                        break
            if replies.keys() >= set(self.server_infos):
                return list(replies.values())
            yield None


class Replicated(Cluster):
    """Args:
    places: a letter for the host of each server.
    lifetimes: by address and life, how many positions a server passes. A shard's last lives on.
    """

    def __init__(self, seed, places, lifetimes, restarts, **scenario):
        super().__init__(Scenario(**scenario), seed)
        shards, workers = self.scenario.servers, self.scenario.workers
        self.places = {m.server_address(index): host for index, host in enumerate(places)}
        self.lifetimes, self._restarts = lifetimes, restarts
        self.fallen = []  # the positions at which servers died
        self.coordinator = Coordinator(workers, shards, 10, replicas=len(places) // shards)
        half = [kind for kind in (Stepping, Averaging) if isinstance(self.workers[0], kind)]
        self.workers = [type("Client", (*half, Client), {})(self, rank) for rank in range(workers)]
        servers = [Replica(self, address) for address in self.places]
        self._processes = {process.address: process for process in self.workers + servers}

    def run(self):
        super().run()
        server_infos = self.coordinator.server_set.server_infos
        self.shards = [
            self._processes[address] for address in server_infos if address not in self.died
        ]
        return self

    def can_spare(self, address):
        if not (server_infos := self.coordinator.server_set.server_infos):
            return not self.fallen
        living = [
            server_info.shard
            for other, server_info in server_infos.items()
            if other not in self.died
        ]
        return address not in server_infos or living.count(server_infos[address].shard) > 1

    def _empty_outbox(self):
        for event in self.coordinator.out.events if self._restarts else ():
            if event["event"] == "server-lost":  # not before what was sent to the last has arrived
                delay = (2.1 + 3 * self.rng.random()) * self.scenario.latency
                self._after(delay, self._restart, m.server_address(event["server"]))
        super()._empty_outbox()

    def _restart(self, address):
        del self.died[address]
        server = Replica(self, address, self._processes[address].generation + 1)
        self._processes[address] = server
        self._resume(server)

    def _deliver(self, sender, receiver, message):
        if isinstance(message, m.Welcome | m.ServerList) and receiver >= 0:
            self._processes[receiver].server_infos = message.servers
        if isinstance(message, m.ServerList):
            if self._processes[receiver].listening:
                self._resume(self._processes[receiver])
            return
        super()._deliver(sender, receiver, message)
