"""Model workers that keep what they make of their leases, and push it now and then."""

from core.models import UNIT, combine
from core.workers import ServerWorker, SharedWorker, Worker

from paceline.coordinator import messages as m
from paceline.coordinator import peers, rounds


class Stepping:
    """It adds up the mean gradients of its leases, and pushes the sum when told to."""

    def hand_in(self, contribution, grant):
        if contribution.finite and contribution.weight:
            self.kept |= combine([(UNIT / contribution.weight, self.staged)])
        contribution.unit = contribution.weight or 1.0
        self.staged, self.kept = ({}, self.kept) if grant.keep else (self.kept, {})
        super().hand_in(contribution, grant)


class Averaging:
    """It pushes the mean over all the samples that it has kept, with their number as its unit."""

    def hand_in(self, contribution, grant):
        assert not (grant.fetch and self.kept), "a fetch has overwritten its steps"
        if contribution.finite:
            self.kept |= self.staged
        contribution.unit = float(len(self.kept))
        self.staged = {} if grant.keep else {sample: 1 / len(self.kept) for sample in self.kept}
        self.kept = self.kept if grant.keep else {}
        super().hand_in(contribution, grant)


class SteppingWorker(Stepping, ServerWorker):
    pass


class CentreWorker(Stepping, SharedWorker):
    pass


class AveragingWorker(Averaging, ServerWorker):
    pass


class GossipWorker(Averaging, Worker):
    opened = None  # the pass that its model is of
    mean = None  # the attempt that it holds the result of

    def _train(self, number):
        self.reach("opening")
        self.opened, self.mean = number, None
        self.send(peers.Listening(("", self.address)))
        yield from super()._train(number)

    def posted(self, message):
        shared, live = self.cluster.shared, self.cluster.coordinator.team.live
        workers = [self.cluster.workers[rank] for rank in live]
        match message:
            case m.Update(version, [term], scale):
                assert message.peer != self.address and message.peer in (None, *live)
                assert {worker.opened for worker in workers} == {self.opened}
                shared.entries[version] = combine([(term.factor * scale, self.staged)])
                shared.writers.add(self.address)
            case peers.Gather():
                assert not shared.writers & live.keys(), "the mean would miss a step"

    def next_grant(self):
        kinds = (m.Grant, m.Update, peers.PeerList, peers.Gather)
        while not isinstance(message := (yield from self.expect(*kinds)), m.Grant):
            yield self.cluster.rng.random() * self.scenario.latency
            self.reach("calling")
            if isinstance(message, m.Update):
                self.cluster.shared.writers.remove(self.address)
                self.send(rounds.Applied())
            elif isinstance(message, peers.Gather) and message.root not in self.cluster.died:
                self.mean = message.attempt
                self.send(peers.Gathered(message.attempt))
        if message.span is None:
            first = self.cluster.memory.setdefault(self.opened, self.mean)
            assert self.mean and self.mean == first, "workers end the pass with different means"
        return message


AVERAGING = {"server": AveragingWorker, "gossip": GossipWorker}
STEPPING = {"server": SteppingWorker, "shared": CentreWorker}
