"""The allreduce as a model worker has it: the real `GroupProtocol`, with a back end that imitates
the tensors and the links between workers."""

from concurrent.futures import Future

from core.tensors import combine, tensors_of
from msgspec.structs import replace

from paceline.comm.base import Exchange
from paceline.comm.protocol import GroupProtocol
from paceline.coordinator import rounds
from paceline.coordinator.catchup import Catchup, ServeCatchup

SUMS = ("with the header", "before the header", "after the header")
"""When the gradients travel: as a small one does, a large one, or one under a codec."""


class Allreduce(Exchange):
    severed = False  # its next collective fails

    def __init__(self, worker, context):
        super().__init__(context)
        self._protocol = GroupProtocol(worker.address, self, worker.link.inbox, worker.link.send)
        self._term = {}  # what it adds to the sum
        self._frames = {}  # by key, then by sender
        self._awaited = {}  # by key, the senders and the future

    def submit(self, contribution):
        """After steps of its own, as in `comm.outer`, the push stands for the whole round."""
        worker, outer = self.worker, self.cluster.strategy._steps_locally
        if not contribution.kept:
            push = contribution
            if outer:
                touched = sorted({index for each in worker.staged for index in tensors_of(each)})
                push = replace(push, samples=1, weight=push.unit, finite=True, touched=touched)
            self.cluster.memory[worker, len(worker.log)] = worker.staged
            self._term = {sample: value * push.unit for sample, value in worker.staged.items()}
            worker.reach("pushing")
            self._protocol.submit(rounds.GradientReady(push, {}, amended=False))
        if outer:
            worker.link.send(contribution)

    def next_grant(self):
        worker, steps = self.worker, self._protocol.next_grant()
        try:
            while True:
                self._pump()
                next(steps)
                if not self._pump():
                    worker.block()
        except StopIteration as end:
            grant = end.value
        assert grant.version == len(worker.log)
        if not grant.append:
            self._term = {}
        if not self._protocol.in_window:
            self.cluster.oracle.confirmed(worker, grant.version)
        return grant

    def hurry(self):
        self._protocol.recall()

    def _arrive(self, key, sender, data):
        self._frames.setdefault(key, {})[sender] = data
        self.worker.wake()

    def _pump(self):
        """Returns whether anything has happened."""
        link, waiting = self.worker.link, len(self._awaited)
        arrived = bool(link.readable)
        link.pump()
        for key, (senders, future) in list(self._awaited.items()):
            frames = self._frames.get(key, {})
            missing = [peer for peer in senders if peer.address not in frames]
            if not missing:
                future.set_result([frames[peer.address] for peer in senders])
            elif self.severed or not all(peer.running for peer in missing):
                self.severed = False
                future.set_exception(OSError("a peer hung up"))
            if future.done():
                del self._awaited[key]
        return arrived or len(self._awaited) < waiting

    def offer(self, regroup):
        worker, self._group = self.worker, regroup
        self._awaited.clear()
        outer = self.cluster.strategy._steps_locally
        offer = rounds.Offer(regroup.generation, None, worker.scenario.flat and not outer)
        offer.endpoints, offer.advances = [(str(worker.address), worker.nth)], True
        worker.link.send(offer)

    def form(self, roster):
        worker, hosts = self.worker, self._group.hosts
        assert roster.generation == self._group.generation
        processes = self.cluster.processes
        self._peers = {rank: processes[rank, nth] for rank, ((_, nth),) in roster.endpoints.items()}
        self._leader = next(host[0] for host in hosts if worker.address in host)
        self._direct = roster.flat and len(hosts) == 1
        shares_memory = len(hosts) < len(self._peers)
        self._sums = SUMS[1] if shares_memory else worker.scenario.sums
        self._in_pair = [len(host) for host in hosts] == [1, 1]
        self._counts = {"sum": 0, "gather": 0}
        worker.link.send(rounds.Formed(roster.generation))

    def dissolve(self):
        self._awaited.clear()

    def hear(self, message):
        if isinstance(message, ServeCatchup):
            self.worker.link.send(Catchup(message.joiner, message.life, ("", 0)))
        else:
            assert isinstance(message, Catchup), f"{self.worker.name} got {message}"

    def reduce(self, attempt):
        def report(future):
            failure = str(future.exception()) if future.exception() else None
            self.worker.link.send(rounds.Reduced(generation, attempt.attempt, failure))

        generation, future = self._group.generation, self._sum(attempt)
        if self._leader == self.worker.address:
            future.add_done_callback(report)

    def begin_round(self, attempt, overlap):
        self._attempt, self._summing = attempt, None

    def before_headers(self):
        if self._sums == "before the header" and not self._direct:
            self._summing = self._sum(self._attempt)
        return None if self._in_pair else self._summing

    def payload(self):
        worker, memory = self.worker, self.cluster.memory
        if self._sums != "with the header" or worker.address not in self._attempt.workers:
            return b""
        memory[name := b"%d" % len(memory)] = self._term
        return name

    def crossing_bytes(self):
        return 0

    def gather(self, data):
        return self._exchange("gather", data, self._peers.values())

    def after_headers(self, attempt, payloads):
        if self._direct:
            return None, None
        if self._sums == "after the header":
            return self._sum(attempt), attempt.divisor
        if self._sums == "with the header":
            terms = [self.cluster.memory[name] for name in payloads if name]
            self._scratch = lambda: (self._attempt, terms)
        return self._summing if self._in_pair else None, self._attempt.divisor

    def traffic(self):
        return None

    def apply(self, entry, led):
        worker, memory = self.worker, self.cluster.memory
        assert {term.worker for term in entry.terms} <= self._peers.keys(), "a term is a stranger's"
        staged = [memory[self._peers[t.worker], entry.version - 1] for t in entry.terms]
        gradient = combine(zip([term.factor for term in entry.terms], staged, strict=True))
        if entry.divisor is None:
            assert self._direct
        else:
            attempt, terms = self._scratch()
            factor = entry.divisor / attempt.divisor / sum(t.weight for t in entry.terms)
            gradient, expected = combine((factor, term) for term in terms), gradient
            assert gradient == expected or self.cluster.oracle.excused(worker)
            assert set(entry.touched) <= set(attempt.indices)
        assert entry.touched == sorted({i for sample in gradient for i in tensors_of(sample)})
        assert sum(entry.samples) == len(gradient)
        worker.reach("applying")
        assert entry.version == len(worker.log) + 1
        worker.log.append(gradient)
        # In a window it may be the only one to make an update, which its loss then undoes.
        self.cluster.oracle.confirmed(worker, entry.version - (not led))
        self.cluster.fired["update in a window"] += not led
        self._term = {}

    def _sum(self, attempt):
        """The sum lands in the memory of each host's leader."""
        worker, leaders = self.worker, [host[0] for host in self._group.hosts]
        term = self._term if worker.address in attempt.workers else {}
        future = self._exchange("sum", term, [self._peers[rank] for rank in leaders])
        memory, key = self.cluster.memory, (self._group.generation, self._counts["sum"])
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
        worker = self.worker
        self._counts[kind] += 1
        key = self._group.generation, kind, self._counts[kind]
        self._frames.setdefault(key, {})[worker.address] = data
        for peer in receivers:
            if peer is not worker:
                worker.net.send(worker, peer, peer.exchange._arrive, key, worker.address, data)
                worker.reach(f"in a {kind}")
        future = Future()
        if worker in receivers:
            self._awaited[key] = list(self._peers.values()), future
        return future
