"""The exchange of a worker that is a group. To the coordinator it is a host in an allreduce."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
import torch

from paceline.comm.allreduce.buffers import exact_bytes
from paceline.comm.base import TrainContext
from paceline.comm.group import GroupExchange
from paceline.coordinator.messages import Contribution, Grant, Message
from paceline.coordinator.rounds import (
    Apply,
    GradientReady,
    Offer,
    Proposal,
    Reduce,
    Regroup,
    Roster,
    Stages,
)
from paceline.errors import PacelineError, UsageError
from paceline.net.link import Link
from paceline.net.secret import Secret
from paceline.parallel.base import LEAD, Arrangement
from paceline.parallel.exchange.borrowing import Lender
from paceline.parallel.exchange.gradients import GroupGradients
from paceline.parallel.exchange.holders import GroupHolders
from paceline.parallel.exchange.lead import Lead
from paceline.parallel.exchange.spread import SpreadState
from paceline.parallel.task import PieceTask
from paceline.state import randomness
from paceline.state.absent import is_absent
from paceline.state.fingerprint import Fingerprint
from paceline.state.layout import from_bytes

_TIMELINE_GAP = 30.0  # seconds
_FIRST_TIMELINE = 3  # the first runs are cold


class SplitExchange(GroupExchange):
    """The model stays as it is until there is a batch to arrange it by.

    An ordinary model is gathered whenever the script may look at it. One with a lender never is.
    """

    held: SpreadState

    def __init__(
        self,
        context: TrainContext,
        link: Link,
        rank: int,
        secret: Secret,
        timeout: float,
        lead: Lead,
    ) -> None:
        super().__init__(context, link, rank, secret, timeout)
        assert isinstance(context.gradients, GroupGradients)
        self.lead = lead
        self.has_written = False  # the model, to a buffer or an attribute as it computed
        self.on_placed: Callable[[GroupHolders], None] = lambda holders: None
        self._gradients = context.gradients
        self._gradients.note = lead.note
        self._member = lead.member
        self._member.modes.attributes.fetch = partial(self._fetch_attributes, whole=False)
        self._arranged = False
        self._whole = True  # the script's model has all its weights
        self._mirrored: set[torch.Tensor] = set()
        self._fixed: dict[str, list[object]] = {}  # samples of the weights that are not stepped
        self._weight = 0.0  # behind the held gradient
        self._buffers: list[int] = []  # that go with it
        self._in_place = False  # it is summed so, which saves a copy but allows no second attempt
        self._spent = False  # by such a sum
        self._attempts = 0  # of windows. They count down, so that none is taken for a led one
        self._runs = 0
        self._timeline_at = 0.0
        self._headroom = 0.0  # of the fullest process, if the last piece has measured it
        self._lender = lender = (
            context.replica.lender if isinstance(context.replica.lender, Lender) else None
        )
        self._in_flight = False  # micro-batches, of a runner that steps by itself
        self._paused = False
        self.held = SpreadState(context, lead, self._settle, self.fetch_committed)
        if lender:
            lender.available = lambda: not lead.busy

    def open(self) -> None:
        """The script, or a barrier, may have changed anything."""
        self._context.replica.conform()
        if self._lender:
            self._lender.recall()
        if self._arranged:
            self._hand_out()
        elif not self.held.lent:
            self._context.remote_state.end()

    def arrange(self, call: PieceTask) -> None:
        if not self._arranged:
            member = self._member
            member.task = call
            try:
                self._propose(self.lead.order("arrange", member.modes.news(), _seed()))
            finally:
                member.task = None

    def backward(self, call: PieceTask, steps: int) -> None:
        member, lead = self._member, self.lead
        self._gradients.require_none()
        self.arrange(call)
        member.task, call.surrounding = call, self._around_loss
        try:
            self._shed()
            call.mirrored = self._mirrored
            call.refuse_mirrored_inputs()
            self._runs, start = self._runs + 1, perf_counter()
            timed = self._runs >= _FIRST_TIMELINE and start >= self._timeline_at
            lead.order("run", member.modes.news(), _seed(), timed)
        finally:
            member.task = None
        self._fixed = self._sample_fixed()
        reports = lead.reports()
        computed = sum([report["computed"] for report in reports]) / len(reports)
        self._context.clocks.stalled += perf_counter() - start - computed
        member.modes.merge_buffers([report["buffers"] for report in reports])
        member.modes.attributes.merge([report["attributes"] for report in reports])
        touched = {index for report in reports for index in report["touched"]}
        self._gradients.produced(touched, all(report["finite"] for report in reports), call.unit)
        call.written = {number for report in reports for number in report["buffers"]}
        self.has_written |= any(report["buffers"] or report["attributes"] for report in reports)
        self._headroom = min([report["headroom"] for report in reports])
        if member.runner.steps:
            self._in_flight = True
            self.held.lend()
        if timed:
            self._timeline_at = start + _TIMELINE_GAP
            actions = [report["actions"] for report in reports]
            self._link.send(Stages(steps, perf_counter() - start, actions))

    def headroom(self, due: bool) -> float:
        return self._headroom

    def count_bytes(self, contribution: Contribution) -> None:
        if len(self._regroup.hosts) > 1:
            super().count_bytes(contribution)
            contribution.received = contribution.sent

    def submit(self, contribution: Contribution) -> None:
        buffers = self._touched_buffers(contribution)
        exact = exact_bytes(self._context.replica, buffers)
        if contribution.samples:
            self._weight += contribution.weight
            self._buffers = [index for index in buffers if index not in exact]
        self.protocol.submit(GradientReady(contribution, exact, False))

    def next_grant(self) -> Grant:
        grant = super().next_grant()
        self._paused = grant.pause
        if grant.span:  # one of local data has no size, and could not be computed again
            self._in_place = bool(self._lender and grant.span.size)
        return grant

    def offer(self, regroup: Regroup) -> None:
        self._regroup, endpoints = regroup, self.lead.endpoints
        offer = Offer(regroup.generation, None, True, lasting=True, endpoints=endpoints)
        offer.spent = self._spent
        self._link.send(offer)

    def form(self, roster: Roster) -> None:
        self.lead.order("regroup", msgspec.msgpack.encode(roster))
        self._headers = self._member.lane.headers

    def reduce(self, attempt: Reduce) -> None:
        weight = self._weight if self._rank in attempt.workers else 0.0
        self._spent = self._in_place and bool(weight)
        terms = attempt.indices, attempt.divisor, weight, self._buffers
        self.lead.order("reduce", attempt.attempt, *terms, self._spent)

    def after_headers(
        self, attempt: Reduce, payloads: list[bytes]
    ) -> tuple[Future[None] | None, float | None]:
        if len(self._regroup.hosts) == 1:
            return None, None
        self._attempts = attempt.attempt = self._attempts - 1
        future = self.lead.expect(attempt.attempt)
        self.reduce(attempt)
        return future, attempt.divisor

    def hear(self, message: Message) -> None:
        if not isinstance(message, Proposal):
            super().hear(message)
        elif not self._arranged:  # or else it is stale, as it is repeated for each joiner
            self._adopt(message.arrangement)

    def fetch_committed(self) -> None:
        """The model then stays whole until the group next computes, or its weights can be lent."""
        if self._lender:
            self._lender.edits()  # which their holders now get
        if not self._whole:
            self._pass_on_edits()
            self._in_flight = False
            self.lead.order("flush" if self._lender else "gather_weights")
            self._fetch_attributes(whole=True)
            self._whole, self._fixed = True, self._sample_fixed()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """The model, while the script has no turn."""
        was_whole = self._whole
        self.fetch_committed()
        with self._lender.undone() if self._lender else nullcontext():
            yield
        if not was_whole:
            self._shed()

    @property
    def stays_open(self) -> bool:
        return True

    def carry_on(self) -> None:
        self._paused = False
        if self._arranged:
            self.held.lend()
        elif not self.held.lent:
            self._context.remote_state.end()

    def close(self) -> None:
        self._paused = False
        self.fetch_committed()
        if not (self._arranged or self.held.lent):
            self._context.remote_state.watch()

    def keep_state(self) -> None:
        if not self._lender:  # or its holders outlast the run
            self.held.retire()

    def leave(self) -> None:
        """The script may use a model that is whole nowhere for as long as it runs."""
        if self._paused and not self._lender:  # the run was stopped, and the script may save it
            with suppress(PacelineError):
                self.fetch_committed()
        if (
            self._lender
            and self._arranged
            and not (self._link.dismissed and self._link.dismissed.set_aside)
        ):
            self.lead.outlast_run()
        else:
            self.lead.close()

    def _propose(self, arrangement: Arrangement) -> None:
        link = self._link
        link.send(Proposal(msgspec.msgpack.encode(arrangement), arrangement.summary))
        self._adopt(link.expect(Proposal).arrangement)

    def _adopt(self, arrangement: bytes) -> None:
        if lender := self._lender:
            lender.edits()  # which are then pending
            self.lead.order("adopt", arrangement, lender.origin.seed, list(lender.pending))
        else:
            self.lead.order("adopt", arrangement)
        self._arranged, share = True, self._member.share
        self.held.holders = holders = GroupHolders(share, self._ask)
        self._context.replica.frozen.of_absent = holders.digests
        if lender:
            lender.hand_over(holders)
        self._mirrored = {
            share.tensors[name]
            for name, holding in share.holdings.items()
            if holding.mirrored and holding.members[0] == LEAD and holding.members[1:]
        }
        self._hand_out()
        self.on_placed(holders)

    def _hand_out(self) -> None:
        wholes = self._member.share.wholes
        self.lead.order("scatter_weights", [n for n in wholes if not is_absent(wholes[n])])
        self._fixed = self._sample_fixed()
        self.held.hand_out()

    def _ask(self, requests: dict[int, list[Any]]) -> list[Any]:
        self._flush()
        return self.lead.ask(requests)

    def _settle(self) -> None:
        if self._lender:
            self._lender.edits()
        self._pass_on_edits()
        self._flush()

    def _flush(self) -> None:
        if self._in_flight:
            self._in_flight = False
            self.lead.order("flush")

    def _fetch_attributes(self, whole: bool) -> None:
        if wanted := self._member.modes.attributes.wanted(whole):
            self.lead.order("gather_attributes", *wanted)

    @contextmanager
    def _around_loss(self) -> Iterator[None]:
        with self._member.station.autocast(), self._member.modes.attributes.in_loss():
            yield

    def _shed(self) -> None:
        edited = self._lender.recall() if self._lender else []
        if stepped := [name for name in edited if name in self._member.share.indices]:
            raise UsageError(
                f"the script changed {stepped[0]} in the middle of an epoch, where other workers "
                "would not see it. Edit weights between epochs."
            )
        self._pass_on_edits()
        if self._whole:
            self._whole = False
            self._member.share.shed()
            self._fixed = self._sample_fixed()

    def _pass_on_edits(self) -> None:
        """Weights that no optimizer steps are the script's to change at any time."""
        before, self._fixed = self._fixed, self._sample_fixed()
        if self._fixed != before:
            self.lead.order("scatter_weights", list(self._fixed))

    def _sample_fixed(self) -> dict[str, list[object]]:
        """Of those that are here, and that some other tensor stands for."""
        share = self._member.share
        return {
            name: _sample(parameter.data)
            for name, parameter in self._context.replica.fixed.items()
            if not is_absent(parameter)
            and (share.holdings[name].members != (LEAD,) or share.tensors[name] is not parameter)
        }

    def apply(self, update: Apply, led: bool) -> None:
        context, reduced = self._context, update.divisor is not None
        weight = sum([term.weight for term in update.terms]) or 1.0
        for index in filter(context.replica.buffers.__contains__, update.touched):
            committed = context.replica.committed[index]
            if index in update.exact:
                committed.copy_(from_bytes(update.exact[index], committed.dtype, committed.shape))
            elif update.divisor is None:
                committed.copy_(context.replica.live(index))
            else:
                total = self._member.lane.totals[context.replica.layout.entries[index].name]
                committed.copy_(total).mul_(update.divisor / update.partial.get(index, weight))
            self.updated_buffers.add(index)
        if self._arranged and not self._member.runner.steps:
            factor = update.terms[0].factor if update.divisor is None else update.divisor / weight
            self._shed()
            streams, seed = context.optimizers.streams, None
            if streams and not context.optimizers.stock:  # the same in every group
                seed = randomness.seed_of(streams.run, context.optimizers.steps)
            settings = self._member.modes.settings()
            self.lead.order("step", settings, update.touched, factor, reduced, seed)
            # A copy that the script has fetched is now old.
            self.held.lend()
        self._applied(update)

    def forget(self) -> None:
        super().forget()
        self._weight, self._buffers, self._spent = 0.0, [], False


def _sample(tensor: torch.Tensor) -> list[object]:
    dense = tensor.contiguous() if 0 in tensor.stride() else tensor
    return Fingerprint([dense]).take()


def _seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
