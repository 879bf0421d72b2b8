"""The allreduce under a codec.

What a worker has taken from its leases stays with it until `Apply`. An attempt only reads that, so
after a loss the next group starts over from the same gradients, and none is applied twice.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from paceline.codecs.collective import Factors, PowerSGD
from paceline.comm.allreduce.buffers import exact_bytes, load_buffers
from paceline.comm.averaging import Averager, Part, Terms
from paceline.comm.base import Listener, TrainContext
from paceline.comm.catchup.client import CatchupClient
from paceline.comm.catchup.replay import Replay
from paceline.comm.coded.advance import Advance
from paceline.comm.coded.averaging import CodedAverager
from paceline.comm.coded.factors import SufficientFactors
from paceline.comm.coded.method import Method, Round
from paceline.comm.coded.payloads import Payloads
from paceline.comm.coded.peers import Peers, Sums, SumTerm
from paceline.comm.coded.power import Power
from paceline.comm.compression import Compressor
from paceline.comm.group import GroupExchange, report_reduced
from paceline.coordinator.exchange_time import CODED_BUCKET_BYTES, ring_bytes
from paceline.coordinator.messages import Contribution, Grant, Remark
from paceline.coordinator.rounds import (
    Apply,
    GradientReady,
    Offer,
    Reduce,
    Reduced,
    Regroup,
    Roster,
)
from paceline.net.link import Link
from paceline.net.peer_state import LinkFailed
from paceline.net.secret import Secret
from paceline.state.optimizers import scale_


class CodedExchange(GroupExchange):
    def __init__(
        self, context: TrainContext, link: Link, rank: int, secret: Secret, timeout: float
    ) -> None:
        super().__init__(context, link, rank, secret, timeout)
        self.compressor = Compressor(context, torch.initial_seed())
        self._method = self._choose_method()
        self._members = [rank]
        self._peers = Peers(self._tensors, [rank], rank, None)
        self._sums = Sums()
        self._counted = False  # the peers' counts are those of the last update
        self._computed = 0.0  # seconds of the last attempt that were not spent waiting
        self._error: Exception | None = None  # of an attempt, that was not the network's
        self._round: Round | None = None
        self._travelling: Future[Any] | None = None  # the latest attempt
        # In a window. All workers come to the same values.
        self._expected = Reduce(0, [], [], 1.0, False)
        self._last_sizes: list[list[int]] = []
        self._foreseen = False  # the last round was as expected
        self._started: Future[Any] | None = None  # the expected attempt
        self._advances = False
        self._advance: Advance | None = None  # that waits for this worker's gradients
        self._ahead: Future[None] | None = None  # its transfer, until an attempt follows that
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
        self._advances = bool(context.overlap and context.codec and context.codec._dense)
        self._advances &= context.replica.trained_bytes > 2 * CODED_BUCKET_BYTES
        context.gradients.rehome(None, hook_all=self._advances)

    def listener(self, unit: float, weight: float) -> Listener | None:
        if not (advance := self._advance):
            return None
        draft = partial(self.compressor.draft, self._rank, unit / weight)
        return lambda index, gradient: advance.add(index, draft(index, gradient))

    def count_bytes(self, contribution: Contribution) -> None:
        """Takes the lease. The bytes are a guess, which the count of the round replaces."""
        self.end_advance()
        if not (contribution.samples and contribution.finite):
            return
        context, entries = self._context, self._context.replica.layout.entries
        self._require_dense()
        start, workers = perf_counter(), len(self._members)
        self._sizes, size = self._method.take(contribution, workers)
        if not isinstance(self._method, Payloads):  # whose compressor times itself
            self.compressor.spent(perf_counter() - start)
        self._weight += contribution.weight
        self._touched.update(contribution.touched)
        contribution.touched = sorted(self._touched)
        buffers = sum(
            [entries[index].size for index in self._touched if index in context.replica.buffers]
        )
        contribution.sent = contribution.received = size + ring_bytes(buffers, workers)

    def averager(self) -> Averager:
        return CodedAverager(self._context, self, self._advances)

    def take_terms(
        self, terms: Terms, part: Part, rows: int, share: float, scale: float
    ) -> list[int]:
        """In an SPMD window, in place of a lease. Returns the sizes of the payloads."""
        gradients, buffers = self._context.gradients, self._context.replica.buffers
        if not self._weight:
            gradients.held = {index: term for index, term in terms.items() if index not in buffers}
            gradients.unit = unit = part.unit / scale
            made = Contribution(self._rank, rows, part.weight, unit, part.indices, {}, share=share)
            self.count_bytes(made)
        self._touched.update(terms)
        return self._sizes

    def means(self, indices: list[int]) -> Terms:
        """Of the attempt that has succeeded. Their memory will be used again."""
        assert self._round
        sums, buffers = self._sums.tensors, self._context.replica.buffers
        self._counted = True
        return self._round.finish(sums) | {i: sums[i] for i in indices if i in buffers}

    @property
    def on_nccl(self) -> bool:
        return self._regroup.nccl

    def submit(self, contribution: Contribution) -> None:
        exact = exact_bytes(self._context.replica, self._touched_buffers(contribution))
        amended = self._context.gradients.amended
        self.protocol.submit(GradientReady(contribution, exact, amended, self._sizes))

    def next_grant(self) -> Grant:
        self.compressor.drop_drafts()
        return super().next_grant()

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
        self.end_advance()
        super().leave()

    def offer(self, regroup: Regroup) -> None:
        if self._error:
            raise self._error
        self.dissolve()
        self._members = [worker for (worker,) in regroup.hosts]
        offer = Offer(regroup.generation, None, False, advances=self._advances)
        offer.endpoints = self._endpoints(regroup)
        self._link.send(offer)

    def form(self, roster: Roster) -> None:
        self._connect(roster)
        self._peers = Peers(self._tensors, self._members, self._rank, self._algorithm)
        self._counted, self._foreseen, self._last_sizes = False, False, []

    def dissolve(self) -> None:
        self._round = self._ahead = None
        self.end_advance()
        self._method.regrouped()
        super().dissolve()

    def reduce(self, attempt: Reduce) -> None:
        answer = Reduced(self._regroup.generation, attempt.attempt)
        report_reduced(self.start(attempt), answer, self._link.send)

    def apply(self, update: Apply, led: bool) -> None:
        assert self._round
        sums = self._sums.tensors
        self._commit_buffers(update, sums)
        if self._catchup_source.courses:
            self._catchup_source.note(self._round.delivery(sums), update.touched)
        start = perf_counter()
        means = self._method.fit_for_step(self._round.finish(sums))
        self.compressor.spent(perf_counter() - start + self._computed)
        self._method.step(means)
        self._applied(update)
        self._counted = True
        self._judge()

    def begin_round(self, attempt: Reduce, overlap: bool) -> None:
        self._expected = replace(attempt, early=False, sizes=self._last_sizes)
        if overlap and len(self._members) > 1:
            self._begin_advance(attempt.indices)

    def before_headers(self) -> Future[Any] | None:
        """If the last round went as expected, this one's payloads do not wait for the headers."""
        self.end_advance()
        foreseeable = self._foreseen and len(self._last_sizes) == len(self._expected.workers)
        self._started = self.start(self._expected) if foreseeable else None
        return None if len(self._members) == 2 else self._started

    def after_headers(
        self, attempt: Reduce, payloads: list[bytes]
    ) -> tuple[Future[Any] | None, float]:
        expected, method, workers = self._expected, self._method, len(self._members)
        alike = replace(attempt, sizes=expected.sizes) == expected
        self._foreseen = alike and method.same_course(attempt, expected, workers)
        self._last_sizes = attempt.sizes
        if not (self._started and self._foreseen):
            return self.start(attempt), attempt.divisor
        return self._started if workers == 2 else None, attempt.divisor

    def traffic(self) -> tuple[int, int]:
        return self._peers.traffic

    def _choose_method(self) -> Method:
        context, rank = self._context, self._rank
        if isinstance(context.codec, PowerSGD):
            return Power(context, rank, context.codec)
        if isinstance(context.codec, Factors):
            return SufficientFactors(context, rank, self._remark)
        return Payloads(context, rank, self.compressor)

    def _remark(self, text: str) -> None:
        if self._rank == self._members[0]:
            self._link.send(Remark(text))

    def forget(self) -> None:
        super().forget()
        self._method.forget()
        self._weight, self._touched, self._sizes, self._round = 0.0, set(), [], None

    def send_ahead(self, index: int, gradient: Tensor) -> None:
        """In an SPMD window, during backward."""
        advance = self._advance or self._begin_advance(range(self._context.replica.buffers.start))
        advance.add(index, self.compressor.draft(self._rank, 1.0, index, gradient))

    def end_advance(self) -> bool:
        """Returns whether one has begun in this group that no attempt has followed."""
        advance, self._advance = self._advance, None
        if advance:
            advance.end()
        return self._ahead is not None

    def follow_advance(self) -> Future[None]:
        """Another worker has sent payloads ahead, which this one must take."""
        if not self._ahead:
            self._begin_advance(())
        self.end_advance()
        assert self._ahead
        return self._ahead

    def give_up_advance(self) -> Future[None]:
        ahead, self._ahead = self.follow_advance(), None
        self._method.regrouped()
        return ahead

    def _begin_advance(self, indices: Iterable[int]) -> Advance:
        assert isinstance(self._method, Payloads)
        self._advance = advance = self._method.advance(indices)
        self._ahead = self._tensors.submit(partial(self._travel_ahead, self._peers, advance))
        return advance

    def start(self, attempt: Reduce) -> Future[tuple[int, int] | None]:
        self._route(attempt.root)
        self._ahead = None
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
        if self._travelling and not self._travelling.done():  # it is of no use, but has that memory
            self._sums = Sums()
        self._sums.load(parts)
        travel = partial(self._travel, self._peers, self._sums, self._round, attempt)
        self._travelling = future = self._tensors.submit(travel)
        self._round.prepare()
        self.compressor.spent(perf_counter() - start)
        return future

    def _travel_ahead(self, peers: Peers, advance: Advance) -> None:
        """Its bytes count with the next round that is summed. If it fails, so will that."""
        if self._counted:
            peers.restart_counts()
        self._counted = False
        advance.travel(peers)

    def _travel(
        self, peers: Peers, sums: Sums, round_: Round, attempt: Reduce
    ) -> tuple[int, int] | None:
        """On the communicator's thread."""
        peers.crossing = attempt.crossing
        if probes := attempt.attempt == 1:
            self._bandwidth = peers.probe()
        if self._counted or probes:
            peers.restart_counts()
        self._counted = False
        start = perf_counter() - peers.waited
        try:
            sums.travel(peers)
            round_.travel(peers, sums.tensors)
        except Exception as error:  # the worker raises it when the failure makes it regroup
            self._error = None if isinstance(error, LinkFailed) else error
            raise
        self._computed = perf_counter() - start - peers.waited
        return peers.traffic

    def _commit_buffers(self, update: Apply, sums: dict[int, Tensor]) -> None:
        replica = self._context.replica
        buffers = load_buffers(replica, update, sums)
        for index, behind in update.partial.items():
            if index in replica.buffers and index not in update.exact and update.divisor:
                scale_(replica.committed[index], update.divisor / behind)
        self.updated_buffers.update(buffers)

    def _judge(self) -> None:
        size, workers = self._context.replica.layout.size, len(self._members)
        if self._bandwidth and workers > 1:
            # The two directions run side by side, so the time saved is that of one.
            saved = ring_bytes(size, workers) - max(self._peers.traffic)
            if remark := self.compressor.judge(2 * size - saved, self._bandwidth):
                self._remark(remark)
