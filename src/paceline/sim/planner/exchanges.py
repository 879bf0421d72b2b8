"""The time that each exchange takes, with measured costs in place of tensors.

The links are the simulator's. To them this adds what the simulator leaves out: codecs, the
optimizer, copies, overlap, and the processors of the server and the coordinator.
"""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from paceline.cluster.description import Cluster, NetworkLink
from paceline.cluster.topology import Topology
from paceline.codecs import as_codec
from paceline.comm.virtual.background_network import BackgroundNetwork
from paceline.comm.virtual.network import AllreduceNetwork, Network, PeerNetwork, ServerNetwork
from paceline.coordinator import messages as m
from paceline.coordinator.exchange_time import CODED_BUCKET_BYTES, Lead, Wire, allreduce_time
from paceline.sim.planner.profile import Option, Profile
from paceline.strategies import as_strategy
from paceline.strategies.background import AveragingPlan, Background, encoded_bytes

PAYLOAD = 0.95  # of a link's bytes. The rest is the headers of TCP, IP and Ethernet

# Seconds, whatever the model. `python -m benchmarks.forecasts messages` measures the first two.
MESSAGE = 70e-6  # for the coordinator or a server to take or send one, and act on it
LEASE = 250e-6  # a worker's own bookkeeping
HOP = 300e-6  # one step of a collective


def _linked(topology: Topology, socket: float, to_servers: bool) -> Cluster:
    """The cluster with all workers there for good, and its links as they carry tensors.

    None is faster than a `socket`.
    """
    inside = topology.one_host and (not to_servers or topology.beside_server(0))

    def real(link: NetworkLink) -> NetworkLink:
        link = NetworkLink() if inside else link
        return NetworkLink(min(socket, PAYLOAD * (link.bandwidth or 2 * socket)), link.latency)

    cluster = topology.cluster
    workers = [replace(each, link=real(each.link), join=0.0, die=None) for each in cluster.workers]
    return replace(cluster, workers=tuple(workers), server=real(topology.server))


@dataclass
class Spent:
    """Seconds of all workers together, and of the two processors that they share."""

    compute: float = 0.0
    wire: float = 0.0
    codec: float = 0.0
    server: float = 0.0
    coordinator: float = 0.0
    server_link: float = 0.0  # in its fuller direction


