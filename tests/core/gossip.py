"""A gossiping worker's peers: the real `GossipPeers`, with calls that carry no tensors."""

from concurrent.futures import Future
from contextlib import nullcontext

from core.network import TIMEOUT
from core.tensors import Inert

from paceline.comm.gossip.peers import GossipPeers
from paceline.coordinator.messages import Gone


class _Tensors(list):
    """There are none, but a mean knows whose models have gone into it."""

    def __init__(self, rank):
        self.ranks = {rank}


class Mixing(Inert):
    def approach(self, model, other, share):
        model.ranks |= other.ranks


class Peers(GossipPeers):
    def __init__(self, layout, mixing, link, *_):
        self._worker = worker = link.process
        self.lock, self.model, self.mean = nullcontext(), self.snapshot(), None
        self.passes, self.lost, self.endpoints, self.lives = 0, set(), {}, {}
        self.endpoint = "", worker.nth
        self._mixing, self._link, self._relays, self._calls = mixing, link, False, {}

    def snapshot(self):
        return Inert(tensors=_Tensors(self._worker.address))

    def call(self, rank, ask, sent=None):
        known = rank in self.endpoints or rank in self._asked or rank in dict(self.lost)
        assert known and rank != ask.worker, f"{self._worker.name} has no peer {rank}"
        return super().call(rank, ask, sent)

    def meet(self, endpoints, lives):
        self._asked = set(endpoints)  # of which it may forget some
        super().meet(endpoints, lives)

    def ask(self, rank, ask, sent=None):
        worker, net, answer = self._worker, self._worker.net, Future()
        peer = worker.cluster.processes[rank, self.endpoints[rank][1]]

        def end(block):
            if not answer.done():
                answer.set_result(block)
                worker.wake()

        def serve():
            net.send(peer, worker, end, peer.exchange._peers._answer(ask, sent))

        net.send(worker, peer, serve)
        worker.reach("calling")
        if not peer.running or not self.lives:  # a joiner would not hear of the peer's loss
            net.after(2 * TIMEOUT if peer.running else worker.scenario.latency, worker, end, None)
        while not answer.done():
            if any(isinstance(said, Gone) and said.address == rank for said in self._link.inbox):
                raise ConnectionAbortedError("it has been dropped")
            self._link.wait(answer)
        if not answer.result():
            raise ConnectionError("the call has ended")
        return answer.result()
