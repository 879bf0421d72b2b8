"""The model worker of an allreduce. It runs the real `GroupProtocol`, and models only tensors and
the links between workers."""

from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from core.models import COORDINATOR, UNIT, Died, combine
from core.workers import Worker, tensors_of

from paceline.comm.protocol import GroupProtocol
from paceline.coordinator import rounds

SUMS = ("with the header", "before the header", "after the header")
"""When the gradients travel: as a small one does, a large one, or one under a codec."""


class Frame(NamedTuple):
    key: tuple
    worker: int
    data: object


class AllreduceWorker(Worker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.set_up()

    def set_up(self):
        self._heard = deque()
        self._protocol = GroupProtocol(self.address, _Backend(self), self._heard, self.send)
        self.frames = {}  # by key, then by sender
        self.awaited = {}  # by key, the senders and the future
        self.severed = False  # its next collective fails

    def hand_in(self, contribution, grant):
        self.cluster.memory[self.endpoint, grant.version] = self.staged
        self.reach("pushing")
        self._protocol.submit(rounds.GradientReady(contribution, {}, amended=False))

    def next_grant(self):
        steps = self._protocol.next_grant()
        try:
            while True:
                self._pump()
                next(steps)
                if not self._pump():
                    yield None
        except StopIteration as end:
            grant = end.value
        self.inbox[:0] = [(COORDINATOR, message) for message in self._heard]
        self._heard.clear()
        assert grant.version == len(self.log)
        if not grant.append:
            self.staged = {}
        return grant

    excused = False
    """Whether it may have been dropped, so that the others have moved on without it."""

    @property
    def endpoint(self):
        return str(self.address), 0

    def peer_at(self, endpoint):
        return self.cluster.workers[int(endpoint[0])]

    def send_to(self, peer, frame):
        self.cluster.send(self.address, peer.address, frame)

    def hear(self, message):
        raise AssertionError(f"worker {self.address} got {message}")

    def _pump(self):
        """Returns whether anything has happened."""
        if self.dismissed:
            raise Died("dismissed")
        arrived, self.inbox[:] = list(self.inbox), []
        for _, message in arrived:
            if isinstance(message, Frame):
                self.frames.setdefault(message.key, {})[message.worker] = message.data
            else:
                self.reach(f"got {type(message).__name__}")
                self._heard.append(message)
        waiting = len(self.awaited)
        for key, (senders, future) in list(self.awaited.items()):
            frames = self.frames.get(key, {})
            missing = [peer for peer in senders if peer.address not in frames]
            if not missing:
                future.set_result([frames[peer.address] for peer in senders])
            elif self.severed or not all(peer.running for peer in missing):
                self.severed = False
                future.set_exception(OSError("a peer hung up"))
            if future.done():
                del self.awaited[key]
        return bool(arrived) or len(self.awaited) < waiting


class _Backend:
    def __init__(self, worker):
        self._worker = worker
        self._cluster = worker.cluster

    def offer(self, regroup):
        worker, self._group = self._worker, regroup
        worker.awaited.clear()
        offer = rounds.Offer(regroup.generation, None, worker.scenario.flat)
        offer.endpoints, offer.advances = [worker.endpoint], True
        worker.send(offer)

    def form(self, roster):
        worker, hosts = self._worker, self._group.hosts
        assert roster.generation == self._group.generation
        self._peers = {rank: worker.peer_at(at) for rank, (at,) in roster.endpoints.items()}
        self._leader = next(host[0] for host in hosts if worker.address in host)
        self._direct = roster.flat and len(hosts) == 1
        shares_memory = len(hosts) < len(self._peers)
        self._sums = SUMS[1] if shares_memory else worker.scenario.sums
        self._in_pair = [len(host) for host in hosts] == [1, 1]
        self._counts = {"sum": 0, "gather": 0}
        worker.send(rounds.Formed(roster.generation))

    def dissolve(self):
        self._worker.awaited.clear()

    def hear(self, message):
        self._worker.hear(message)

    def reduce(self, attempt):
        def report(future):
            failure = str(future.exception()) if future.exception() else None
            self._worker.send(rounds.Reduced(generation, attempt.attempt, failure))

        generation, future = self._group.generation, self._sum(attempt)
        if self._leader == self._worker.address:
            future.add_done_callback(report)

    def begin_round(self, attempt, overlap):
        self._attempt, self._summing = attempt, None

    def before_headers(self):
        if self._sums == "before the header" and not self._direct:
            self._summing = self._sum(self._attempt)
        return None if self._in_pair else self._summing

    def payload(self):
        worker, memory = self._worker, self._cluster.memory
        if self._sums != "with the header" or worker.address not in self._attempt.workers:
            return b""
        memory[name := b"%d" % len(memory)] = worker.staged
        return name

    def gather(self, data):
        return self._exchange("gather", data, self._peers.values())

    def after_headers(self, attempt, payloads):
        if self._direct:
            return None, None
        if self._sums == "after the header":
            return self._sum(attempt), attempt.divisor
        if self._sums == "with the header":
            terms = [self._cluster.memory[name] for name in payloads if name]
            self._scratch = lambda: (self._attempt, terms)
        return self._summing if self._in_pair else None, self._attempt.divisor

    def traffic(self):
        return None

    def apply(self, entry, led):
        worker, memory = self._worker, self._cluster.memory
        assert {term.worker for term in entry.terms} <= self._peers.keys(), "a term is a stranger's"
        staged = [memory[self._peers[t.worker].endpoint, entry.version - 1] for t in entry.terms]
        gradient = combine(zip([term.factor for term in entry.terms], staged, strict=True))
        if entry.divisor is None:
            assert self._direct
        else:
            attempt, terms = self._scratch()
            factor = UNIT / attempt.divisor * entry.divisor / sum(t.weight for t in entry.terms)
            gradient, expected = combine((factor, term) for term in terms), gradient
            assert gradient == expected or worker.excused
            assert set(entry.touched) <= set(attempt.indices)
        assert entry.touched == sorted({i for sample in gradient for i in tensors_of(sample)})
        assert sum(entry.samples) == len(gradient)
        worker.reach("applying")
        worker.apply(entry.version, gradient, led)
        worker.staged = {}

    def _sum(self, attempt):
        """The sum lands in the memory of each host's leader."""
        worker, leaders = self._worker, [host[0] for host in self._group.hosts]
        term = worker.staged if worker.address in attempt.workers else {}
        future = self._exchange("sum", term, [self._peers[rank] for rank in leaders])
        memory, key = self._cluster.memory, (self._group.generation, self._counts["sum"])
        memory[key, worker.address] = future

        def scratch():
            total = memory[key, self._leader]
            assert total.done() and not total.exception(), f"{worker.address} applies half a sum"
            return attempt, total.result()

        self._scratch = scratch
        if worker.address not in leaders:
            (future := Future()).set_result(None)
        return future

    def _exchange(self, kind, data, receivers):
        worker = self._worker
        self._counts[kind] += 1
        key = self._group.generation, kind, self._counts[kind]
        worker.frames.setdefault(key, {})[worker.address] = data
        for peer in receivers:
            if peer is not worker:
                worker.send_to(peer, Frame(key, worker.address, data))
                worker.reach(f"in a {kind}")
        future = Future()
        if worker in receivers:
            worker.awaited[key] = list(self._peers.values()), future
        return future
