"""A whole run in one process: the real coordinator, workers and servers, without real models.

Time is virtual. Each link keeps its order, and a seed decides how the links interleave. Here a test
says what goes wrong. `chaos.cluster` adds the journal, a launcher and random faults.
"""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from core.allreduce import SUMS
from core.network import Network, Node
from core.oracle import Oracle
from core.process import virtual_waits
from core.servers import Server
from core.tensors import WIDTH
from core.workers import Worker

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.strategies import as_strategy

COORDINATOR = Node("coordinator")
MOST_EVENTS = 200_000


@dataclass
class Scenario:
    strategy: object = "sync"
    workers: int = 4
    servers: int = 2  # if the strategy needs any
    replicas: int = 1
    hosts: str = "a"  # a letter for each worker, in turn
    places: str = ""  # the same for the servers, from the last, if theirs are not the workers'
    flat: bool = True
    sums: str | None = None  # one of SUMS. The default follows from the seed
    lone: bool = False  # exchange="local"
    sizes: tuple[int, ...] = (16, 16, 16, 16, 16, 16, 5)
    local: tuple[int, ...] | None = None  # batches that each worker has of its own
    passes: int = 2
    epochs: int = 1  # in each pass
    prefetch: int = 0
    clip: bool = False
    scaler: dict | None = None
    attends: bool = False
    edits: tuple[str, ...] = ("groups", "keep")  # what the main worker changes between passes
    checks_data: bool = False
    latency: float = 0.5
    round_trip: float = 0.0  # that workers report
    setup: float = 0.0  # the most seconds that a joiner's script takes, before and after it asks
    write_time: float = 0.5
    min_workers: int = 1
    slowness: tuple[float, ...] = (1.0,)  # by rank in turn, a factor on the pace
    # (worker, piece, rng) -> seconds
    pace: Callable = lambda worker, piece, rng: rng.expovariate(1)
    # (worker, piece, rng) -> None, "skip", "half", "nan", "new best", "break", "stop" or "raise"
    exit_status: Callable = lambda worker, piece, rng: None
    # worker: (position, n), to die on reaching it for the nth time. "any" counts all positions
    deaths: dict = field(default_factory=dict)
    quits: dict = field(default_factory=dict)  # worker: the pass before which it leaves the block
    joins: tuple[int, ...] = ()  # a worker joins on the nth report of a contribution
    peeks: bool = False  # workers ask the servers for the weights, and the optimizer's state

    def local_batches(self, rank):
        return self.local[rank % len(self.local)]


class Processes:
    """What the processes of one attempt at a run have in common."""

    checkpoint = None  # that the run resumes from
    disrupted = False  # so that the drop of any process is excused

    def __init__(self, scenario, rng, net, oracle):
        self.scenario, self.rng, self.net, self.oracle = scenario, rng, net, oracle
        self.strategy = strategy = as_strategy(scenario.strategy)._resolved(0.5)
        self.averaged = strategy._policy().averaged
        exchange = "local" if scenario.lone else strategy._exchanges()[0]
        clip_norm = 1.0 if scenario.clip else None
        self.settings = m.Settings(
            strategy.name, strategy._options(), exchange, clip_norm, scenario.scaler
        )
        self.shard_count = scenario.servers if exchange == "server" else 0
        self.fired = Counter()
        self.processes = {}  # by address and life
        self.members = {}  # by rank, the newest life that has taken part
        self.died = {}  # by address, the position
        self.memory = {}  # what workers share
        self.pushes = {}  # gradients, by the position that stands for each in a tensor
        self.handed = {}  # by rank, the last gradient
        self.stepping = []  # workers that have yet to apply an update of their own
        self.computed_on = {}  # sample: the version behind its newest gradient
        self.moved_at = net.now
        self._dropped = set()  # ranks, by the coordinator's word
        self._lives = Counter()
        self._stored = []
        self._pushed = 0
        oracle.attend(self)

    def run(self):
        scenario = self.scenario
        servers = map(m.server_address, range(self.shard_count * scenario.replicas))
        for address in [*range(scenario.workers), *servers]:
            self._start(address, self.rng.random() * scenario.latency)
        self.members = {rank: self.processes[rank, 0] for rank in range(scenario.workers)}
        try:
            with virtual_waits():
                self._run_to_the_end()
        finally:
            for process in self.processes.values():
                process.discard()
        return self

    def note(self, kind, text):
        self.fired[kind] += 1
        self.net.tell(f"* {text}")

    def store(self, value):
        """A name under which state can travel, or be written."""
        self._stored.append(value)
        return str(len(self._stored) - 1)

    def fetch(self, name):
        return self._stored[int(name)]

    def push(self, gradient):
        self._pushed += 1
        self.pushes[position := 1 + self._pushed % (WIDTH - 2)] = gradient
        return position

    def enrol(self, worker):
        if worker.nth >= self.members.get(worker.address, worker).nth:
            self.members[worker.address] = worker

    def was_dropped(self, process):
        return process.address in self._dropped and self.members.get(process.address) is process

    def committed(self, update):
        """An update that its worker applies by itself. A successor's replay brings it again."""
        if update.version > len(self.oracle.log) and self.settings.exchange != "local":
            (term,) = update.terms
            self.stepping.append(worker := self.members[term.worker])
            self.oracle.stepped(worker, update, self.handed[term.worker])

    def ended(self, process):
        pass

    def _record(self, event):
        if event["event"] == "lost":
            self._dropped.add(event["worker"])
        elif event["event"] == "joined":
            self._dropped.discard(event["worker"])
        self.oracle.recorded(event)

    def _start(self, address, delay):
        nth = self._lives[address]
        self._lives[address] += 1
        process = (Server if address < 0 else Worker)(self, address, nth)
        self.processes[address, nth] = process
        self.net.after(delay, process, process.start)


