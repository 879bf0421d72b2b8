"""The launcher's side: one attempt at a run, and the attempts that follow from its checkpoints."""

import math
import random
from collections import Counter

from core import harness
from core.chaos.faults import Faults
from core.chaos.hosts import Disk, Host, Line
from core.chaos.scenario import draw, reshape
from core.network import BEAT, TIMEOUT, Network
from core.oracle import Oracle

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.pauses import Halt, RecoverySettings

_PATIENCE = 12 * TIMEOUT  # with nothing but heartbeats
_LONGEST = 2000.0  # seconds of one attempt
_MOST_RANKS = 8


class Cluster(harness.Processes):
    def __init__(self, scenario, rng, faults, net, oracle):
        super().__init__(scenario, rng, net, oracle)
        self.faults, self.checkpoint = faults, oracle.checkpoint
        self.strike = faults.strike
        self.disk = Disk()
        self.events_taken = 0
        self.outcome = self.halted = None
        self._orders = []  # each new coordinator is told them all
        faults.cluster = self
        self.host = Host(self)

    @property
    def running(self):
        return [process for process in self.processes.values() if process.running]

    def line_for(self, process):
        return Line(process)

    def _run_to_the_end(self):
        net = self.net
        deadline = net.now + _LONGEST
        while not self.outcome or self._waiting():
            net.step()
            if net.now - self.moved_at > _PATIENCE or net.now > deadline:
                status = self.host.journal.core.status()
                who = status.waiting if not self.outcome else [p.name for p in self._waiting()]
                raise AssertionError(f"the run does not end. It waits for {who}")
        self.oracle.ended(self.outcome)
        self.host.running = False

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

    def report(self, events, outcome):
        self.events_taken += len(events)
        for event in events:
            if event["event"] != "update" and self.net.transcript:
                self.net.tell(f"event: { {k: v for k, v in event.items() if k != 'time'} }")
            self._record(event)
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
            self.note("misfit", f"worker {rank} has another model")
            self.processes[rank, 0].traits, self.processes[rank, 0].outage = {"a": "b"}, math.inf

    def halt(self, reason):
        if self.halted:
            return False
        self.note("halt", reason)
        self.halted = reason
        self._order(Halt(reason))

    def host_ended(self, host):
        self.succeed(host, self.rng.choice([0.1, 1.0, 2 * TIMEOUT]) * self.rng.random())

    def succeed(self, host, delay):
        self._later(delay, self._appoint, host)

    def _appoint(self, predecessor):
        if self.host is predecessor:
            self.host = Host(self)
            self.note("succession", f"{self.host.name} takes over")
            for order in self._orders:
                self.net.after(0, self.host, self.host.order, order)

    def _later(self, delay, action, *arguments):
        self.net.after(delay, None, lambda: self.faults.cluster is self and action(*arguments))

    def _order(self, message):
        if isinstance(message, m.Gone):
            successor = self.processes.get((message.address, message.life + 1))
            if successor and successor.line.received:
                self.note("late Gone", f"the launcher is late to tell of {message}")
        self._orders.append(message)
        self.net.after(0, self.host, self.host.order, message)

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
        if self.disrupted or (self.fired["full journal"] and self.fired["succession"]):
            return []
        return [each for each in self.running if each.line.received and not each.blamed]


def simulate(seed, transcript=None):
    """Run a seed to its end, and return what befell it. Any exception is a failure."""
    rng = random.Random(seed)
    scenario = draw(seed, rng)
    net, oracle = Network(rng, scenario.latency, transcript), Oracle()
    faults = Faults(rng, net)
    fired = Counter()
    for _ in range(40):
        net.tell(f"* a run begins at version {len(oracle.rewind())}: {scenario}")
        cluster = Cluster(scenario, rng, faults, net, oracle).run()
        fired += cluster.fired
        if cluster.outcome.failure is None:
            oracle.finished(fired, harness.run)
            return fired
        fired["resume" if oracle.checkpoint else "fresh start"] += 1
        scenario = reshape(scenario, rng)
    raise AssertionError("the run is started again for ever")
