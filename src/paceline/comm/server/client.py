"""A worker's side of the parameter servers.

It pushes to every replica of a shard. One sends the weights, and the others only say that they are
through with what was pushed. If that one is lost, the next is asked for the same reply again.

The worker waits for all replicas, so it cannot overwrite a slot that a slower one has yet to read.
Replicas share no memory with workers, since one that has been dropped may wake and write.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from paceline.codecs import decoding
from paceline.comm.base import Exchange, Listener, TrainContext
from paceline.comm.compression import Compressor
from paceline.comm.server.lines import Lines, ReplicaConnection
from paceline.comm.server.ownership import BUCKET_BYTES, merge_parts, owners
from paceline.comm.server.staging import Staging
from paceline.coordinator.messages import (
    Contribution,
    Grant,
    Message,
    Parts,
    Peek,
    Remark,
    Share,
    Welcome,
)
from paceline.errors import ProtocolError, RunFailed
from paceline.net import shared
from paceline.net.connection import Connection, is_paced
from paceline.net.link import Link
from paceline.net.messages import (
    Again,
    Attach,
    Attached,
    BandwidthProbe,
    Pull,
    Push,
)
from paceline.net.secret import Secret
from paceline.state import tree
from paceline.state.layout import bytes_of

_SOUNDING_BYTES = 1 << 20

M = TypeVar("M", bound=Message)


class ServerExchange(Exchange):
    def __init__(
        self,
        context: TrainContext,
        link: Link,
        rank: int,
        secret: Secret,
        timeout: float,
        life: int = 0,
    ) -> None:
        super().__init__(context)
        self._link = link
        self._rank = rank
        self._life = life
        self._entries = context.replica.layout.entries
        self._lines = Lines(link, rank, secret, timeout, self._destination)
        self._shards = range(0)
        self._owner: list[int] = []
        self._near: set[int] = set()  # shards that share memory with this worker
        self._staging = Staging(context.replica, None)
        self._overlap = False
        self._sender = ThreadPoolExecutor(1, "paceline-sender")
        self._sending: list[tuple[ReplicaConnection, Future[None]]] = []
        self._buckets: defaultdict[int, dict[int, Any]] = defaultdict(dict)  # by shard
        self._sent: set[int] = set()  # gradients that have left during backward
        self._targets: dict[int, memoryview] = {}
        self._left = False
        self._number = 0  # of the latest grant
        self._inner = False  # an inner step has ended, so the next lease may come by the link
        self._compressor = Compressor(context, torch.initial_seed()) if context.codec else None
        self._coded: dict[int, bytes] = {}
        self._fetched: dict[int, Tensor] = {}  # what deltas are added to, if not the parameters
        self._shared_bytes = 0  # of the tensors that came with the last grant
        self._wire_bytes = 0
        self._bandwidth: float | None = None

    def connect(self, welcome: Welcome, fresh: bool) -> None:
        context = self._context
        self._shards = range(len({server_info.shard for server_info in welcome.servers}))
        self._owner = owners(context.replica.layout, len(self._shards))
        hosts = self._attach(fresh)
        # A codec works the same wherever its server is. A dropped replica may wake, and write.
        if not (context.codec or welcome.replicated):
            local = [line for line, host in hosts.items() if host == shared.host_identity()]
            self._staging = Staging(context.replica, self._share(local, fresh))
        self._speed_up()
        if context.codec and self._rank == 0:
            self._bandwidth = self._sound()
        far = sum(e.size for e in self._entries if self._owner[e.index] not in self._near)
        self._overlap = (
            context.overlap
            and far > 2 * BUCKET_BYTES
            and not context.strategy._steps_locally
            and (context.codec is None or context.codec._dense)
        )

    def open(self) -> None:
        replica = self._context.replica
        self._attach_late()
        replica.conform()
        if self._context.strategy._own_optimizer:
            self._context.remote_state.end()
        self._staging.open()
        self._context.gradients.rehome(self._staging.gradients, hook_all=self._overlap)
        self._targets.clear()
        if self._compressor and self._context.strategy._steps_locally:
            self._fetched = {i: p.data.clone() for i, p in enumerate(replica.parameters)}

    def listener(self, unit: float, weight: float) -> Listener | None:
        return partial(self._produced, unit / weight) if self._overlap else None

    @property
    def bandwidth(self) -> float:
        return self._lines.meter.rate

    def count_bytes(self, contribution: Contribution) -> None:
        self._coded = self._compressor.encode(contribution) if self._compressor else {}
        super().count_bytes(contribution)
        contribution.sent += sum([len(p) - self._entries[i].size for i, p in self._coded.items()])

    def submit(self, contribution: Contribution) -> None:
        self._inner = contribution.kept and bool(contribution.round_trip)
        if self._inner:  # it has no tensors, and the servers count the bytes of the next push
            self._link.send(replace(contribution, sent=0, received=0))
            return
        gradients = self._context.gradients
        buffers = self._touched_buffers(contribution)
        sent = self._finish_sending()
        coded: list[dict[int, bytes]] = [{} for _ in self._shards]
        for index, data in self._coded.items():
            if gradients.amended or index not in sent:
                coded[self._owner[index]][index] = data
            del gradients.held[index]
        if self._staging.gradients and contribution.touched:
            gradients.stage(buffers, zero_the_rest=False)
        dense: list[dict[int, Tensor]] = [{} for _ in self._shards]
        sparse: list[dict[int, Tensor]] = [{} for _ in self._shards]
        for index in contribution.touched:
            if index in self._coded:
                continue
            value = buffers[index] if index in buffers else gradients.held[index]
            if value.is_sparse:
                sparse[self._owner[index]][index] = value.cpu()
            elif gradients.amended or index not in sent:
                dense[self._owner[index]][index] = value
        # Each shard adds the bytes of its socket, and the coordinator takes the sum.
        shared_bytes = self._shared_bytes
        for shard, lines in enumerate(self._lines.of):
            values, scattered, near = dense[shard], sparse[shard], shard in self._near
            size = sum([value.nbytes for value in values.values()]) if near else 0
            own = replace(contribution, sent=size, received=shared_bytes)
            blob, shared_bytes = tree.encode(scattered) if scattered else [], 0
            payload = () if near else [self._source(*item) for item in values.items()]
            for line in lines:
                line.connection.queue(Push(list(values), own, blob, coded[shard]), payload)

    def next_grant(self) -> Grant:
        grant = None
        if self._compressor:
            self._compressor.drop_drafts()
        self.received = self._shared_bytes = 0
        first_buffer = self._context.replica.buffers.start
        inner, self._inner = self._inner, False
        for pull, near in self._pulls(granted=True, inner=inner):
            size = sum([self._entries[i].size for i in pull.indices])
            self.received += size
            self._shared_bytes += size if near else 0
            if self._compressor:
                self._add_deltas(self._compressor, pull)
            grant = pull.grant or grant
            self.updated_buffers.update([i for i in pull.indices if i >= first_buffer])
        assert grant
        self._number = grant.number
        if self._compressor:
            self._finish_reply(self._compressor, grant)
        if self._staging.unsettled:
            self._targets.clear()
            self._staging.settle()
        if not self._context.strategy._own_optimizer:
            self._context.remote_state.lend(self._fetch_state)
        return grant

    def fetch_committed(self) -> None:
        self._link.send(Peek(self._rank))
        for _ in self._pulls(granted=False):
            pass

    def close(self) -> None:
        self._context.gradients.rehome(None)
        self._targets.clear()
        self._context.replica.unhouse()
        if self._context.strategy._own_optimizer:
            self._context.remote_state.end()  # it may be watched already
            self._context.remote_state.watch()

    def own_state(self) -> dict[str, Any]:
        return self._compressor.state(self._rank) if self._compressor else {}

    def restore_own(self, state: dict[str, Any]) -> None:
        if self._compressor:
            self._compressor.restore(self._rank, state)

    def leave(self) -> None:
        self.close()
        self._left = True
        for line in self._lines.all:
            line.connection.shut_down()
        self._sender.shutdown(cancel_futures=True)
        for line in self._lines.all:
            line.connection.close()
        self._staging.release()

    def _pulls(self, granted: bool, inner: bool = False) -> Iterator[tuple[Pull, bool]]:
        """Land a reply from every shard. Yields its parts, and whether their shard is near.

        After an `inner` step, a lease that the coordinator has granted ahead stands for the reply.
        """
        self._finish_sending()
        lines = self._lines
        awaited, lacking = set(lines.all), set(self._shards)
        while awaited or lacking:
            if inner and (ahead := self._granted_ahead()):
                yield Pull([], ahead), False
                return
            if not awaited:
                awaited = {lines.of[shard][0] for shard in lacking}
                for line in awaited:
                    line.connection.queue(Again())
            for line, message in lines.receive():
                pull = _as(Pull, message)
                if pull.withheld:
                    awaited.remove(line)
                    continue
                if pull.grant or not granted:
                    awaited.remove(line)
                    lacking.remove(line.server_info.shard)
                near = line.server_info.shard in self._near
                self._staging.land(pull.indices, in_block=near)
                yield pull, near
            awaited.intersection_update(lines.all)

    def _granted_ahead(self) -> Grant | None:
        for position, message in enumerate(self._link.inbox):
            if isinstance(message, Grant) and message.number == self._number + 1:
                del self._link.inbox[position]
                return message
        return None

    def _add_deltas(self, compressor: Compressor, pull: Pull) -> None:
        start, committed = perf_counter(), self._context.replica.committed
        for index in self._fetched.keys() & pull.indices:
            self._fetched[index].copy_(committed[index])
        try:
            for delta in pull.deltas:
                for index, payload in delta:
                    decoding.add(payload, self._fetched.get(index, committed[index]), 1.0)
                    self.received += len(payload)
        except ProtocolError as error:
            self._link.give_up(self._rank, f"a server's reply could not be decoded: {error}")
        compressor.spent(perf_counter() - start)

    def _finish_reply(self, compressor: Compressor, grant: Grant) -> None:
        if grant.fetch:
            for index, value in self._fetched.items():
                self._context.replica.committed[index].copy_(value)
        if self._bandwidth and grant.span and self._coded:
            connections = [lines[0].connection for lines in self._lines.of]
            wire = sum([connection.received + connection.queued for connection in connections])
            moved, self._wire_bytes = max(wire - self._wire_bytes, 0), wire
            if remark := compressor.judge(moved, self._bandwidth):
                self._link.send(Remark(remark))

    def _speed_up(self) -> None:
        """Show TCP a large message each way, if every step will have only small ones."""
        context = self._context
        if not self._link.round_trip or context.strategy._steps_locally:
            return
        if context.replica.trained_bytes < _SOUNDING_BYTES * len(self._shards):
            paced = [line for line in self._lines.all if is_paced(line.connection.socket)]
            filler = bytes(_SOUNDING_BYTES // max(1, len(paced)))
            self._lines.ask(dict.fromkeys(paced, BandwidthProbe(filler, echo=True)))

    def _sound(self) -> float:
        """Bytes a second, to the first server. The first exchange is for the latency."""
        times = []
        for size in (0, 0, _SOUNDING_BYTES):
            start = perf_counter()
            self._lines.ask_shards([0], BandwidthProbe(bytes(size)))
            times.append(perf_counter() - start)
        return _SOUNDING_BYTES / max(times[2] - times[1], times[2] / 10)

    def _attach(self, fresh: bool) -> dict[ReplicaConnection, str]:
        """Attach to the servers, and return their hosts."""
        questions: dict[ReplicaConnection, Message] = {}
        for line in self._lines.dial(len(self._shards)):
            standby = line is not self._lines.of[line.server_info.shard][0]
            questions[line] = Attach(self._rank, None, self._life, fresh, standby)
        replies = self._lines.ask(questions).items()
        return {line: _as(Attached, reply).host for line, reply in replies}

    def _attach_late(self) -> None:
        """To any replacements. No answer is awaited, since a grant may be on its way already."""
        for line in self._lines.dial(len(self._shards)):
            line.connection.queue(Attach(self._rank, None, self._life, standby=True, quiet=True))

    def _share(self, local: list[ReplicaConnection], fresh: bool) -> shared.Segment | None:
        """Attach again to the servers on this machine, through shared memory."""
        if not local:
            return None
        size = 2 * self._context.replica.layout.size
        try:
            segment = shared.Segment(size)
            try:
                segment.reserve(0, size)
                attach = Attach(self._rank, segment.handle, self._life, fresh)
                replies = self._lines.ask(dict.fromkeys(local, attach))
            finally:
                segment.close()
        except shared.SharingError as error:
            self._link.send(Remark(f"worker {self._rank} falls back to TCP: {error}"))
            return None
        for line, reply in replies.items():
            if _as(Attached, reply).shared:
                self._near.add(line.server_info.shard)
        return segment if self._near else None

    def _source(self, index: int, value: Tensor) -> memoryview:
        homes = self._staging.gradients
        return homes.raw(index) if homes else bytes_of(self._entries[index].conform(value))

    def _destination(self, message: Message) -> Sequence[memoryview]:
        if not (isinstance(message, Pull) and message.indices):
            return ()
        if self._owner[message.indices[0]] in self._near:
            return ()
        for index in message.indices:
            if index not in self._targets:
                self._targets[index] = self._staging.target(index)
        return [self._targets[index] for index in message.indices]

    def _produced(self, mean: float, index: int, gradient: Tensor) -> None:
        if (shard := self._owner[index]) in self._near:
            return
        bucket = self._buckets[shard]
        if self._compressor:
            bucket[index] = self._compressor.draft(self._rank, mean, index, gradient)
        else:
            bucket[index] = self._source(index, gradient)
        if sum([self._entries[i].size for i in bucket]) >= BUCKET_BYTES:
            self._sent.update(self._buckets.pop(shard))
            push = Push([], coded=bucket) if self._compressor else Push(list(bucket))
            payload = [bucket[i] for i in push.indices]
            for line in self._lines.of[shard]:
                future = self._sender.submit(_send, line.connection, push, payload)
                self._sending.append((line, future))

    def _finish_sending(self) -> set[int]:
        """Take the connections back from the sending thread. Return what it has sent."""
        if not self._overlap:
            return self._sent
        sending, self._sending = self._sending, []
        for line, future in sending:
            if not (future.done() or self._lines.outlasts(line.server_info, future)):
                line.connection.shut_down()
            future.result()
        self._buckets.clear()
        sent, self._sent = self._sent, set()
        return sent

    def _fetch_state(self) -> None:
        if self._left:
            raise RunFailed(
                "the optimizer's state was on the servers when this worker left the run"
            )
        self._finish_sending()
        self._attach_late()
        replies = self._lines.ask_shards(self._shards, Share(["optimizer"]))
        parts = [tree.decode(_as(Parts, reply).parts["optimizer"], lazy=True) for reply in replies]
        merge_parts(self._context.optimizers, parts)


def _as(kind: type[M], reply: Message) -> M:
    if not isinstance(reply, kind):
        raise ProtocolError(
            f"a server has sent {type(reply).__name__} where {kind.__name__} was due"
        )
    return reply


def _send(connection: Connection, push: Push, payload: list[memoryview]) -> None:
    connection.queue(push, payload)
    with suppress(OSError):  # the next wait for that server meets it again
        connection.drain()
