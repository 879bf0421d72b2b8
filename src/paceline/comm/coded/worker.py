"""A worker's side of the allreduce under a codec. It follows the coordinator from group to group.

What a worker has taken from its leases stays with it until `Apply`. An attempt only reads that, so
after a loss the next group starts over from the same gradients, and none is applied twice.
"""

from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from paceline.codecs.factors import Factors
from paceline.codecs.powersgd import PowerSGD
from paceline.comm.allreduce.buffers import exact_bytes, load_buffers
from paceline.comm.allreduce.reducing import ReducingExchange
from paceline.comm.base import Listener, TrainContext
from paceline.comm.coded.advance import BUCKET_BYTES, Advance
from paceline.comm.coded.courier import Courier
from paceline.comm.coded.factors import SufficientFactors
from paceline.comm.coded.method import Method, Round
from paceline.comm.coded.payloads import Payloads
from paceline.comm.coded.peers import Peers, leanest_algorithm, ring_bytes
from paceline.comm.coded.power import Power
from paceline.comm.coded.sums import SumTerm
from paceline.comm.compression import Compressor
from paceline.coordinator.catchup import ServeCatchup
from paceline.coordinator.messages import Contribution, Grant, Remark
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
from paceline.recovery.catchup.client import CatchupClient
from paceline.recovery.catchup.replay import Replay
from paceline.state.optimizers import scale_


