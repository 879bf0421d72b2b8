"""A server's part of the weights. It stages what workers push, and applies the log in order."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from paceline.codecs import decoding
from paceline.core import messages as m
from paceline.errors import ProtocolError
from paceline.exchange.base import Kit
from paceline.exchange.server.ownership import buckets, owners
from paceline.exchange.server.replies import Delta, replies_for
from paceline.exchange.server.store import Store
from paceline.optim.rule import Tensors
from paceline.state import tree
from paceline.state.layout import Block, bytes_of
from paceline.state.optimizers import portable
from paceline.transport import shared
from paceline.transport.connection import Connection
from paceline.transport.hub import Closed, Hub
from paceline.transport.messages import Attach, Attached, FetchState, Pull, Push, Sounding, State


@dataclass
class _Peer:
    worker: int
    connection: Connection
    slot: Block  # where its contribution is staged
    weights: Block | None = None  # its copy of the weights, if that is in shared memory
    version: int = 0  # of the weights that it has
    counted: tuple[int, int] = (0, 0)  # bytes in and out, up to its last contribution


class Shard:
    def __init__(
        self, kit: Kit, index: int, count: int, hub: Hub, tell: Callable[[m.Message], None]
    ) -> None:
        self._kit = kit
        self._layout = kit.replica.layout
        self._hub = hub
        self._tell = tell  # the coordinator
        owned = [i for i, owner in enumerate(owners(self._layout, count)) if owner == index]
        self._store = Store(kit, owned, kit.replica.live, tell)
        self._deviating = kit.deviates
        self._replies = replies_for(kit)
        self._overlap = kit.overlap and self._store.stock and not self._deviating
        self._peers: dict[int, _Peer] = {}
        self._by_connection: dict[Connection, _Peer] = {}
        self._log: deque[m.Message] = deque()
        self._raw: dict[int, tuple[object, memoryview]] = {}  # the last tensor sent, and its bytes
        self.reload(edited=False)

    def reload(self, edited: bool) -> None:
        """The optimizers, or the model if it was `edited`, have been given other contents."""
        self._store.reload(edited)
        for index, parameter in enumerate(self._kit.replica.parameters):
            if index not in self._store.owned:
                for optimizer in self._kit.optimizers.members:
                    optimizer.state.pop(parameter, None)

    def serves(self, connection: Connection) -> bool:
        return connection in self._by_connection

    def from_worker(self, connection: Connection, message: m.Message | Closed) -> None:
        match message:
            case Push():
                self._stage(self._by_connection[connection], message)
            case Sounding():
                self._hub.send(connection, Sounding())
                self._by_connection[connection].counted = connection.received, connection.queued
            case Attach():
                self._attach(connection, message)
            case FetchState():
                optimizers, keys = self._kit.optimizers, self._store.own_keys
                own = [{key: g[key] for key in keys & g.keys()} for g in optimizers.groups]
                state = {"states": optimizers.dump(), "own": portable(own)}
                self._hub.send(connection, State(tree.encode(state, "the optimizer's state")))
            case Closed() if peer := self._by_connection.pop(connection, None):
                self._tell(m.Gone(peer.worker, message.reason))

    def from_coordinator(self, message: m.Message) -> None:
        if isinstance(message, m.Norm | m.Ruling):
            self._store.hear(message)
        else:
            self._log.append(message)

    def work(self) -> None:
        """Apply as much of the log as can be."""
        log, store = self._log, self._store
        while log:
            if isinstance(log[0], m.Update) and not store.ready(log[0]):
                return
            match message := log.popleft():
                case m.Update():
                    self._update(message)
                case m.Release():
                    self._release(message, ())
                case m.Fold():
                    store.fold(message.term)
                case m.Discard():
                    store.discard()
                case m.Peek():
                    self._send(self._peers[message.worker], store.weights, None)
                case m.Gone() if peer := self._peers.pop(message.address, None):
                    store.forget(peer.worker)
                    if self._replies:
                        self._replies.forget(peer.worker)
                    self._by_connection.pop(peer.connection, None)
                    self._hub.drop(peer.connection)

    def _attach(self, connection: Connection, attach: Attach) -> None:
        layout = self._layout
        peer = _Peer(attach.worker, connection, Block.private(layout))
        if attach.segment:
            try:
                memory = shared.attach(attach.segment)
                peer.slot = Block.over(layout, memory)
                peer.weights = Block.over(layout, memory, layout.size)
            except shared.SharingError as error:
                self._tell(m.Remark(f"worker {attach.worker} falls back to TCP: {error}"))

        def destination(message: m.Message) -> Sequence[memoryview]:
            if not isinstance(message, Push):
                return ()
            if not self._store.owned.issuperset(message.indices):
                raise ProtocolError("it pushed a tensor that this server does not hold")
            return () if peer.weights else [peer.slot.raw(index) for index in message.indices]

        connection.destination = destination
        self._peers[attach.worker] = self._by_connection[connection] = peer
        self._hub.send(connection, Attached(shared.host_identity(), peer.weights is not None))

    def _stage(self, peer: _Peer, push: Push) -> None:
        if not (contribution := push.contribution):
            return
        tensors, store, connection = peer.slot.tensors, self._store, peer.connection
        staged = {i: tensors[i] for i in contribution.touched if i in store.owned}
        try:
            for index, payload in push.coded.items():
                decoding.add(payload, staged[index].zero_(), 1.0)
        except (ProtocolError, KeyError) as error:
            self._tell(m.Gone(peer.worker, f"its gradient could not be decoded: {error}"))
            return
        store.staged[peer.worker] = staged | tree.decode(push.sparse) if push.sparse else staged
        store.probe(contribution)
        contribution.sent += connection.received - peer.counted[0]
        contribution.received += connection.queued - peer.counted[1]
        peer.counted = connection.received, connection.queued
        self._tell(contribution)

    def _update(self, update: m.Update) -> None:
        releases = []
        while self._log and isinstance(release := self._log[0], m.Release):
            releases.append(release)
            self._log.popleft()
        self._hub.detach()

        far = [peer for r in releases if not (peer := self._peers[r.worker]).weights]
        split = partial(buckets, self._layout) if far and self._overlap else None
        sent: set[int] = set()
        for stage in self._store.apply(update, split):
            sent.update(stage)  # these layers travel while the next are updated
            payload = self._payload({index: self._store.weights[index] for index in stage})
            for peer in far:
                self._hub.send(peer.connection, Pull(stage), payload)
            self._hub.flush()
        for release in releases:
            self._release(release, () if self._peers[release.worker].weights else sent)
        self._hub.flush()

    def _release(self, release: m.Release, sent: Iterable[int]) -> None:
        peer, store = self._peers[release.worker], self._store
        values: dict[int, Tensor] = {}
        deltas: list[Delta] = []
        if self._replies and release.grant.span is None:
            self._replies.clear()
        if release.grant.fetch:
            offered = store.offer(release)
            newer = {index for index, at in store.updated_at.items() if at > peer.version}
            values = {index: store.weights[index] for index in sorted(newer.difference(sent))}
            if self._replies and release.grant.span:
                self._hub.detach()  # a mirror may still be on its way to another worker
                reply = self._replies.reply(
                    peer.worker,
                    peer.version,
                    store.parameters,
                    release.grant,
                    offered,
                    len(self._peers),
                )
                values = {i: value for i, value in values.items() if i not in store.parameters}
                values |= reply.mirror if reply.deltas is None else {}
                deltas = reply.deltas or []
            elif self._deviating:
                values |= offered
            peer.version = store.version
        self._send(peer, values, release.grant, deltas)

    def _send(
        self, peer: _Peer, values: Tensors, grant: m.Grant | None, deltas: Iterable[Delta] = ()
    ) -> None:
        if peer.weights:
            for index, value in values.items():
                peer.weights.tensors[index].copy_(value)
        payload = () if peer.weights else self._payload(values)
        self._hub.send(peer.connection, Pull(list(values), grant, [*deltas]), payload)
        self._hub.flush()

    def _payload(self, values: Tensors) -> list[memoryview]:
        payload = []
        for index, value in values.items():
            if index not in self._raw or self._raw[index][0] is not value:
                conformed = self._layout.entries[index].conform(value)
                self._raw[index] = conformed, bytes_of(conformed)
            payload.append(self._raw[index][1])
        return payload