class ExchangeModel:
    """As it stands, workers step shared weights. Each method takes a time and gives a later one.

    `crowding` multiplies a worker's own work, where there are more workers than processors.
    """

    def __init__(
        self, profile: Profile, option: Option, topology: Topology, servers: int, crowding: float
    ) -> None:
        self.spent = Spent()
        self.cluster = _linked(topology, profile.basics.socket, option.exchange == "server")
        self._profile = profile
        self._basics = profile.basics
        self._option = option
        self._travel = option.travel
        self._topology = Topology(self.cluster)
        self._network = Network(self._topology)
        self._servers = servers
        self._crowding = crowding
        self._strategy = as_strategy(option.choice.strategy)
        self._codec = codec = as_codec(option.choice.codec)
        self._overlaps = self._strategy._options().get("overlap") is not False and not (
            self._strategy._steps_locally
            or (codec and not (codec._dense and self._basics.size > 2 * CODED_BUCKET_BYTES))
        )
        self._free_at: defaultdict[str, float] = defaultdict(float)
        self._set_up()

    @property
    def plan(self) -> AveragingPlan | None:
        """By which workers average in the background, if they do."""
        return None

    def work(self, worker: int, grant: m.Grant, busy: float, now: float) -> float:
        """From the start of a lease, until it can be handed over."""
        basics, strategy = self._basics, self._strategy
        drafts = bool(self._codec and self._overlaps)  # whose gradients are read again for edits
        own = LEASE + basics.check * bool(busy) * (1 + 3 * strategy._probes + drafts)
        if strategy._steps_locally:  # its mean and a step; at a push, a copy and a difference
            own += (basics.copy + basics.step) * bool(busy)
            own += (basics.copy + basics.add) * (not grant.keep)
        elif self._option.exchange == "shared":
            own += basics.step
        self.spent.compute += busy
        now = self._spend("compute", own, now + busy)
        return now if grant.keep else self._spend("codec", self._travel.encode, now)

    def lead(self, worker: int, grant: m.Grant, compute: float) -> float:
        """How long before the end of its work a lease's gradient starts to leave."""
        return 0.0

    def push(self, worker: int, grant: m.Grant, done: float, now: float) -> float:
        return done

    def arrive(self, worker: int, grant: m.Grant, now: float) -> float:
        return self._queue("coordinator", MESSAGE, now)

    def fold(self, now: float) -> None:
        pass

    def update(self, update: m.Update, now: float) -> None:
        pass

    def release(self, worker: int, grant: m.Grant, now: float) -> float:
        return self._queue("coordinator", MESSAGE, now)

    def between_passes(self) -> float:
        """The seconds that the barriers spend on the links."""
        return self._network.between_passes(range(len(self.cluster.workers)))

    def _set_up(self) -> None:
        pass

    def _spend(self, kind: str, seconds: float, now: float) -> float:
        seconds *= self._crowding
        setattr(self.spent, kind, getattr(self.spent, kind) + seconds)
        return now + seconds

    def _carried(self, arrival: float, now: float) -> float:
        self.spent.wire += arrival - now
        return arrival

    def _queue(self, processor: str, seconds: float, now: float) -> float:
        setattr(self.spent, processor, getattr(self.spent, processor) + seconds)
        self._free_at[processor] = max(now, self._free_at[processor]) + seconds
        return self._free_at[processor]

    def _hidden(self, wire: float, grant: m.Grant, compute: float) -> float:
        most = self._profile.micro_batch
        if not (self._overlaps and grant.span) or (most and grant.span.size > most):
            return 0.0
        return self._profile.hidden(wire, compute)


class Allreduce(ExchangeModel):
    _network: AllreduceNetwork

    def _set_up(self) -> None:
        topology, workers = self._topology, range(len(self.cluster.workers))
        led, options = self._strategy._steps_locally, self._strategy._options()
        lead: Lead = "coordinator" if led else "spmd" if self._profile.spmd else "pieces"
        wire = Wire(self._basics.socket) if topology.one_host else topology.wire(workers)
        traffic, hosts = self._travel.traffic, topology.counts(workers)
        self._time = allreduce_time(
            traffic, hosts, wire, lead, self._overlaps, options.get("algorithm")
        )
        self._overlaps &= bool(self._time.early)
        self._network = AllreduceNetwork(topology, led)
        self._members = len(workers) if self._codec else len(hosts)
        self._wire = self._time.sent / wire.bandwidth
        self._began = self._committed = self._summed = 0.0  # moments of the latest round

    def lead(self, worker: int, grant: m.Grant, compute: float) -> float:
        return self._hidden(self._time.early, grant, compute)

    def push(self, worker: int, grant: m.Grant, done: float, now: float) -> float:
        self._began = max(self._began, now)
        if not (self._codec or grant.keep):
            done = self._spend("wire", self._basics.copy, done)
        if self._overlaps and not self._basics.gpu:  # sending takes the processor from backward
            early = min(1.0, (done - now) / self._time.early) * min(self._time.early, self._wire)
            done = self._spend(
                "wire", early / self._wire * self._time.sent / self._basics.socket, done
            )
        return self._carried(self._network.push(worker, 0, done, grant.keep), done)

    def update(self, update: m.Update, now: float) -> None:
        workers, time = len(self.cluster.workers), self._time
        self._committed = now
        if self._members > 1:  # the order to sum and word that it is done, or else the headers
            now = self._queue("coordinator", MESSAGE * (workers + self._members), now)
            lull = max(HOP, time.crossings * HOP - self._wire)
            hidden = min(time.early, now - self._began) if self._overlaps else 0.0
            now = self._network.reduce(range(workers), time.seconds - hidden + lull, now)
        self._summed = now
        self._queue("coordinator", MESSAGE * workers, now)

    def release(self, worker: int, grant: m.Grant, now: float) -> float:
        basics, sharers = self._basics, self._topology.neighbours(worker)
        told = self._queue("coordinator", MESSAGE, now)
        now = self._carried(self._network.pull(worker, 0, told, grant), told)
        if not (grant.version and grant.fetch):  # no update lies before an inner step
            return now
        self.spent.wire += self._summed - self._committed
        if self._codec:
            now = self._spend("codec", self._travel.combine, now)
            touches_few = self._codec._takes_momentum
            return self._spend("compute", 0.0 if touches_few else basics.step, now)
        now = self._spend("wire", basics.copy + basics.add * (sharers > 1), now)
        return self._spend("compute", basics.step / (sharers if basics.flat else 1), now)