class CodedExchange(ReducingExchange):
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
        self._compressor = Compressor(context, torch.initial_seed())
        self._method = self._choose_method()
        self._members = [rank]
        self._courier: Courier | None = None
        self._round: Round | None = None
        self._advances = False
        self._advance: Advance | None = None  # that waits for this worker's gradients
        self._bandwidth: float | None = None
        # Of the leases that have been taken for the next update:
        self._weight = 0.0
        self._touched: set[int] = set()
        self._sizes: list[int] = []

    def catchup_client(self) -> CatchupClient:
        replay = Replay(self._context, self._choose_method())
        return CatchupClient(replay, self._link, self._secret, self._timeout)

    def open(self) -> None:
        self._context.remote_state.end()
        self._context.replica.conform()
        self._method.open()
        context = self._context
        size = sum([p.nbytes for p in context.replica.parameters if p.requires_grad])
        self._advances = bool(context.overlap and context.codec and context.codec._dense)
        self._advances &= size > 2 * BUCKET_BYTES
        context.gradients.rehome(None, hook_all=self._advances)

    def listener(self, unit: float, weight: float) -> Listener | None:
        if not (advance := self._advance):
            return None
        draft = partial(self._compressor.draft, self._rank, unit / weight)
        return lambda index, gradient: advance.add(index, draft(index, gradient))

    def count_bytes(self, contribution: Contribution) -> None:
        """Takes the lease. The bytes are a guess, which the count of the round replaces."""
        self._end_advance()
        if not (contribution.samples and contribution.finite):
            return
        context, entries = self._context, self._context.replica.layout.entries
        self._require_dense()
        start, workers = perf_counter(), len(self._members)
        self._sizes, size = self._method.take(contribution, workers)
        if not isinstance(self._method, Payloads):  # whose compressor times itself
            self._compressor.spent(perf_counter() - start)
        self._weight += contribution.weight
        self._touched.update(contribution.touched)
        contribution.touched = sorted(self._touched)
        buffers = sum(
            [entries[index].size for index in self._touched if index in context.replica.buffers]
        )
        contribution.sent = contribution.received = size + ring_bytes(buffers, workers)

    def submit(self, contribution: Contribution) -> None:
        exact = exact_bytes(self._context.replica, self._touched_buffers(contribution))
        self._link.send(
            GradientReady(contribution, exact, self._context.gradients.amended, self._sizes)
        )

    def next_grant(self) -> Grant:
        self._end_advance()  # the script may have left its loop
        self._compressor.drop_drafts()
        while not isinstance(message := self._link.receive(), Grant):
            match message:
                case Reduce(early=True):
                    self._start_early(message)
                case Reduce():
                    self._start(message)
                case Apply():
                    self._apply(message)
                case Regroup():
                    self._offer(message)
                case Roster():
                    self._form(message.generation)
                case Publish() if self._wire:
                    self._wire.store.deliver(message.key, message.value)
                case ServeCatchup():
                    self._catchup_source.serve(message)
        if message.span and self._catchup_source.courses:
            self._catchup_source.keep_pace()
        if not message.append:
            self._forget()
        return message

    def close(self) -> None:
        self._method.close()
        self._context.gradients.rehome(None)
        self._context.remote_state.watch()

    def own_state(self) -> dict[str, Any]:
        return self._method.own_state()

    def restore_own(self, state: dict[str, Any]) -> None:
        self._method.restore_own(state)

    def common_state(self) -> dict[str, Any]:
        return self._method.common_state()

    def restore_common(self, state: dict[str, Any]) -> None:
        self._method.restore_common(state)

    def leave(self) -> None:
        self._method.close()
        self._context.gradients.rehome(None)
        self._dismiss_courier()
        self._retire_wire()
        self._catchup_source.leave()
        self._leftovers.join()

    def _choose_method(self) -> Method:
        context, rank = self._context, self._rank
        if isinstance(context.codec, PowerSGD):
            return Power(context, rank, context.codec)
        if isinstance(context.codec, Factors):
            return SufficientFactors(context, rank, self._remark)
        return Payloads(context, rank, self._compressor)

    def _remark(self, text: str) -> None:
        if self._rank == self._members[0]:
            self._link.send(Remark(text))

    def _forget(self) -> None:
        self._context.gradients.reset()
        self._method.forget()
        self._weight, self._touched, self._sizes, self._round = 0.0, set(), [], None

    def _start_early(self, attempt: Reduce) -> None:
        assert self._courier and isinstance(self._method, Payloads)
        self._advance = self._method.advance(attempt.indices)
        self._courier.start_early(attempt, self._advance)
        if self._rank not in attempt.workers:
            self._end_advance()

    def _end_advance(self) -> None:
        advance, self._advance = self._advance, None
        if advance:
            advance.end()

    def _start(self, attempt: Reduce) -> None:
        assert self._courier
        start, replica = perf_counter(), self._context.replica
        parameters = [index for index in attempt.indices if index < replica.buffers.start]
        self._round = self._method.begin(attempt, parameters, len(self._members))
        parts = dict(self._round.parts)
        for index in attempt.indices[len(parameters) :]:
            if replica.layout.entries[index].averaged:
                own = self._rank in attempt.workers and index in self._touched
                value = replica.live(index) if own else None
                parts[index] = SumTerm(
                    replica.committed[index], value, self._weight / attempt.divisor
                )
        self._courier.sums.load(parts)
        self._courier.start(attempt, self._round, sound=attempt.attempt == 1)
        self._round.prepare()
        self._compressor.spent(perf_counter() - start)

    def _apply(self, update: Apply) -> None:
        context, courier = self._context, self._courier
        assert courier and self._round
        sums = courier.sums.tensors
        self._commit_buffers(update, sums)
        if self._catchup_source.courses:
            self._catchup_source.note(self._round.delivery(sums), update.touched)
        start = perf_counter()
        means = self._method.fit_for_step(self._round.finish(sums))
        self._compressor.spent(perf_counter() - start + courier.computed)
        self._method.step(means)
        context.optimizers.schedule(context.optimizers.steps + update.batches)
        self._forget()
        self._judge(courier)

    def _commit_buffers(self, update: Apply, sums: dict[int, Tensor]) -> None:
        replica = self._context.replica
        buffers = load_buffers(replica, update, sums)
        for index, behind in update.partial.items():
            if index in replica.buffers and index not in update.exact and update.divisor:
                scale_(replica.committed[index], update.divisor / behind)
        self.updated_buffers.update(buffers)

    def _judge(self, courier: Courier) -> None:
        self._bandwidth = self._bandwidth or courier.bandwidth
        peers, size = courier.peers, self._context.replica.layout.size
        if self._bandwidth and peers.wire:
            # The two directions run side by side, so the time saved is that of one.
            saved = ring_bytes(size, len(peers.members)) - max(peers.sent, peers.received)
            if remark := self._compressor.judge(2 * size - saved, self._bandwidth):
                self._remark(remark)

    def _offer(self, regroup: Regroup) -> None:
        if self._courier and self._courier.error:
            raise self._courier.error
        self._dismiss_courier()
        if regroup.reconnect:
            self._retire_wire()
        self._members = [worker for (worker,) in regroup.hosts]
        self._link.send(Offer(regroup.generation, None, flat=False, advances=self._advances))

    def _form(self, generation: int) -> None:
        link, members = self._link, self._members
        algorithm = self._algorithm or leanest_algorithm(len(members))
        if self._wire is None and len(members) > 1:
            self._lay_wire(generation, members, link.local_host, algorithm)
        else:
            link.send(Formed(generation))
        self._courier = Courier(
            Peers(self._wire, members, self._rank, algorithm), generation, link.send
        )

    def _dismiss_courier(self) -> None:
        courier, self._courier, self._round = self._courier, None, None
        self._end_advance()
        self._method.regrouped()
        if courier:
            courier.stop()
            self._leftovers.keep(courier.thread)
