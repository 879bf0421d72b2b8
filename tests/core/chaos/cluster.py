"""The launcher's side: one attempt at a run, and the attempts that follow from its checkpoints."""

import math
import random
from collections import Counter

from core.chaos.exchanges import kind_for
from core.chaos.faults import Faults
from core.chaos.hosts import Disk, Host
from core.chaos.network import BEAT, TIMEOUT, Network
from core.chaos.oracle import Oracle
from core.chaos.scenario import draw, reshape
from core.chaos.servers import Server

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.pauses import Halt, RecoverySettings
from paceline.strategies import as_strategy

_PATIENCE = 12 * TIMEOUT  # with nothing but heartbeats
_LONGEST = 2000.0  # seconds of one attempt
_MOST_RANKS = 8


class Cluster:
    def __init__(self, scenario, rng, faults, net, oracle):
        self.scenario, self.rng, self.faults, self.net = scenario, rng, faults, net
        self.oracle, self.checkpoint = oracle, oracle.checkpoint
        self.strategy = strategy = as_strategy(scenario.strategy)._resolved(0.5)
        exchange, clip_norm = strategy._exchanges()[0], 1.0 if scenario.clip else None
        self.settings = m.Settings(
            strategy.name, strategy._options(), exchange, clip_norm, scenario.scaler
        )
        self.fired = Counter()
        self.processes = {}  # by address and life
        self.members = {}  # by rank, the newest life that has taken part
        self.memory = {}  # what workers share
        self.handed, self.stepping = {}, {}  # by rank the last gradient, by version who applies it
        self.disk = Disk()
        self.disrupted = False  # so that the drop of any process is excused
        self.events_taken = 0
        self.outcome = self.halted = None
        self.moved_at = net.now
        self._kind = kind_for(strategy, exchange)
        self._lives = Counter()
        self._coming = []  # processes that are yet to start
        self._dropped = set()  # ranks, by the coordinator's word
        self._orders = []  # each new coordinator is told them all
        self._stored = []
        faults.cluster = self
        oracle.attend(self)
        self.host = Host(self)

    @property
    def running(self):
        return [process for process in self.processes.values() if process.running]

    @property
    def died(self):
        return {rank: None for rank, process in self.members.items() if not process.running}

    def run(self):
        scenario, net = self.scenario, self.net
        servers = map(m.server_address, range(scenario.servers * scenario.replicas))
        for address in [*range(scenario.workers), *servers]:
            self._start(address, self.rng.random() * scenario.latency)
        self.members = {rank: self.processes[rank, 0] for rank in range(scenario.workers)}
        deadline = net.now + _LONGEST
        while not self.outcome or self._waiting():
            net.step()
            if net.now - self.moved_at > _PATIENCE or net.now > deadline:
                status = self.host.journal.core.status()
                who = status.waiting if not self.outcome else [p.name for p in self._waiting()]
                raise AssertionError(f"the run does not end. It waits for {who}")
        self.oracle.ended(self.outcome)
        for node in [self.host, *self.processes.values()]:
            node.running = False
        return self.outcome

    def new_core(self):
        scenario = self.scenario
        recovery = RecoverySettings(
            seconds=scenario.save_seconds,
            steps=scenario.save_steps,
            thrifty=scenario.thrifty,
            min_workers=scenario.min_workers,
            cursor=self.checkpoint and self.checkpoint.cursor,
        )
        return Coordinator(scenario.workers, scenario.servers, TIMEOUT, recovery, scenario.replicas)

    def store(self, value):
        """A name under which state can travel, or be written."""
        self._stored.append(value)
        return str(len(self._stored) - 1)

    def fetch(self, name):
        return self._stored[int(name)]

    def enrol(self, worker):
        if worker.nth >= self.members.get(worker.address, worker).nth:
            self.members[worker.address] = worker

    def was_dropped(self, process):
        return process.address in self._dropped and self.members.get(process.address) is process

    def committed(self, update):
        """An update that its worker applies by itself. A successor's replay brings it again."""
        if update.version > len(self.oracle.log):
            (term,) = update.terms
            self.stepping[update.version] = worker = self.members[term.worker]
            self.oracle.stepped(worker, update, self.handed[term.worker])

    def report(self, events, outcome):
        self.events_taken += len(events)
        for event in events:
            if event["event"] != "update" and self.net.transcript:
                self.net.tell(f"event: { {k: v for k, v in event.items() if k != 'time'} }")
            if event["event"] == "lost":
                self._dropped.add(event["worker"])
            elif event["event"] == "joined":
                self._dropped.discard(event["worker"])
            self.oracle.recorded(event)
        self.outcome = self.outcome or outcome
        self._tend()

    def ended(self, process):
        """The launcher's word may come long after a successor's Hello."""
        if not (self.outcome or process.dismissed == m.Dismiss(None)):
            gone = m.Gone(process.address, "it has exited", process.nth)
            self._later(self.rng.choice([0.05, 0.5, 4.0]) * self.rng.random(), self._order, gone)
            if self.rng.random() < 0.8:
                self.restart(process, self.rng.choice([0.1, 2.0]) * self.rng.random())

    def restart(self, process, delay):
        last = self._lives[process.address] == process.nth + 1
        if last and process.nth < 4 and not self.halted:
            process.outage = math.inf
            self._start(process.address, delay)

    def hire(self):
        if (rank := max(self._lives) + 1) >= _MOST_RANKS:
            return False
        self._start(rank, self.rng.random())
        if self.rng.random() < 0.1:
            self.faults.note("misfit", f"worker {rank} has another model")
            self.processes[rank, 0].traits, self.processes[rank, 0].outage = {"a": "b"}, math.inf

    def halt(self, reason):
        if self.halted:
            return False
        self.faults.note("halt", reason)
        self.halted = reason
        self._order(Halt(reason))

    def host_ended(self, host):
        self.succeed(host, self.rng.choice([0.1, 1.0, 2 * TIMEOUT]) * self.rng.random())

    def succeed(self, host, delay):
        self._later(delay, self._appoint, host)

    def _appoint(self, predecessor):
        if self.host is predecessor:
            self.host = Host(self)
            self.faults.note("succession", f"{self.host.name} takes over")
            for order in self._orders:
                self.net.after(0, self.host, self.host.order, order)

    def _later(self, delay, action, *arguments):
        self.net.after(delay, None, lambda: self.faults.cluster is self and action(*arguments))

    def _order(self, message):
        if isinstance(message, m.Gone):
            successor = self.processes.get((message.address, message.life + 1))
            if successor and successor.line.received:
                self.faults.note("late Gone", f"the launcher is late to tell of {message}")
        self._orders.append(message)
        self.net.after(0, self.host, self.host.order, message)

    def _start(self, address, delay):
        nth = self._lives[address]
        self._lives[address] += 1
        process = (Server if address < 0 else self._kind)(self, address, nth)
        self.processes[address, nth] = process
        self.net.after(delay, process, process.start)

    def _tend(self):
        """As `WorkerPool.tend`: make room for successors, or give up on `min_workers`."""
        least = self.scenario.min_workers
        if self.outcome or not 0 < len(self.members.keys() - self._dropped) < least:
            return
        if self.net.now - self.moved_at > TIMEOUT + 2 * BEAT:
            lingering = [each for each in self.running if each.blamed and self._outcast(each)]
            for process in lingering:
                process.kill()
            if not lingering:
                self.halt(f"fewer than {least} workers are left")

    def _outcast(self, process):
        return process.address in self._dropped or process not in self.members.values()

    def _waiting(self):
        """Those that have yet to hear of the end, though nothing keeps them from it."""
        if self.disrupted or self.fired["full journal"]:
            return []
        return [each for each in self.running if each.line.received and not each.blamed]


def simulate(seed, transcript=None):
    """Run a seed to its end, and return what befell it. Any exception is a failure."""
    rng = random.Random(seed)
    scenario = draw(seed, rng)
    net, oracle = Network(rng, scenario.latency, transcript), Oracle()
    faults = Faults(rng, net)
    for _ in range(40):
        net.tell(f"* a run begins at version {len(oracle.rewind())}: {scenario}")
        if Cluster(scenario, rng, faults, net, oracle).run().failure is None:
            oracle.finished()
            return faults.fired
        faults.fired["resume" if oracle.checkpoint else "fresh start"] += 1
        scenario = reshape(scenario, rng)
    raise AssertionError("the run is started again for ever")