class BackgroundModel(ExchangeModel):
    """Each worker steps on its share, and waits only for a mean that is late."""

    _network: BackgroundNetwork

    def _set_up(self) -> None:
        assert isinstance(self._strategy, Background)
        workers, travel = range(len(self.cluster.workers)), self._travel
        self._network = BackgroundNetwork(
            self._topology, self._strategy, travel.entries, travel.size
        )
        self._network.begin(workers, self._share_seconds())
        self._closed = False

    @property
    def plan(self) -> AveragingPlan | None:
        return self._network.chooser.plan

    def work(self, worker: int, grant: m.Grant, busy: float, now: float) -> float:
        done = self._spend("compute", self._basics.step, super().work(worker, grant, busy, now))
        done = self._spend("codec", self._travel.averaging / self._network.plan.steps, done)
        self._network.worked(worker, now, done)
        return done

    def update(self, update: m.Update, now: float) -> None:
        plan = self._network.plan
        self.spent.wire += self._network.send(self._bytes() // plan.steps)

    def arrive(self, worker: int, grant: m.Grant, now: float) -> float:
        return now  # the coordinator hears of a batch later, and nobody waits for that

    def release(self, worker: int, grant: m.Grant, now: float) -> float:
        if grant.span is None and not self._closed:
            self._closed = True
            self._network.bring_together(range(len(self.cluster.workers)), self._bytes(), now)
        start = self._network.pull(worker, 0, now, grant)
        return start if grant.span else self._carried(start, now)

    def _bytes(self) -> int:
        """Of all the weights that are trained."""
        return encoded_bytes(self._travel.entries, self._network.plan.bits)

    def _share_seconds(self) -> float:
        profile, machines = self._profile, self.cluster.workers
        whole = profile.compute(1.0)
        speed = sum([each.speed * whole / (each.compute or whole) for each in machines])
        return profile.compute(1 / len(machines)) * len(machines) / speed + self._basics.step


class ServersModel(ExchangeModel):
    def _set_up(self) -> None:
        assert self._option.serving
        self._serving = self._option.serving
        self._network = ServerNetwork(self._topology, self._basics.share)
        self._versions: defaultdict[int, int] = defaultdict(int)  # that each has
        self._offered = 0
        self._bytes = {"in": 0.0, "out": 0.0}

    def lead(self, worker: int, grant: m.Grant, compute: float) -> float:
        if grant.keep or self._shares_memory(worker):
            return 0.0
        links = self.cluster.workers[worker].link, self.cluster.server
        size = self._travel.size
        wire = max(links[0].seconds(size), links[1].seconds(size * self._basics.share))
        return self._hidden(wire, grant, compute)

    def push(self, worker: int, grant: m.Grant, done: float, now: float) -> float:
        size = 0 if grant.keep else self._travel.size
        if self._topology.beside_server(worker):
            return self._spend("wire", self._nearby(worker, size), done)
        self._count("in", size)
        return self._carried(max(done, self._network.push(worker, size, now, grant.keep)), done)

    def arrive(self, worker: int, grant: m.Grant, now: float) -> float:
        seconds = 0.0 if grant.keep else self._travel.decode + self._serving.arrival
        return self._serve(seconds, now)

    def fold(self, now: float) -> None:
        self._serve(self._serving.fold, now, messages=0)

    def update(self, update: m.Update, now: float) -> None:
        seconds = self._serving.update + self._basics.add * max(0, len(update.terms) - 1)
        self._serve(seconds, now, messages=0)

    def release(self, worker: int, grant: m.Grant, now: float) -> float:
        serving, size, seconds = self._serving, 0, 0.0
        deviates = self._strategy._deviates or self._codec
        coded = bool(self._codec and grant.span and grant.fetch)
        if grant.fetch and (deviates or self._versions[worker] != grant.version):
            size = serving.reply_size if grant.span else self._basics.size
            new, self._offered = self._offered != grant.version, grant.version
            self._versions[worker] = grant.version
            seconds = serving.offer * new
            seconds += serving.reply * coded * (new or not self._strategy._lockstep)
        if self._topology.beside_server(worker):
            self.spent.wire += (copy := self._nearby(worker, size))
            now = self._serve(seconds + copy, now)
        else:
            now = self._serve(seconds, now)
            self._count("out", size)
            now = self._carried(self._network.pull(worker, size, now, grant), now)
        return self._spend("codec", serving.read * coded, now)

    def _shares_memory(self, worker: int) -> bool:
        return self._topology.beside_server(worker) and not self._codec

    def _nearby(self, worker: int, size: int) -> float:
        if self._shares_memory(worker):
            return self._basics.copy * size / self._basics.size
        return size / self._basics.socket

    def _count(self, direction: str, size: int) -> None:
        self._bytes[direction] += size * self._basics.share
        self.spent.server_link = self.cluster.server.seconds(max(self._bytes.values()))

    def _serve(self, seconds: float, now: float, messages: int = 1) -> float:
        """Every server and the coordinator trade a message, unless a lone one is both."""
        apart = self._servers > 1
        seconds = seconds * self._basics.share + (messages + apart) * MESSAGE
        told = self._queue("coordinator", MESSAGE * self._servers * apart, now)
        return max(told, self._queue("server", seconds, now))


class GossipModel(ExchangeModel):
    _network: PeerNetwork

    def _set_up(self) -> None:
        self._network = PeerNetwork(self._topology)
        self._paired = self._strategy._options()["mode"] == "pair"
        self._met: set[int] = set()
        self._gathered = False

    def push(self, worker: int, grant: m.Grant, done: float, now: float) -> float:
        return self._carried(self._network.push(worker, 0, done, grant.keep), done)

    def update(self, update: m.Update, now: float) -> None:
        if update.peer is not None:
            self._met.add(worker := update.terms[0].worker)
            self._network.meet(worker, update.peer, self._basics.size, self._paired, now)

    def release(self, worker: int, grant: m.Grant, now: float) -> float:
        basics = self._basics
        if grant.span is None and not self._gathered:
            self._gathered = True
            self._network.gather(range(len(self.cluster.workers)), basics.size, now)
        now = super().release(worker, grant, now)
        now = self._carried(self._network.pull(worker, 0, now, grant), now)
        passes = basics.copy + basics.add * (1 + 2 * (worker in self._met))  # with a new snapshot
        self._met.discard(worker)
        return self._spend("wire", passes * grant.fetch, now)


_MODELS: dict[m.ExchangeName, type[ExchangeModel]] = {
    "shared": ExchangeModel,
    "allreduce": Allreduce,
    "server": ServersModel,
    "gossip": GossipModel,
}


def model_for(
    profile: Profile, option: Option, topology: Topology, servers: int, crowding: float
) -> ExchangeModel:
    """Where `auto` would stay with `sync`, it is that."""
    if isinstance(as_strategy(option.choice.strategy), Background):
        model = BackgroundModel(profile, option, topology, servers, crowding)
        if model.plan:
            return model
    return _MODELS[option.exchange](profile, option, topology, servers, crowding)
