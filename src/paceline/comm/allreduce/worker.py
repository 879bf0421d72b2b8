"""A worker's side of the allreduce: it follows the coordinator from group to group."""

from functools import partial

from paceline.comm.allreduce.buffers import exact_bytes
from paceline.comm.allreduce.group import AllreduceGroup
from paceline.comm.allreduce.reducing import ReducingExchange
from paceline.comm.allreduce.replay import DenseSteps
from paceline.comm.base import Listener, TrainContext
from paceline.coordinator.catchup import ServeCatchup
from paceline.coordinator.messages import Contribution, Gone, Grant
from paceline.coordinator.rounds import (
    Apply,
    Formed,
    GradientReady,
    Offer,
    Publish,
    Reduce,
    Regroup,
    Roster,
)
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.net.shared import SharingError
from paceline.recovery.catchup.client import CatchupClient
from paceline.recovery.catchup.replay import Replay


class AllreduceExchange(ReducingExchange):
    def __init__(
        self,
        context: TrainContext,
        link: Link,
        rank: int,
        algorithm: str | None,
        secret: Secret,
        timeout: float,
    ) -> None:
        super().__init__(context, link, rank, algorithm, secret, timeout)
        self._group: AllreduceGroup | None = None
        self._formed = False
        self._weight = 0.0  # behind the held gradient
        self._buffers: list[int] = []  # that go with it

    def catchup_client(self) -> CatchupClient:
        replay = Replay(self._context, DenseSteps(self._context))
        return CatchupClient(replay, self._link, self._secret, self._timeout)

    def open(self) -> None:
        self._context.remote_state.end()
        self._context.replica.conform()

    def listener(self, unit: float, weight: float) -> Listener | None:
        if not (self._group and self._group.overlapping):
            return None
        self._group.weigh(unit, weight)
        return self._group.produced

    def count_bytes(self, contribution: Contribution) -> None:
        super().count_bytes(contribution)
        contribution.received = contribution.sent

    def submit(self, contribution: Contribution) -> None:
        self._require_dense()
        buffers = self._touched_buffers(contribution)
        exact = exact_bytes(self._context.replica, buffers)
        if contribution.samples:
            self._weight += contribution.weight
            self._buffers = [index for index in buffers if index not in exact]
        self._stage()
        self._link.send(GradientReady(contribution, exact, self._context.gradients.amended))

    def next_grant(self) -> Grant:
        while not isinstance(message := self._link.receive(), Grant):
            group = self._group
            match message:
                case Apply():
                    assert group
                    self._apply(group, message)
                case Reduce() if group:
                    group.reduce(message)
                case Gone():
                    self._dissolve()
                case Regroup():
                    self._offer(message)
                case Roster() if group:
                    self._form(group, message)
                case Publish() if self._wire:
                    self._wire.store.deliver(message.key, message.value)
                case ServeCatchup():
                    self._serve(message)
        if self._group:
            self._group.confirm()
        if message.span and self._catchup_source.courses:
            self._catchup_source.keep_pace()
        if not message.append:
            self._forget()
        return message

    @property
    def stays_open(self) -> bool:
        return self._group is not None

    def carry_on(self) -> None:
        assert self._group
        self._group.reclaim_state()

    def close(self) -> None:
        self._dissolve()
        self._context.remote_state.watch()

    def leave(self) -> None:
        self._dissolve(in_step=False)
        self._retire_wire()
        self._catchup_source.leave()
        self._leftovers.join()

    def _apply(self, group: AllreduceGroup, update: Apply) -> None:
        catchup_source, optimizers = self._catchup_source, self._context.optimizers
        record = (
            partial(catchup_source.note, touched=update.touched) if catchup_source.courses else None
        )
        self.updated_buffers.update(group.apply(update, record))
        self._forget()
        optimizers.schedule(optimizers.steps + update.batches)
        if group.broken:  # others may still be reading this worker's gradients
            self._dissolve()

    def _serve(self, request: ServeCatchup) -> None:
        self._context.remote_state.end()
        self._catchup_source.serve(request)
        if self._group:
            self._group.reclaim_state()

    def _forget(self) -> None:
        self._context.gradients.reset()
        self._weight, self._buffers = 0.0, []

    def _stage(self) -> None:
        if self._group and self._formed:
            context = self._context
            buffers = {index: context.replica.live(index) for index in self._buffers}
            context.gradients.stage(buffers, zero_the_rest=True)
            self._group.weigh(context.gradients.unit, self._weight)
            self._group.all_produced()

    def _dissolve(self, in_step: bool = True) -> None:
        group, self._group, self._formed = self._group, None, False
        if group:
            group.dissolve(in_step)
            if group.reducer:
                self._leftovers.keep(group.reducer.thread)

    def _offer(self, regroup: Regroup) -> None:
        self._dissolve()
        if regroup.reconnect:
            self._retire_wire()
        try:
            self._group = AllreduceGroup(self._context, self._link, self._rank, regroup)
        except SharingError as error:
            self._link.send(Offer(regroup.generation, None, False, str(error)))
        else:
            self._link.send(self._group.offer)

    def _form(self, group: AllreduceGroup, roster: Roster) -> None:
        regroup = group.regroup
        connecting = regroup.reconnect and group.host.leads and len(regroup.hosts) > 1
        try:
            group.form(roster)
        except SharingError as error:
            self._link.send(Formed(roster.generation, sharing_failure=str(error)))
            return
        self._formed = True
        self._stage()  # a contribution that was made in the last group counts in this one
        if connecting:
            leaders, devices = [host[0] for host in regroup.hosts], self._context.replica.devices
            where = next(iter(devices)) if regroup.nccl else self._link.local_host
            self._lay_wire(regroup.generation, leaders, where, self._algorithm)
        group.start_reducer(self._wire)
        if not connecting:
            self._link.send(Formed(roster.generation))
