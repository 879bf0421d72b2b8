"""The plain allreduce: through shared memory inside a host, and between the hosts' leaders."""

import os
import threading
import weakref
from concurrent.futures import Future
from functools import partial
from typing import Any

from paceline.comm.allreduce.averaging import PlainAverager
from paceline.comm.allreduce.buffers import Exact, ask_for_exact, exact_bytes
from paceline.comm.allreduce.flat import FlatOptimizer, flat_steppers, slot_count
from paceline.comm.allreduce.generation import AllreduceGroup
from paceline.comm.allreduce.host import Host
from paceline.comm.averaging import Averager
from paceline.comm.base import Listener, TrainContext, step_whole
from paceline.comm.catchup.client import CatchupClient
from paceline.comm.catchup.replay import Delivery, Replay
from paceline.comm.group import GroupExchange, report_reduced
from paceline.coordinator.catchup import ServeCatchup
from paceline.coordinator.exchange_time import SMALL_BYTES, fits_header
from paceline.coordinator.messages import Contribution, Grant, Message
from paceline.coordinator.rounds import (
    Apply,
    Formed,
    GradientReady,
    Offer,
    Reduce,
    Reduced,
    Regroup,
    Roster,
)
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.net.shared import SharingError


class AllreduceExchange(GroupExchange):
    def __init__(
        self, context: TrainContext, link: Link, rank: int, secret: Secret, timeout: float
    ) -> None:
        super().__init__(context, link, rank, secret, timeout)
        self._group: AllreduceGroup | None = None
        self._rested: AllreduceGroup | None = None  # between passes
        unshare = weakref.WeakMethod(self._unshare_weights)
        os.register_at_fork(before=lambda: (method := unshare()) and method())
        self._thread = threading.current_thread()
        self._formed = False
        self._weight = 0.0  # behind the held gradient
        self._buffers: list[int] = []  # that go with it
        self._exact: Exact | None = None
        # Of a window's round:
        self._attempt = Reduce(0, [], [], 1.0, False)
        self._sum: Future[None] | None = None
        self._packs = self._overlaps = False

    def catchup_client(self) -> CatchupClient:
        replay = Replay(self._context, DenseSteps(self._context))
        return CatchupClient(replay, self._link, self._secret, self._timeout)

    def open(self) -> None:
        if not self._rested:
            self._context.remote_state.end()
        self._context.replica.conform()

    def listener(self, unit: float, weight: float) -> Listener | None:
        if not (self._group and self._group.overlapping and self._overlaps):
            return None
        self._group.weigh(unit, weight)
        return self._group.produced

    def averager(self) -> Averager:
        def group() -> AllreduceGroup:
            assert self._group
            return self._group

        def is_small(attempt: Reduce) -> bool:
            if len(self._regroup.hosts) > 1:
                return self._is_small(group(), attempt)
            return group().size_of(attempt.indices) <= SMALL_BYTES // 4

        self._route(self.protocol.root)
        return PlainAverager(self._context, self.protocol, group, is_small)

    def read_ahead(self) -> None:
        replica = self._context.replica
        self._exact = ask_for_exact(replica, replica.buffers) if replica.buffers else None

    def count_bytes(self, contribution: Contribution) -> None:
        super().count_bytes(contribution)
        contribution.received = contribution.sent

    def submit(self, contribution: Contribution) -> None:
        self._require_dense()
        buffers = self._touched_buffers(contribution)
        read, self._exact = self._exact or partial(exact_bytes, self._context.replica), None
        exact = read(buffers) if buffers else {}
        if contribution.samples:
            self._weight += contribution.weight
            self._buffers = [index for index in buffers if index not in exact]
        self._stage()
        self.protocol.submit(GradientReady(contribution, exact, self._context.gradients.amended))

    def next_grant(self) -> Grant:
        grant = super().next_grant()
        if self._group:
            self._group.confirm()
        return grant

    @property
    def stays_open(self) -> bool:
        return self._group is not None

    def carry_on(self) -> None:
        assert self._group
        self._group.reclaim_state()

    def close(self) -> None:
        rested = self._group if self._formed and not self.protocol.gone else None
        if rested:
            self._group = None
            rested.rest()
        self.dissolve()
        self._rested = rested
        if not rested:
            self._context.remote_state.watch()

    def leave(self) -> None:
        self.dissolve(in_step=False)
        super().leave()

    def offer(self, regroup: Regroup) -> None:
        rested, self._rested = self._rested, None
        self.dissolve()
        context, link, gone = self._context, self._link, self.protocol.overhear
        try:
            self._group = AllreduceGroup(context, link, self._rank, regroup, gone, rested)
        except SharingError as error:
            link.send(Offer(regroup.generation, None, False, str(error)))
        else:
            self._group.offer.endpoints = self._endpoints(regroup)
            link.send(self._group.offer)

    def form(self, roster: Roster) -> None:
        if not (group := self._group):
            return
        try:
            group.form(roster)
        except SharingError as error:
            self._link.send(Formed(roster.generation, sharing_failure=str(error)))
            return
        self._formed = True
        self._sole_host = group.host if len(group.regroup.hosts) == 1 else None
        self._stage()  # a contribution that was made in the last group counts in this one
        self._connect(roster)
        group.start_reducer(self._tensors, self._algorithm, self._nccl)

    def reduce(self, attempt: Reduce) -> None:
        if group := self._group:
            self._route(attempt.root)
            future: Future[Any] = group.reduce(attempt)
            report_reduced(future, Reduced(group.regroup.generation, attempt.attempt), self._tell)

    def apply(self, update: Apply, led: bool) -> None:
        group, source = self._group, self._catchup_source
        assert group
        record = partial(source.note, touched=update.touched) if source.courses else None
        self.updated_buffers.update(group.apply(update, led, record))
        self._applied(update)
        if group.broken:  # others may still be reading this worker's gradients
            self.dissolve()

    def dissolve(self, in_step: bool = True) -> None:
        group, self._group, self._rested = self._group or self._rested, None, None
        self._formed, self._sum, self._sole_host = False, None, None
        super().dissolve()
        if group:
            group.dissolve(in_step)

    def hear(self, message: Message) -> None:
        if isinstance(message, ServeCatchup):
            self._context.remote_state.end()
            super().hear(message)
            if self._group:
                self._group.reclaim_state()
        else:
            super().hear(message)

    def begin_round(self, attempt: Reduce, overlap: bool) -> None:
        group = self._group
        assert group
        self._route(attempt.root)
        self._attempt, self._sum = attempt, None
        self._packs, self._overlaps = self._is_small(group, attempt), overlap
        if group.reducer and not self._packs:
            self._sum = group.reduce(attempt)

    def before_headers(self) -> Future[None] | None:
        assert self._group
        self._group.all_produced()
        return self._sum if self._group.confirms else None

    def payload(self) -> bytes:
        assert self._group
        return self._group.pack(self._attempt) if self._packs and self._weight else b""

    def after_headers(
        self, attempt: Reduce, payloads: list[bytes]
    ) -> tuple[Future[None] | None, float | None]:
        assert self._group
        if self._packs:
            self._group.sum_packed(self._attempt, payloads)
        divisor = self._attempt.divisor if self._group.reducer else None
        return None if self._group.confirms else self._sum, divisor

    def _is_small(self, group: AllreduceGroup, attempt: Reduce) -> bool:
        """Whether each worker's gradient is to go with its header."""
        hosts = self._regroup.hosts
        if self._algorithm or group.has_nccl or not 1 < len(hosts) == self._headers.size:
            return False
        size, relayed = group.size_of(attempt.indices), self._tensors.root is not None
        return fits_header(size, self._tensors.size, relayed, attempt.crossing)

    def _unshare_weights(self) -> None:
        """A process that the script forks between passes must have a copy of the weights."""
        if self._rested and threading.current_thread() is self._thread:
            self._context.replica.unhouse()

    def _tell(self, answer: Message) -> None:
        """Only a leader's attempt ends with the whole sum."""
        leads = any(host[0] == self._rank for host in self._regroup.hosts)
        if leads or (isinstance(answer, Reduced) and answer.failure):
            self._link.send(answer)

    def forget(self) -> None:
        super().forget()
        self._weight, self._buffers = 0.0, []

    def _stage(self) -> None:
        if self._group and self._formed and not self._regroup.spmd:
            context = self._context
            buffers = {index: context.replica.live(index) for index in self._buffers}
            context.gradients.stage(buffers, zero_the_rest=True)
            self._group.weigh(context.gradients.unit, self._weight)
            self._group.all_produced()


class DenseSteps:
    """A group's way of stepping may change whenever it forms, so each delivery names its own."""

    def __init__(self, context: TrainContext) -> None:
        self._context = context
        self._flat: FlatOptimizer | None = None

    def repeat(self, delivery: Delivery) -> None:
        context, replica = self._context, self._context.replica
        if "chunks" in delivery:
            self._flat = self._flat or self._flatten()
            self._flat.repeat(delivery["touched"], delivery["chunks"])
            replica.mirror()
            return
        self.close()
        means = {
            index: replica.layout.entries[index].conform(mean.to(replica.parameters[index].device))
            for index, mean in delivery["means"].items()
        }
        step_whole(context, means)

    def close(self) -> None:
        flat, self._flat = self._flat, None
        if flat:
            flat.export()
            self._context.replica.unhouse()

    def _flatten(self) -> FlatOptimizer:
        context = self._context
        if not (steppers := flat_steppers(context)):
            raise ValueError("its device or optimizer cannot step as the others' do")
        host = Host(0, [0], context.replica.layout, slot_count(context, steppers))
        flat = FlatOptimizer(context, host, steppers)
        for member in context.optimizers.members:
            member.state.clear()
        return flat
