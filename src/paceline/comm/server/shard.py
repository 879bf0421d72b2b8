"""A server's part of the weights. It stages what workers push, and applies the log in order.

To a worker that gets its weights from another replica it is a *standby*. It does all the same work,
but withholds each reply, and keeps it in case that worker should ask for it again.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from paceline.codecs import decoding
from paceline.comm.base import TrainContext
from paceline.comm.server.ownership import Part, buckets, merge_parts, optimizer_part, owners
from paceline.comm.server.replies import Delta, replies_for
from paceline.comm.server.store import Store
from paceline.coordinator import messages as m
from paceline.coordinator.messages import Parts, Share
from paceline.errors import ProtocolError
from paceline.net import shared
from paceline.net.connection import Connection
from paceline.net.hub import Closed, Hub
from paceline.net.link import reject
from paceline.net.messages import (
    Again,
    Attach,
    Attached,
    BandwidthProbe,
    Pull,
    Push,
)
from paceline.optim.rule import Tensors
from paceline.state import tree
from paceline.state.layout import Block, bytes_of
from paceline.state.stored import loaded


@dataclass
class _Withheld:
    values: Tensors
    grant: m.Grant | None
    copied: bool = False


@dataclass
class _Client:
    worker: int
    life: int
    connection: Connection
    slot: Block  # where its contribution is staged
    version: int  # of the weights that it has
    joining: bool  # it came late, and has had no grant yet
    standby: bool
    lacks_all: bool  # this server cannot tell what it has
    withheld: _Withheld | None = None
    weights: Block | None = None  # its copy of the weights, if that is in shared memory
    counted: tuple[int, int] = (0, 0)  # bytes in and out, up to its last contribution


class Shard:
    def __init__(self, context: TrainContext, hub: Hub, tell: Callable[[m.Message], None]) -> None:
        self._context = context
        self._layout = context.replica.layout
        self._hub = hub
        self._tell = tell  # the coordinator
        self._store = Store(context, (), context.replica.live, tell)
        self._deviating = context.deviates
        self._replies = replies_for(context)
        self._overlap = context.overlap and self._store.stock and not self._deviating
        self._peers: dict[int, _Client] = {}
        self._by_connection: dict[Connection, _Client] = {}
        self._log: deque[m.Message] = deque()
        self._as_built: set[int] = set()  # frozen, so that even a joiner has them
        self._raw: dict[int, tuple[object, memoryview]] = {}  # the last tensor sent, and its bytes

    def hold(self, index: int, count: int) -> None:
        """Be this shard, of so many. Workers may attach before."""
        owner = owners(self._layout, count)
        self._store.owned = frozenset(i for i, shard in enumerate(owner) if shard == index)
        self.reload(edited=False)

    def reload(self, edited: bool) -> None:
        """The optimizers, or the model if it was `edited`, have been given other contents."""
        self._store.reload(edited)
        self._as_built = self._context.replica.as_built()
        for parameter in self.foreign:
            for optimizer in self._context.optimizers.members:
                optimizer.state.pop(parameter, None)

    @property
    def foreign(self) -> set[Tensor]:
        """The parameters of the other shards."""
        parameters = enumerate(self._context.replica.parameters)
        return {parameter for index, parameter in parameters if index not in self._store.owned}

    @property
    def weights(self) -> Tensors:
        return self._store.weights

    def digest(self) -> tuple[int, str]:
        """Its version, and a name for its weights."""
        return self._store.version, tree.digest(self._store.weights)

    def state(self) -> Part:
        """All that it holds but the weights, when nothing is staged. It copies no tensor."""
        store = self._store
        part = optimizer_part(self._context.optimizers, store.own_keys)
        return part | {"rule": store.rule.state(), "version": store.version}

    def restore(self, states: list[Part]) -> None:
        """Keep its part of the states of all shards, however many there were.

        The weights must be in place, and its workers have them too.
        """
        store, optimizers = self._store, self._context.optimizers
        merge_parts(optimizers, states, self.foreign)
        optimizers.adapt_to_cpu()
        self.reload(edited=False)
        store.own_keys |= optimizers.own_keys
        rules = loaded([state["rule"] for state in states], torch.device("cpu"))
        store.rule.restore(rules, store.parameters)
        store.version = states[0]["version"]
        for peer in self._peers.values():
            peer.version = store.version

    def from_worker(self, connection: Connection, message: m.Message | Closed) -> None:
        peer = self._by_connection.get(connection)
        match message:
            case Attach():
                self._attach(connection, message)
            case _ if peer is None:  # stale: its worker is out of the run, or never attached
                pass
            case Push():
                self._stage(peer, message)
            case BandwidthProbe(filler, echo):
                self._hub.send(connection, BandwidthProbe(filler if echo else b""))
                peer.counted = connection.received, connection.queued
            case Again() if withheld := peer.withheld:
                peer.standby, peer.withheld = False, None
                self._send(peer, withheld.values, withheld.grant)
            case Share([name]):
                part = optimizer_part(self._context.optimizers, self._store.own_keys)
                self._hub.send(
                    connection, Parts({name: tree.encode(part, "the optimizer's state")})
                )
            case Closed():
                del self._by_connection[connection]
                self._tell(m.Gone(peer.worker, message.reason, peer.life))
            case _:
                reason = f"it sent a server {type(message).__name__} out of turn"
                self._tell(m.Gone(peer.worker, reason, peer.life))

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
            if isinstance(log[0], m.Release) and self._awaits(log[0].worker):
                return
            match message := log.popleft():
                case m.Update():
                    self._update(message)
                case m.Release() if self._reaches(message):
                    self._release(message, ())
                case m.Fold():
                    store.fold(message.term)
                case m.Discard():
                    store.discard()
                case m.Peek() if self._reaches(message):
                    self._send(self._peers[message.worker], store.weights, None)
                case m.Gone():
                    self._forget(message.address)
                case _:
                    reject(message, m.Release | m.Peek)  # those are for a worker that has gone

    def _reaches(self, entry: m.Release | m.Peek) -> bool:
        """False if its worker is gone, though a successor may have attached."""
        peer = self._peers.get(entry.worker)
        return peer is not None and peer.life <= entry.life

    def _awaits(self, worker: int) -> bool:
        """A pass goes on while its workers are still attaching to a new replica."""
        return worker not in self._peers and not any(
            isinstance(message, m.Gone) and message.address == worker for message in self._log
        )

    def _forget(self, worker: int) -> None:
        self._store.forget(worker)
        if self._replies:
            self._replies.forget(worker)
        peer = self._peers.get(worker)
        if peer and not peer.joining:  # a successor may attach before the log has got here
            self._drop(self._peers.pop(worker).connection)

    def _drop(self, connection: Connection) -> None:
        self._by_connection.pop(connection, None)
        self._hub.drop(connection)

    def _attach(self, connection: Connection, attach: Attach) -> None:
        layout = self._layout
        if (earlier := self._peers.get(attach.worker)) and earlier.connection is not connection:
            if earlier.life > attach.life:
                self._drop(connection)
                return
            self._drop(earlier.connection)
        peer = _Client(
            attach.worker,
            attach.life,
            connection,
            Block.private(layout),
            self._store.version,
            joining=attach.fresh,
            standby=attach.standby,
            lacks_all=attach.fresh or attach.standby,
        )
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
        if not attach.quiet:
            self._hub.send(connection, Attached(shared.host_identity(), peer.weights is not None))

    def _stage(self, peer: _Client, push: Push) -> None:
        tensors, store, connection = peer.slot.tensors, self._store, peer.connection
        try:
            if not store.owned.issuperset(push.coded):
                raise ProtocolError("this server does not hold its tensor")
            for index, payload in push.coded.items():
                decoding.add(payload, tensors[index].zero_(), 1.0)
        except ProtocolError as error:
            reason = f"its gradient could not be decoded: {error}"
            self._tell(m.Gone(peer.worker, reason, peer.life))
            return
        if not (contribution := push.contribution):
            return
        peer.withheld = None
        staged = {i: tensors[i] for i in contribution.touched if i in store.owned}
        store.staged[peer.worker] = staged | tree.decode(push.sparse) if push.sparse else staged
        store.probe(contribution)
        contribution.life = peer.life
        contribution.sent += connection.received - peer.counted[0]
        contribution.received += connection.queued - peer.counted[1]
        peer.counted = connection.received, connection.queued
        self._tell(contribution)

    def _update(self, update: m.Update) -> None:
        releases, log = [], self._log
        while log and isinstance(release := log[0], m.Release) and self._reaches(release):
            releases.append(release)
            log.popleft()
        self._hub.detach()
        self._copy_withheld()

        peers = [self._peers[release.worker] for release in releases]
        far = [peer for peer in peers if not (peer.weights or peer.standby)]
        split = partial(buckets, self._layout) if far and self._overlap else None
        sent: set[int] = set()
        for stage in self._store.apply(update, split):
            sent.update(stage)  # these layers travel while the next are updated
            payload = self._payload({index: self._store.weights[index] for index in stage})
            for peer in far:
                self._hub.send(peer.connection, Pull(stage), payload)
            self._hub.flush()
        for peer, release in zip(peers, releases, strict=True):
            self._release(release, () if peer.weights or peer.standby else sent)
        self._hub.flush()

    def _copy_withheld(self) -> None:
        """Let the weights change under replies that may still be asked for."""
        copies: dict[Tensor, Tensor] = {}
        for peer in self._peers.values():
            if (reply := peer.withheld) and not reply.copied:
                copies |= {v: v.clone() for v in reply.values.values() if v not in copies}
                reply.values, reply.copied = {i: copies[v] for i, v in reply.values.items()}, True

    def _release(self, release: m.Release, sent: Iterable[int]) -> None:
        peer, store = self._peers[release.worker], self._store
        values: dict[int, Tensor] = {}
        deltas: list[Delta] = []
        peer.joining = False
        if self._replies and release.grant.span is None:
            self._replies.clear()
        if release.grant.fetch:
            offered = store.offer(release)
            whole, peer.lacks_all = peer.lacks_all, peer.standby
            newer = {index for index, at in store.updated_at.items() if at > peer.version}
            wanted = store.owned if whole else newer
            values = {index: store.weights[index] for index in sorted(wanted.difference(sent))}
            if self._replies and release.grant.span:
                self._hub.detach()  # a mirror may still be on its way to another worker
                reply = self._replies.reply(
                    peer.worker,
                    peer.version,
                    store.parameters,
                    release.grant,
                    offered,
                    sum([not each.joining for each in self._peers.values()]),
                )
                values = {i: value for i, value in values.items() if i not in store.parameters}
                if whole or reply.deltas is None:
                    values |= reply.mirror
                else:
                    deltas = reply.deltas
            elif self._deviating:
                values |= offered
            peer.version = store.version
        self._send(peer, values, release.grant, deltas)

    def _send(
        self, peer: _Client, values: Tensors, grant: m.Grant | None, deltas: Iterable[Delta] = ()
    ) -> None:
        if self._as_built:
            held = self._as_built - self._store.updated_at.keys()
            values = {index: value for index, value in values.items() if index not in held}
        if peer.standby:
            peer.withheld = _Withheld(values, grant)
            self._hub.send(peer.connection, Pull([], withheld=True))
        else:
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
