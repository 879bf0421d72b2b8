"""A model server. It treats its workers' connections as `comm.server.shard` does."""

from collections import Counter, deque
from dataclasses import dataclass

from core.chaos.linked import Linked
from core.models import COORDINATOR, combine

from paceline.coordinator import messages as m
from paceline.coordinator import pauses


@dataclass
class Attach:
    fresh: bool
    quiet: bool


class Server(Linked):
    shard = None
    serving = False  # so that its shard is safe while it is

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.callers = []  # whose connections are open
        self._peers = {}  # by rank
        self._joining = set()  # ranks whose peers have had no grant yet
        self._entries = deque()  # of the log, that are yet to be applied
        self._staged, self._folded = {}, []
        self._answers = {}  # Norm and Ruling: None while one is awaited
        self._clocks = Counter()  # updates by each worker since the pass began or went on
        self._latecomers = set()  # whose clocks did not start at 0

    def live(self):
        self.reach("server's start")
        self.hello(self.scenario.hosts[self.address % len(self.scenario.hosts)])
        self.calling = self.cluster.oracle.passes
        while True:
            sender = self.inbox[0][0] if self.inbox else None
            if sender is None and not self.dismissed:
                yield None
                continue
            message = yield from self.take(lambda sender, message: True)
            if sender == COORDINATOR:
                self.reach(f"server got {type(message).__name__}")
                self._from_coordinator(message)
            elif sender in self.callers:
                self._from_worker(sender, message)
            self._work()

    def dial(self, worker, attach):
        if self.running:
            self.callers.append(worker)
            self.net.send(worker, self, self.deliver, worker, attach)
        else:
            self._answer(worker, None)

    def hang_up(self):
        super().hang_up()
        for worker in self.callers[:]:
            self.drop(worker)

    def drop(self, worker):
        if worker in self.callers:
            self.callers.remove(worker)
            self._answer(worker, None)

    def _answer(self, worker, message):
        self.net.send(self, worker, worker.deliver, self, message)

    def _from_worker(self, worker, message):
        rank, peer = worker.address, self._peers.get(worker.address)
        match message:
            case Attach() if peer and peer.nth > worker.nth:
                self.drop(worker)
            case Attach(fresh, quiet):
                self.drop(peer)
                self._peers[rank] = worker
                (self._joining.add if fresh else self._joining.discard)(rank)
                if not quiet:
                    self._answer(worker, "attached")
            case (contribution, gradient):
                self._staged[rank], contribution.life = gradient, worker.nth
                self.send(contribution)
            case None:
                self.drop(worker)
                self.send(m.Gone(rank, "its connection to a server closed", worker.nth))

    def _from_coordinator(self, message):
        cluster = self.cluster
        match message:
            case m.Welcome(server_infos):
                (self.shard,) = [
                    server_info.shard
                    for server_info in server_infos
                    if server_info.address == self.address
                ]
                self.calling, self.serving = None, True
                self.send(m.Arrive("join", dict(self.state)))
            case m.Parts():
                self.adopt(message)
            case pauses.Pause():
                self.send(pauses.Paused())
            case pauses.Save(token):
                self.write(token, {f"shard {self.shard}": self._snapshot()})
            case pauses.Restore():
                state = cluster.checkpoint.common["state"]
                self.log = list(cluster.checkpoint.log)
                self.state = {name: state[name] for name in self.state}
            case m.Copy():
                self.send(m.Copied([cluster.store(self._snapshot()).encode()]))
            case m.Inherit(shard, [name]):
                copy = cluster.fetch(name.decode())
                assert copy["shard"] == shard, f"{self.name} is given another shard's state"
                self.shard, self.log, self.state = shard, list(copy["log"]), dict(copy["state"])
                self.calling = None
                self.send(m.Inherited())
                cluster.faults.note("replaced server", f"{self.name} has shard {shard}")
            case m.Norm() | m.Ruling():
                assert self._answers[type(message)] is None
                self._answers[type(message)] = message
            case _:
                self._entries.append(message)

    def _snapshot(self):
        assert not self._folded, f"{self.name} is copied in the middle of an update"
        return {"shard": self.shard, "log": list(self.log), "state": dict(self.state)}

    def _work(self):
        entries = self._entries
        while entries and self._ready(entries[0]):
            match entries.popleft():
                case m.Update() as update:
                    self._update(update)
                case m.Release(worker, grant) as entry if self._reaches(entry):
                    self._release(worker, grant)
                case m.Fold(term):
                    self._folded.append(self._unstage(term))
                case m.Discard():
                    self._folded = []
                case m.Peek(worker) as entry if self._reaches(entry):
                    self._answer(self._peers[worker], len(self.log))
                case m.Release() | m.Peek():
                    pass
                case m.Gone(worker):
                    self._staged.pop(worker, None)
                    self._clocks.pop(worker, None)
                    if worker not in self._joining:
                        self.drop(self._peers.pop(worker, None))
                case other:
                    raise AssertionError(f"{self.name} did not expect {other}")

    def _reaches(self, entry):
        return entry.worker in self._peers and self._peers[entry.worker].nth <= entry.life

    def _ready(self, entry):
        if isinstance(entry, m.Release) and entry.worker not in self._peers:
            return any(isinstance(e, m.Gone) and e.address == entry.worker for e in self._entries)
        if not isinstance(entry, m.Update):
            return True
        own, shards = (self.shard + 1) * entry.version, self.scenario.servers
        if self.scenario.clip:
            if not (norm := self._ask(m.Norm, m.Norm(entry.version, own))):
                return False
            total = entry.version * shards * (shards + 1) // 2
            assert norm == m.Norm(entry.version, total), f"{norm} does not count each shard once"
        lbfgs = self.cluster.strategy.name == "lbfgs"
        return not lbfgs or self._ask(m.Ruling, m.Measure(entry.version, [own]))

    def _ask(self, kind, question):
        if kind not in self._answers:
            self._answers[kind] = None
            self.send(question)
        return self._answers[kind]

    def _unstage(self, term):
        assert term.worker in self._staged, f"{self.name} has no gradient of worker {term.worker}"
        return term.factor, self._staged.pop(term.worker)

    def _update(self, update):
        terms = self._folded + [self._unstage(term) for term in update.terms]
        self._folded, self._answers = [], {}
        self.apply(update.version, combine((update.scale * f, gradient) for f, gradient in terms))
        self._clocks.update(term.worker for term in update.terms if term.worker in self._clocks)
        if update.measure:
            self.send(m.Measure(update.version, [0.0, 1.0, 1.0]))

    def _release(self, worker, grant):
        assert grant.version == len(self.log), f"{self.name} is at {len(self.log)} for {grant}"
        if worker in self._joining:
            self._joining.remove(worker)
            self._latecomers.add(worker)
        elif self.nth and grant.number == 1 and any(self._clocks.values()):
            self._latecomers.add(worker)  # it was already joining when this server was replaced
        self.serving = True
        if grant.span is None:
            self._clocks, self._latecomers = Counter(), set()
        elif worker not in self._latecomers:
            lead = self._clocks.setdefault(worker, 0) - min(self._clocks.values())
            self.cluster.oracle.released(self, worker, lead)
        self._answer(self._peers[worker], (grant, tuple(self.log) if grant.span is None else None))
