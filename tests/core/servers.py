"""A server's process. It runs the real `ServerProtocol`, `Shard` and `Store`, on real frames."""

import math
from collections import Counter

from core.process import Process
from core.tensors import Weights, combine

from paceline.comm.server.protocol import ServerProtocol
from paceline.comm.server.shard import Shard
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Paused
from paceline.net.connection import Connection
from paceline.net.hub import Closed
from paceline.optim.rule import Rule


class Server(Process):
    """It is also the shard's `Hub`."""

    shard = None
    serving = False  # so that its shard is safe while it is

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.norms, self.rulings = [], []  # the versions that have had a norm, and each ruling
        self._connections = {}  # by socket
        self._unflushed = {}
        self._norm = None  # its own part, until the total comes

    def live(self):
        link, self.weights = self.link, Weights(self.cluster, self.step)
        protocol = _Protocol(self)
        self.reach("start")
        self.hello(self.scenario.places or self.scenario.hosts)
        self.calling = self.cluster.oracle.passes
        while not protocol.dismissed:
            while not (readable := [each for each in (link, *self._connections) if each.readable]):
                self.block()
            for ready in readable:
                if ready is link:
                    link.pump()
                    while link.inbox:
                        self._check(message := link.inbox.popleft())
                        protocol.from_coordinator(message)
                elif connection := self._connections.get(ready):
                    for message in self._read(connection):
                        protocol.from_worker(connection, message)
            protocol.work()
            self.flush()

    def step(self, gradients):
        """The optimizer's step, of which a replica keeps only a record."""
        (gradient,) = [tensor.numpy() for tensor in gradients.values()]
        pushes, mark = self.cluster.pushes, self.shard + 1
        update = combine((float(gradient[at]) / mark, pushes[at]) for at in gradient.nonzero()[0])
        self.log.append(update)
        self.weights.set(len(self.log))
        self.cluster.oracle.applied(self, len(self.log), update)

    def sending(self, message):
        if isinstance(message, m.Norm):
            self._norm = message.squared / (self.shard + 1) ** 2
        self.reach(f"sending {type(message).__name__}")

    def wrote(self):
        self.reach("writing")

    def accept(self, sock):
        self._connections[sock] = Connection(sock)
        sock.transmit(b"")

    def send(self, connection, message, payload=()):
        self.sending(message)
        if connection.fd in self._connections:
            connection.queue(message, payload)
            self._unflushed[connection] = None

    def flush(self):
        unflushed, self._unflushed = self._unflushed, {}
        for connection in unflushed:
            connection.flush()

    detach = flush

    def drop(self, connection):
        self._connections.pop(connection.fd, None)
        self._unflushed.pop(connection, None)
        connection.close()

    def _read(self, connection):
        try:
            return connection.pump()
        except OSError:
            self.drop(connection)
            return [Closed("its connection closed")]

    def _check(self, message):
        if isinstance(message, m.Ruling):
            self.rulings.append(message)
        elif isinstance(message, m.Norm):
            total = self._norm * sum(n**2 for n in range(1, self.scenario.servers + 1))
            assert math.isclose(message.squared, total), f"{message} does not count each shard once"
            self.norms.append(message.version)
            self._norm = None


class _Protocol(ServerProtocol):
    def __init__(self, server):
        self._server, self._cluster, tell = server, server.cluster, server.link.send
        shard, shards = _WatchedShard(server), server.scenario.servers
        super().__init__(server.address, shard, shards, dict(server.state), tell)

    def _hold(self, number):
        server = self._server
        server.shard, server.calling, server.serving = number, None, bool(server.link.servers)
        super()._hold(number)

    def _load(self, parts):
        self._server.parts.load(parts)

    def _paused(self):
        return Paused(self._shard.digest() if self._server.scenario.replicas > 1 else None)

    def _save(self, token):
        self._server.write(token, {f"shard {self._number}": self._snapshot()})

    def _restore(self):
        self._take_over(self._cluster.checkpoint.log, self._cluster.checkpoint.common["state"])

    def _copy(self):
        return [self._cluster.store(self._snapshot()).encode()]

    def _inherit(self, number, state):
        copy, name = self._cluster.fetch(state[0].decode()), self._server.name
        assert copy["shard"] == number, f"{name} is given another shard's state"
        self._hold(number)
        self._take_over(copy["log"], copy["state"])
        self._cluster.note("replaced server", f"{name} has shard {number}")

    def _snapshot(self):
        server = self._server
        assert not self._shard._store._running, f"{server.name} is copied in mid-update"
        return {"shard": self._number, "log": list(server.log), "state": dict(server.state)}

    def _take_over(self, log, state):
        server = self._server
        server.log = list(log)
        server.state |= {name: state[name] for name in server.state}
        server.weights.set(len(log))
        self._shard.restore([self._shard.state() | {"version": len(log)}])


class _Rule(Rule):
    """It asks and answers as the strategy's own rule would, and leaves the gradient as it is."""

    def __init__(self, server, consults):
        self._server, self.consults = server, consults

    def measure(self):
        return [0.0, 1.0, 1.0]

    def question(self, gradients, weights):
        self._gradients = gradients
        return [(self._server.shard + 1.0) * (len(self._server.log) + 1)]

    def obey(self, ruling, weights):
        self._server.step(self._gradients)


class _WatchedShard(Shard):
    """The real one. It tells the oracle how far ahead each worker is as it gets a lease."""

    def __init__(self, server):
        super().__init__(server.weights.context, server, server.link.send)
        self._store.rule = _Rule(server, self._store.rule.consults)
        self._server = server
        self._clocks = Counter()  # updates by each worker since the pass began or went on
        self._latecomers = set()  # whose clocks did not start at 0

    def _update(self, update):
        self._clocks.update(term.worker for term in update.terms if term.worker in self._clocks)
        for term in update.terms:
            assert term.worker in self._store.staged, f"{self._server.name} lacks {term}"
        super()._update(update)
        for term in update.terms:  # so that none can be used twice
            del self._store.staged[term.worker]

    def _forget(self, worker):
        self._clocks.pop(worker, None)
        super()._forget(worker)

    def _release(self, release, sent):
        server, worker, grant = self._server, release.worker, release.grant
        assert grant.version == len(server.log), f"{server.name} is not at the version of {grant}"
        # It may have been joining already when this server was replaced.
        was_joining = server.nth and grant.number == 1 and any(self._clocks.values())
        if self._peers[worker].joining or was_joining:
            self._latecomers.add(worker)
        server.serving = True
        if grant.span is None:
            self._clocks, self._latecomers = Counter(), set()
        elif worker not in self._latecomers:
            lead = self._clocks.setdefault(worker, 0) - min(self._clocks.values())
            server.cluster.oracle.released(server, worker, lead)
        super()._release(release, sent)
