"""A whole run in one process: the real coordinator among model workers and shards.

Time is virtual. Each link keeps its order, and a seed decides how the links interleave.
"""

import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from core.allreduce import SUMS, AllreduceWorker
from core.models import COORDINATOR, Died, Shard, SharedWeights
from core.stepping import AVERAGING, STEPPING
from core.workers import WORKERS

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.strategies import as_strategy

MOST_EVENTS = 200_000


@dataclass
class Scenario:
    strategy: object = "sync"
    workers: int = 4
    servers: int = 2  # if the strategy needs any
    hosts: str = ""  # a letter for each worker; one host by default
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
    latency: float = 0.5
    # (worker, piece, rng) -> seconds
    pace: Callable = lambda worker, piece, rng: rng.expovariate(1)
    # (worker, piece, rng) -> None, "skip", "half", "nan", "break", "stop" or "raise"
    exit_status: Callable = lambda worker, piece, rng: None
    # worker: (position, n), to die on reaching it for the nth time. "any" counts all positions
    deaths: dict = field(default_factory=dict)
    quits: dict = field(default_factory=dict)  # worker: the pass before which it leaves the block
    joins: tuple[int, ...] = ()  # a worker joins on the nth report of a contribution
    peeks: bool = False  # workers ask the servers for the committed weights after each piece


class Cluster:
    def __init__(self, scenario, seed):
        self.scenario = scenario = replace(scenario, sums=scenario.sums or SUMS[seed % len(SUMS)])
        self.rng = random.Random(seed)
        self.now = 0.0
        self.events = []
        self.transcript = []
        self.died = {}  # worker: position
        self.exit_statuses = []
        self.memory = {}  # what members of an allreduce read from each other
        self.shared = SharedWeights()
        self.computed_on = {}  # sample: the version behind its newest gradient
        self.decisions = []  # what the coordinator heard and said, in its own order
        self._reports = 0
        self._agenda = []
        self._order = itertools.count()
        self._link_free = defaultdict(float)

        self.strategy = strategy = as_strategy(scenario.strategy)._resolved(0.5)
        exchange = "local" if scenario.lone else strategy._exchanges()[0]
        clip_norm = 1.0 if scenario.clip else None
        self.settings = m.Settings(
            strategy.name, strategy._options(), exchange, clip_norm, scenario.scaler
        )
        servers = scenario.servers if exchange == "server" else 0
        self.coordinator = Coordinator(scenario.workers, servers, timeout=10)
        kind = WORKERS.get(exchange, AllreduceWorker)
        if strategy._steps_locally:
            kind = (AVERAGING if strategy._policy().averaged else STEPPING)[exchange]
        self.workers = [kind(self, rank) for rank in range(scenario.workers)]
        self.shards = [Shard(self, m.server_address(index)) for index in range(servers)]
        self._processes = {process.address: process for process in self.workers + self.shards}

    @property
    def failure(self):
        return self.coordinator.outcome.failure

    @property
    def survivors(self):
        return [worker for worker in self.workers if worker.address not in self.died]

    @property
    def replicas(self):
        """The processes that apply the log to the end."""
        if self.settings.exchange in ("shared", "gossip"):
            return [self.shared]
        return self.shards or self.survivors

    @property
    def log(self):
        return self.replicas[0].log

    def recorded(self, kind):
        return [event for event in self.events if event["event"] == kind]

    def run(self):
        for process in self._processes.values():
            self._after(self.rng.random() * self.scenario.latency, self._resume, process)
        for _ in range(MOST_EVENTS):
            if not self._agenda:
                assert self.coordinator.outcome, f"deadlock after {self.transcript[-12:]}"
                return self
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        raise AssertionError(f"livelock in {self.transcript[-12:]}")

    def send(self, sender, receiver, message):
        delay = self.rng.random() ** 3 * self.scenario.latency
        arrival = max(self._link_free[sender, receiver], self.now + delay)
        self._link_free[sender, receiver] = arrival
        entry = (arrival, next(self._order), self._deliver, (sender, receiver, message))
        heapq.heappush(self._agenda, entry)

    def _after(self, delay, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action, arguments))

    def _deliver(self, sender, receiver, message):
        self.transcript.append((sender, receiver, message))
        if receiver == COORDINATOR:
            if isinstance(message, m.Gone):
                self.coordinator.lose(sender, message.reason, self.now)
            else:
                self.coordinator.receive(sender, message, self.now)
            self.decisions.append((sender, COORDINATOR, message))
            self._empty_outbox()
            if isinstance(message, m.Contribution) and message.worker in self.coordinator.team.live:
                self._reports += 1
                for _ in range(self.scenario.joins.count(self._reports)):
                    self._admit(like=self.workers[message.worker])
            return
        process = self._processes[receiver]
        if isinstance(message, m.Dismiss):
            process.dismissed, process.running = message, False
        process.inbox.append((sender, message))
        if process.listening:
            self._resume(process)

    def _empty_outbox(self):
        self.events += self.coordinator.out.take_events()
        for address, answer in self.coordinator.out.take_messages():
            self.decisions.append((COORDINATOR, address, answer))
            self._processes[address].posted(answer)
            self.send(COORDINATOR, address, answer)

    def _admit(self, like):
        worker = type(like)(self, self.coordinator.admit(self.now))
        worker.life = worker.live(like)
        self.workers.append(worker)
        self._processes[worker.address] = worker
        self._empty_outbox()
        self._resume(worker)

    def _resume(self, process):
        if not process.running:
            return
        try:
            seconds = next(process.life)
        except Died as death:
            process.running = False
            self.died[process.address] = str(death)
            self.send(process.address, COORDINATOR, m.Gone(process.address, "killed"))
            return
        process.listening = seconds is None
        if seconds is not None:
            self._after(seconds, self._resume, process)


def run(seed=0, **scenario):
    return Cluster(Scenario(**scenario), seed).run()
