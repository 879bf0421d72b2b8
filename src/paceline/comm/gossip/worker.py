"""A worker's side of gossip.

Its true weights are in its `Service`, where peers may move them at any time. The script computes on
a snapshot, and what its steps have changed is then added to the true ones.
"""

from contextlib import closing
from typing import Any, Literal

from torch import Tensor

from paceline.comm.base import Exchange, TrainContext
from paceline.comm.gossip.caller import Caller
from paceline.comm.gossip.service import Service
from paceline.coordinator.messages import Contribution, Gone, Grant, Update
from paceline.coordinator.pauses import StateRequest
from paceline.coordinator.peers import Gather, Gathered, Listening, PeerList
from paceline.coordinator.rounds import Applied
from paceline.net.link import Link
from paceline.net.messages import Ask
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
        self._service = Service(layout, self._mixing, link.local_host, secret)
        self._caller = Caller(layout, link, secret, timeout)
        self._size = sum(entry.size for entry in layout.entries)
        self._pushed: dict[int, Tensor] = {}

    def directions(self) -> Any:
        return self._rank, self._service.endpoint

    def follow(self, directions: Any) -> None:
        """The peer's service answers while that trains."""
        (peer, endpoint), replica = directions, self._context.replica
        with closing(self._caller) as caller:
            caller.meet({peer: endpoint})
            model = caller.ask(peer, Ask("model", self._rank, 0)).tensors
        copy_all([replica.live(index) for index in range(len(model))], model)

    def open(self) -> None:
        replica, service = self._context.replica, self._service
        self._context.remote_state.end()
        replica.conform()
        with service.lock:
            copy_all(service.model.tensors, replica.committed)
            service.passes += 1
            service.lost.clear()  # their calls name an earlier pass
        self._link.send(Listening(service.endpoint))

    def count_bytes(self, contribution: Contribution) -> None:
        """Those of the meeting before this lease."""
        contribution.received, self.received = self.received, 0
        contribution.sent = contribution.received if self._paired else 0

    def submit(self, contribution: Contribution) -> None:
        self._pushed = self._context.gradients.held | self._touched_buffers(contribution)
        self._link.send(contribution)

    def next_grant(self) -> Grant:
        service = self._service
        while not isinstance(message := self._link.receive(), Grant):
            match message:
                case Update():
                    self._apply(message.peer)
                    self._link.send(Applied())
                case PeerList():
                    service.passes = message.passes
                    self._caller.meet(message.endpoints)
                    self._caller.lives = message.lives
                case Gather():
                    self._gather(message)
                case Gone():
                    service.lost.add((message.address, message.life or 0))
                    self._caller.forget(message.address)
                case StateRequest():
                    self.state_requests.append(message)
        self._pushed = {}
        if message.span is None:
            assert service.mean
            self._load(service.mean)
        elif message.fetch:
            with service.lock:
                self._load(service.model)
        return message

    def fetch_committed(self) -> None:
        """The peers train on while they are read, so this is a mean of slightly different times."""
        self._load(self._average()[0])

    def close(self) -> None:
        self._service.mean = None
        self._context.remote_state.watch()

    def leave(self) -> None:
        self._caller.close()
        self._service.close()

    def _load(self, block: Block) -> None:
        replica = self._context.replica
        copy_all(replica.committed, block.tensors)
        self.updated_buffers.update(replica.buffers)

    def _apply(self, peer: int | None) -> None:
        """AD-PSGD averages and then steps. Gossiping SGD steps, and pulls for the next gradient."""
        service, mixing, model = self._service, self._mixing, self._service.model.tensors
        answer = None
        with service.lock:
            mixing.replace(model, self._pushed)
        if peer is not None and self._paired:
            answer = self._call(peer, "pair", service.snapshot())
        with service.lock:
            mixing.step(model, self._pushed)
            if answer:
                mixing.take(model, answer.tensors)
        if peer is not None and not self._paired and (answer := self._call(peer, "model")):
            with service.lock:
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
            self._service.mean = mean
            self._link.send(Gathered(gather.attempt))

    def _average(self) -> tuple[Block, bool]:
        """The mean of the models that could be read, and whether those were all."""
        mean, count = self._service.snapshot(), 1
        peers = sorted(self._caller.endpoints.keys() - {self._rank})
        for peer in peers:
            if other := self._call(peer, "model"):
                count += 1
                self._mixing.approach(mean.tensors, other.tensors, 1 / count)
        return mean, count == len(peers) + 1

    def _call(
        self, peer: int, what: Literal["pair", "model", "mean"], sent: Block | None = None
    ) -> Block | None:
        ask = Ask(what, self._rank, self._service.passes, self._caller.lives[self._rank])
        return self._caller.call(peer, ask, sent)
