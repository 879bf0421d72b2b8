"""Each exchange as a model worker has it: the real one, without the memory behind it."""

from unittest import mock

import torch
from core.allreduce import Allreduce
from core.gossip import Mixing, Peers
from core.tensors import WIDTH, Inert, Weights, combine

from paceline.comm.gossip import worker as gossip
from paceline.comm.gossip.worker import GossipExchange
from paceline.comm.local import LocalExchange
from paceline.comm.server.client import ServerExchange
from paceline.comm.shared import SharedExchange
from paceline.coordinator import rounds
from paceline.net.shared import SharingError


def exchange_for(worker):
    kinds = {
        "local": Local,
        "server": Served,
        "allreduce": Allreduce,
        "shared": Shared,
        "gossip": Gossip,
    }
    weights = Weights(worker.cluster)
    exchange = kinds[worker.cluster.settings.exchange](worker, weights.context)
    exchange.worker, exchange.cluster, exchange.weights = worker, worker.cluster, weights
    return exchange


class Local(LocalExchange):
    def __init__(self, worker, context):
        super().__init__(context, worker.link)

    def next_grant(self):
        grant = super().next_grant()
        assert grant.version == len(self.worker.log)
        return grant

    def _apply(self, update):
        worker, (term,) = self.worker, update.terms
        worker.log.append(combine([(term.factor * update.scale, worker.staged)]))
        self.cluster.oracle.applied(worker, update.version, worker.log[-1])


class Served(ServerExchange):
    def __init__(self, worker, context):
        super().__init__(context, worker.link, worker.address, None, 0.0, worker.nth)
        self._lines._connect = worker.dial

    def submit(self, contribution):
        """Each shard gets another multiple of the gradient, so that their norms differ."""
        contribution.touched = [] if contribution.kept else list(self._shards)
        position = self.cluster.push(self.worker.staged)
        for shard in contribution.touched:
            gradient = self._context.gradients.held[shard] = torch.zeros(WIDTH, dtype=torch.float64)
            gradient.numpy()[position] = shard + 1
        super().submit(contribution)

    def next_grant(self):
        grant, worker = super().next_grant(), self.worker
        worker.reach("got answers")
        assert not grant.append
        if grant.fetch:
            versions = self.weights.versions
            assert versions == {grant.version}, f"{worker.name} has {versions} for {grant}"
        if grant.span is None:
            worker.log = self.cluster.oracle.log[: grant.version]
        return grant

    def peek(self, grant):
        self.fetch_committed()
        (version, *others), name = self.weights.versions, self.worker.name
        assert not others and version >= grant.version, f"{name} peeks at {self.weights.versions}"
        if self.cluster.rng.random() < 0.2:
            self.read_optimizer()

    def read_optimizer(self):
        if not self.cluster.strategy._own_optimizer:
            self._fetch_state()

    def _granted_ahead(self):
        if grant := super()._granted_ahead():
            self.cluster.note("inner step granted ahead", f"{self.worker.name} does not wait")
        return grant

    def _share(self, local, fresh):
        return None


class _SelfStepping:
    """The worker applies its own updates, so the oracle's log stands for the weights."""

    def submit(self, contribution):
        worker = self.worker
        if self.cluster.members[worker.address] is worker:
            self.cluster.handed[worker.address] = worker.staged
        super().submit(contribution)

    def close(self):
        self._require_quiet()
        worker, oracle = self.worker, self.cluster.oracle
        worker.log = oracle.log[: worker.last_grant.version if oracle.excused(worker) else None]
        super().close()

    def _step(self):
        self.worker.dawdle()
        self.worker.reach("stepping")
        self.cluster.stepping.remove(self.worker)

    def _require_quiet(self):
        worker, excused = self.worker, self.cluster.oracle.excused
        busy = [each.name for each in self.cluster.stepping if not excused(each)]
        assert excused(worker) or not busy, f"{worker.name} reads weights that {busy} are stepping"


class Shared(_SelfStepping, SharedExchange):
    """A handle names a worker and its life, and can be opened while that one has the memory."""

    def __init__(self, worker, context):
        super().__init__(context, worker.link, worker.address)

    def next_grant(self):
        grant, worker = super().next_grant(), self.worker
        token = self._attachment.handle.token
        home = self.cluster.memory.setdefault(worker.stretch, token)
        assert token == home and not grant.append, f"{worker.name} has other memory"
        return grant

    def _apply(self, update):
        self._step()

    def _make_segment(self):
        self._segment = self._mapping(self.cluster.store(None).encode())
        return self._segment.handle

    def _attach(self, handle):
        self._detach()
        self.worker.dawdle()
        holder = self.cluster.processes[handle.pid, handle.fd]
        held = [holder.exchange._segment, holder.exchange._attachment]
        if not (holder.running and any(each and each.handle == handle for each in held)):
            raise SharingError("no such process")
        self._attachment = self._mapping(handle.token)

    def _mapping(self, token):
        return Inert(handle=rounds.Handle(self.worker.address, self.worker.nth, token))

    def _settle(self, furnished):
        assert self._attachment, f"{self.worker.name} has no memory to step"

    def _publish_buffers(self):
        pass


class Gossip(_SelfStepping, GossipExchange):
    def __init__(self, worker, context):
        with mock.patch.multiple(gossip, GossipPeers=Peers, Mixing=lambda first_buffer: Mixing()):
            super().__init__(context, worker.link, worker.address, None, 0.0)

    def close(self):
        worker, mean = self.worker, self._peers.mean.tensors
        first = self.cluster.memory.setdefault(self._peers.passes, mean)
        assert mean is first, f"{worker.name} has another mean than the others"
        assert worker.address in mean.ranks, f"{worker.name} is left out of the mean"
        super().close()

    def _apply(self, peer):
        super()._apply(peer)
        self._step()

    def _gather(self, gather):
        self._require_quiet()
        self.worker.reach("gathering")
        super()._gather(gather)