class Cluster(Processes):
    def __init__(self, scenario, seed):
        scenario = replace(scenario, sums=scenario.sums or SUMS[seed % len(SUMS)])
        rng = random.Random(seed)
        super().__init__(scenario, rng, Network(rng, scenario.latency, None), Oracle())
        shape = scenario.workers, self.shard_count
        self.coordinator = Coordinator(*shape, timeout=10, replicas=scenario.replicas)
        self.events = []
        self.decisions = []  # what the coordinator heard and said, in its own order
        self._connected = {}  # by address, the latest process to say Hello
        self._reached = Counter()
        self._reports = 0

    @property
    def now(self):
        return self.net.now

    @property
    def failure(self):
        return self.coordinator.outcome.failure

    @property
    def log(self):
        return self.oracle.log

    @property
    def workers(self):
        return [process for process in self.processes.values() if process.address >= 0]

    @property
    def survivors(self):
        return [
            self.members[rank] for rank in self.coordinator.team.members if rank not in self.died
        ]

    @property
    def shards(self):
        """The servers that held a replica to the end."""
        addresses = self.coordinator.server_set.server_infos
        return [self._connected[address] for address in addresses if address not in self.died]

    def recorded(self, kind):
        return [event for event in self.events if event["event"] == kind]

    def line_for(self, process):
        return _Line(self, process)

    def strike(self, process, position):
        fatal, count = self.scenario.deaths.get(process.address, (None, 0))
        if fatal in (position, "any"):
            self._reached[process] += 1
            if self._reached[process] == count:
                self._kill(process, position)

    def hear(self, process, message):
        """A message of None is the end of the connection."""
        address = process.address
        if isinstance(message, m.Hello):
            self._connected[address] = process
        if self._connected.setdefault(address, process) is not process:
            return
        message = message or m.Gone(address, "killed", process.nth)
        self.coordinator.receive(address, message, self.now)
        self.decisions.append((address, COORDINATOR, message))
        self._empty_outbox()
        if isinstance(message, m.Contribution) and message.worker in self.coordinator.team.live:
            self._reports += 1
            for _ in range(self.scenario.joins.count(self._reports)):
                self._start(max(self._lives) + 1, 0.0)

    def _kill(self, process, position):
        self.died[process.address] = position
        process.kill()

    def _run_to_the_end(self):
        for _ in range(MOST_EVENTS):
            if self.net.idle:
                assert self.coordinator.outcome, f"deadlock after {self.decisions[-12:]}"
                return
            self.net.step()
        raise AssertionError(f"livelock in {self.decisions[-12:]}")

    def _empty_outbox(self):
        for event in self.coordinator.out.take_events():
            self.events.append(event)
            self._record(event)
        for address, message in self.coordinator.out.take_messages():
            self.decisions.append((COORDINATOR, address, message))
            if address >= 0 and isinstance(message, m.Update):
                self.committed(message)
            if process := self._connected.get(address):
                self.net.send(COORDINATOR, process, process.heard, message)


class _Line:
    """To a coordinator that never fails."""

    def __init__(self, cluster, process):
        self._cluster, self._process = cluster, process

    def open(self):
        pass

    def send(self, message):
        process = self._process
        process.net.send(process, COORDINATOR, self._cluster.hear, process, message)

    def close(self):
        self.send(None)


def run(seed=0, **scenario):
    return Cluster(Scenario(**scenario), seed).run()
