"""A worker's side of gossip.

Its true weights are in `GossipPeers`, where peers may move them at any time. The script computes on
a snapshot, and what its steps have changed is then added to the true ones.
"""

from typing import Any, Literal

from torch import Tensor

from paceline.comm.base import Exchange, TrainContext
from paceline.comm.gossip.peers import Ask, GossipPeers
from paceline.coordinator.messages import Contribution, Discard, Gone, Grant, Update
from paceline.coordinator.pauses import StateRequest
from paceline.coordinator.rounds import Applied
from paceline.coordinator.routes.gossip import Gather, Gathered, Listening, PeerList
from paceline.net.link import Link, reject
from paceline.net.secret import Secret
from paceline.optim.mixing import Mixing
from paceline.state.devices import copy_all
from paceline.state.layout import Block


class GossipExchange(Exchange):
    def __init__(
        self, context: TrainContext, link: Link, rank: int, secret: Secret, timeout: float
    ) -> None:
        super().__init__(context)
        layout = context.replica.layout
        self._link = link
        self._rank = rank
        self._paired = context.strategy._options()["mode"] == "pair"
        self._mixing = Mixing(context.replica.buffers.start)
        self._peers = GossipPeers(layout, self._mixing, link, link.local_host, secret, timeout)
        self._size = sum(entry.size for entry in layout.entries)
        self._pushed: dict[int, Tensor] = {}

    def directions(self) -> Any:
        return self._rank, self._peers.endpoint

    def follow(self, directions: Any) -> None:
        """The peer answers while it trains."""
        (peer, endpoint), replica = directions, self._context.replica
        self._peers.meet({peer: endpoint}, {})
        try:
            model = self._peers.ask(peer, Ask("model", self._rank, 0)).tensors
        finally:
            self._peers.forget(peer)
        copy_all([replica.live(index) for index in range(len(model))], model)

    def open(self) -> None:
        replica, peers = self._context.replica, self._peers
        self._context.remote_state.end()
        replica.conform()
        with peers.lock:
            copy_all(peers.model.tensors, replica.committed)
            peers.passes += 1
            peers.lost.clear()  # their calls name an earlier pass
        self._link.send(Listening(peers.endpoint))

    def count_bytes(self, contribution: Contribution) -> None:
        """Those of the meeting before this lease."""
        contribution.received, self.received = self.received, 0
        contribution.sent = contribution.received if self._paired else 0

    def submit(self, contribution: Contribution) -> None:
        self._pushed = self._context.gradients.held | self._touched_buffers(contribution)
        self._link.send(contribution)

    def next_grant(self) -> Grant:
        peers = self._peers
        while not isinstance(message := self._link.receive(), Grant):
            match message:
                case Update():
                    self._apply(message.peer)
                    self._link.send(Applied())
                case PeerList():
                    peers.passes = message.passes
                    peers.meet(message.endpoints, message.lives)
                case Gather():
                    self._gather(message)
                case Gone():
                    peers.lost.add((message.address, message.life or 0))
                    peers.forget(message.address)
                case StateRequest():
                    self.state_requests.append(message)
                case _:  # a discarded push is forgotten with the next grant
                    reject(message, stale=Discard)
        self._pushed = {}
        if message.span is None:
            assert peers.mean
            self._load(peers.mean)
        elif message.fetch:
            with peers.lock:
                self._load(peers.model)
        return message

    def fetch_committed(self) -> None:
        """The peers train on while they are read, so this is a mean of slightly different times."""
        self._load(self._average()[0])

    def close(self) -> None:
        self._peers.mean = None
        self._context.remote_state.watch()

    def leave(self) -> None:
        self._peers.close()

    def _load(self, block: Block) -> None:
        replica = self._context.replica
        copy_all(replica.committed, block.tensors)
        self.updated_buffers.update(replica.buffers)

    def _apply(self, peer: int | None) -> None:
        """AD-PSGD averages and then steps. Gossiping SGD steps, and pulls for the next gradient."""
        peers, mixing, model = self._peers, self._mixing, self._peers.model.tensors
        answer = None
        with peers.lock:
            mixing.replace(model, self._pushed)
        if peer is not None and self._paired:
            answer = self._call(peer, "pair", peers.snapshot())
        with peers.lock:
            mixing.step(model, self._pushed)
            if answer:
                mixing.take(model, answer.tensors)
        if peer is not None and not self._paired and (answer := self._call(peer, "model")):
            with peers.lock:
                mixing.approach(model, answer.tensors, 0.5)
        self.received += self._size if answer else 0

    def _gather(self, gather: Gather) -> None:
        """If a peer fails to answer, its loss makes the coordinator ask again."""
        if gather.root == self._rank:
            mean, whole = self._average()
        elif fetched := self._call(gather.root, "mean"):
            mean, whole = fetched, True
        else:
            return
        if whole:
            self._peers.mean = mean
            self._link.send(Gathered(gather.attempt))

    def _average(self) -> tuple[Block, bool]:
        """The mean of the models that could be read, and whether those were all."""
        mean, count = self._peers.snapshot(), 1
        others = sorted(self._peers.endpoints.keys() - {self._rank})
        for peer in others:
            if other := self._call(peer, "model"):
                count += 1
                self._mixing.approach(mean.tensors, other.tensors, 1 / count)
        return mean, count == len(others) + 1

    def _call(
        self, peer: int, what: Literal["pair", "model", "mean"], sent: Block | None = None
    ) -> Block | None:
        ask = Ask(what, self._rank, self._peers.passes, self._peers.lives[self._rank])
        return self._peers.call(peer, ask, sent)
