"""An SPMD window in which the workers may stop sharing gradients, and average their weights.

It begins like any other. At a backward pass's sync point the chooser may give a plan, and the
workers are *apart* from then on:

    1. A backward pass meets nobody. `run.mean` and `run.gather` still do.
    2. After each batch a worker sends a fragment, and merges the means that are due.
    3. Every `delay` batches it begins a sync point with its accounts of those batches, and reads
       the one before. So all commit, change their plan or end after the same batch.
    4. At the end they exchange all that is left, and so have the same weights again.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import NamedTuple

import msgspec
from torch import Tensor

from paceline.comm.averaging import Part, Terms
from paceline.comm.background.exchange import BackgroundExchange
from paceline.comm.background.transfers import FragmentQueue, GroupLinks
from paceline.comm.background.weights import CommonWeights
from paceline.comm.protocol import Steps
from paceline.coordinator.messages import Grant, Span
from paceline.coordinator.rounds import GradientReady, RoundHeader
from paceline.optim.rates import matched_rate
from paceline.state.optimizers import scale_all_
from paceline.strategies.background import AveragingPlan, Timings
from paceline.worker.data.feed import Feed, LocalFeed
from paceline.worker.spmd.batch import Batch
from paceline.worker.spmd.choosing import Choosing
from paceline.worker.spmd.notes import Note
from paceline.worker.spmd.optimizer_state import share_optimizer_state
from paceline.worker.spmd.progress import BackgroundNote, BatchAccount, batches_of, progress_of
from paceline.worker.spmd.sync_points import CollectiveData, Meeting
from paceline.worker.spmd.window import WorkerWindow, account_of
from paceline.worker.worker import Worker


class _Parted(NamedTuple):
    weights: CommonWeights
    transfers: FragmentQueue


class BackgroundWindow(WorkerWindow):
    _exchange: BackgroundExchange
    _plan: AveragingPlan

    def __init__(self, worker: Worker, exchange: BackgroundExchange, feed: Feed) -> None:
        super().__init__(worker, exchange, feed)
        self.sync.parts_at = self._parts_at
        self._parted: _Parted | None = None
        self._progress = BackgroundNote()  # so far, for the next sync point that has accounts
        self._uncommitted: deque[tuple[dict[int, Span], bool]] = deque()  # and whether it has run
        self._open: Steps[Meeting] | None = None  # a sync point that is on its way
        self._met: Meeting | None = None  # and its result, until that is due
        self._batches = self._meets_after = 0
        self._base: CommonWeights | None = None  # from the window's start, until they may part
        self._at_break: Terms = {}  # the weights, which the script may then edit
        self._woken: set[int] = set()  # as in `BackgroundNote`
        replica = worker.context.replica
        # A script may unfreeze a parameter only for a part of each body.
        self._dormant = replica.dormant() - set(exchange.outer.indices)
        self._indices = [i for i in range(len(replica.parameters)) if i not in self._dormant]
        self._choosing = Choosing(worker, exchange, self._indices)

    def open(self) -> None:
        exchange = self._exchange
        if isinstance(self._feed, LocalFeed):
            self._choosing.require_exact(
                "local=True, under which workers may run out of data at different times"
            )
        if exchange.is_far or not exchange.chooser.measures:
            exchange.prepare()
        probed = exchange.chooser.measures and self._agree_on_start()
        # Until its first backward pass the body may set weights from this worker's rows.
        if len(self.members) > 1 and (probed or exchange.apart or exchange.chooser.plan):
            self._base = self._common_weights()

    def _agree_on_start(self) -> bool:
        """Any worker may be new, so all agree on what needs doing. True if they time the links."""
        exchange, choosing = self._exchange, self._choosing
        known = exchange.chooser.links() if exchange.timed.issuperset(self.members) else None
        meeting = self._meet_now(BackgroundNote(known, exchange.apart, untimed=not exchange.timed))
        told = progress_of(meeting)
        exchange.apart = any(each.apart for each in told)
        if untimed := any(each.untimed for each in told):
            exchange.chooser.forget()
        if untimed and exchange.is_far:
            if not (timings := next((each.timings for each in told if each.timings), None)):
                with self._waiting():
                    timings = exchange.drive(self._links(meeting).probe(choosing.dense))
            exchange.timings = timings or Timings()
            exchange.timed = exchange.timed.union(meeting.notes) if timings else set()
            if not choosing.stays_exact:
                return True
        if exchange.apart and (choosing.stays_exact or not exchange.chooser.plan):
            share_optimizer_state(self._worker, self)
            exchange.apart = False
        return False

    @property
    def first_open_batch(self) -> int | None:
        spans = self._uncommitted[0][0].values() if self._uncommitted else ()
        return min([span.batch for span in spans], default=None)

    def next_round(self) -> Grant | None:
        if self._parted and not self.last:
            with self._worker.session.watchdog.during("waiting"):
                self._exchange.drive(self._await_round())
        grant = super().next_round()
        self._choosing.begin_batch()
        return grant

    def meet(
        self, note: Note, ready: GradientReady | None, load: Terms | CollectiveData | None
    ) -> Meeting:
        if self._parted and isinstance(load, dict):
            self._woken |= self._dormant.intersection(load)
        if self._parted and note.kind not in ("value", "collective"):
            return self._meet_nobody(note, ready)
        start, exchange = perf_counter(), self._exchange
        if self._parted:
            exchange.drive(self._finish_open())
            note.steps = []
        elif note.kind == "gradient":
            timings = self._choosing.timings_at_backward()
            note.progress = msgspec.msgpack.encode(BackgroundNote(timings, exchange.apart))
        was_apart = bool(self._parted)
        meeting = super().meet(note, ready, load)
        if note.kind == "gradient" and not was_apart:
            self._choosing.waited += perf_counter() - start
        else:  # no plan would shorten it
            self._choosing.began += perf_counter() - start
        if self._parted and not was_apart:
            assert isinstance(load, dict)
            self.sync.averager.apart, self._woken = 0, self._dormant.intersection(load)
            if note.part.weight:
                scale_all_(list(load.values()), note.part.unit / note.part.weight)
        return meeting._replace(apart=bool(self._parted))

    def neutralize(self, gradient: Tensor) -> None:
        """A worker without rows may step with that of another's, as a script may divide by it."""
        gradient.nan_to_num_(0.0, 0.0, 0.0)

    def stepping(self) -> AbstractContextManager[None]:
        exchange, optimizers = self._exchange, self._worker.context.optimizers
        if not (self._parted and exchange.strategy.match_rate):
            return nullcontext()
        return matched_rate(optimizers.members, exchange.outer.spread, self._worker.workers)

    def overflowed(self, scale: float) -> bool:
        if not self._parted:
            return super().overflowed(scale)
        self._progress.overflowed = scale
        return True

    def hold(self) -> None:
        if self._parted:
            live = self._worker.context.replica.live
            self._at_break = {index: live(index).to("cpu", copy=True) for index in self._indices}

    def undo_edits(self) -> None:
        for index, value in self._at_break.items():
            self._worker.context.replica.live(index).copy_(value)
        self._at_break = {}

    def finish(self, hand: Batch, left: bool) -> None:
        if not self._parted:
            super().finish(hand, left)
            self._choosing.end_batch()
            return
        rank, ran = self._worker.session.rank, hand.trained or (hand.loaded and not left)
        if own := (hand.ready or {}).get(rank):
            made = account_of(hand, own).contribution
            made.weights = []  # they are meant to differ
            made.skipped = made.skipped if ran else hand.spans[rank].size
        if hand.trained:
            self._parted.weights.note_rows(hand.contribution.samples, self._plan)
        self._progress.accounts.append(BatchAccount(ran, own))
        self._progress.left |= left
        self._uncommitted.append((hand.spans, ran))
        self._protocol.put_off()
        with self._waiting():
            self._exchange.drive(self._after_batch(self._parted))
        if ran:
            self._choosing.end_batch()

    def standing(self) -> Grant:
        standing = super().standing()
        standing.steps += sum([ran for _, ran in self._uncommitted])
        return standing

    def bring_together(self) -> None:
        if parted := self._parted:
            with self._waiting():
                woken = self._exchange.drive(self._exchange_the_rest(parted))
            parted.weights.end()
            self._parted, self.sync.averager.apart, self._exchange.parted = None, None, False
            self._uncommitted.clear()
            self._protocol.forget_put_off()
            self._steps = []
            if woken:
                self._exchange.outer.cover(sorted([*self._indices, *woken]))
                note, live = self.note("close"), self._worker.context.replica.live
                note.part = Part(unit=1.0, weight=1.0)
                self.meet(note, None, {index: live(index) for index in woken})
            self.follow_run()
        self._choosing.tell_user(closing=True)

    def _parts_at(self, meeting: Meeting) -> bool:
        """At the sync point of a backward pass, before its gradients travel."""
        exchange, base, self._base = self._exchange, self._base, None
        if self._choosing.stays_exact or not all(note.progress for note in meeting.notes.values()):
            return False
        told, exchange.timings = progress_of(meeting), Timings()
        self._choosing.observe(told)
        alone = len(told) == 1
        exchange.apart = any(each.apart for each in told) and not alone
        if alone or not (exchange.chooser.plan or exchange.apart):
            return False
        weights = base or self._common_weights()
        transfers = FragmentQueue(weights, self._links(meeting), self._choosing.time_exchange)
        self._parted = _Parted(weights, transfers)
        exchange.apart = exchange.parted = self.end.spread = True
        self._adopt(exchange.chooser.mildest())
        self._meets_after = self._batches + max(1, self._plan.delay)
        return True

    def _meet_nobody(self, note: Note, ready: GradientReady | None) -> Meeting:
        rank = self._worker.session.rank
        headers = {rank: RoundHeader(ready, False, False, None)}
        return Meeting(headers, {rank: note}, [], note.part.weight, apart=True)

    def _after_batch(self, parted: _Parted) -> Steps[None]:
        transfers, clocks = parted.transfers, self._worker.context.clocks
        self._batches += 1
        self._poll()
        if transfers.links.broken:  # the first of the new group is to report what is committed
            yield from self._finish_open()
            yield from self._protocol.await_group()
        start = perf_counter()
        changes = parted.weights.next_fragment(self._plan, transfers.links.owners)
        size = transfers.send(changes, self._batches + self._plan.delay)
        self.sync.averager.apart = transfers.links.traffic(size)
        coding = perf_counter() - start
        if self._batches >= self._meets_after:
            yield from self._finish_open()
            self._choosing.waited += perf_counter() - start - coding
            self._read_met()
            self._meets_after = self._batches + max(1, self._plan.delay)
            if not self.last:
                self._open = self.sync.meeting(self._note_of(self._own_progress(parted)))
                self._poll()
        start = perf_counter()
        waited = yield from transfers.merge_due(self._batches)
        self._choosing.waited += waited
        clocks.coding += coding + perf_counter() - start - waited

    def _exchange_the_rest(self, parted: _Parted) -> Steps[list[int]]:
        """Returns the parameters that were frozen, and have been trained meanwhile."""
        transfers, weights = parted.transfers, parted.weights
        while True:
            last, least = math.inf, None
            if not transfers.links.broken:
                transfers.send(weights.all_changes(self._plan, transfers.links.owners), 0)
                last = transfers.sent
                yield from transfers.merge_due(math.inf)
            while True:
                yield from self._finish_open()
                self._read_met()
                own = self._own_progress(parted)
                own.means = {} if least is None else transfers.since(least)
                self._met = meeting = yield from self.sync.meeting(self._note_of(own))
                told = self._read_met()
                if (least := min(each.merged for each in told)) == max(e.merged for e in told):
                    break
                transfers.catch_up({n: means for e in told for n, means in e.means.items()})
            if transfers.merged >= last:
                return sorted({index for each in told for index in each.woken})
            transfers.restart(self._links(meeting))

    def _own_progress(self, parted: _Parted) -> BackgroundNote:
        own, self._progress = self._progress, BackgroundNote(left=self._progress.left)
        own.timings, self._exchange.timings = self._exchange.timings, Timings()
        own.merged = parted.transfers.merged
        own.woken = sorted(self._woken)
        return own

    def _note_of(self, progress: BackgroundNote) -> Note:
        note = self.note("accounts")
        note.steps, note.progress = [], msgspec.msgpack.encode(progress)
        return note

    def _read_met(self) -> list[BackgroundNote]:
        """Commit the batches that a finished sync point has accounts of, and follow its news."""
        meeting, self._met = self._met, None
        if not meeting:
            return []
        told, end, chooser = progress_of(meeting), self.end, self._exchange.chooser
        self._learn(meeting)
        for ready in batches_of(meeting, told):
            self._commit(self._uncommitted.popleft()[0], ready)
        end.cut |= any(each.left for each in told)
        scales = [end.overflowed, *[each.overflowed for each in told]]
        end.overflowed = min(filter(None, scales), default=0.0)
        self._choosing.observe(told)
        self.last |= end.cut or bool(end.overflowed) or any(each.woken for each in told)
        self.last |= chooser.plan is None
        if chooser.plan and chooser.plan != self._plan and not self.last:
            self._adopt(chooser.plan)
        return told

    def _adopt(self, plan: AveragingPlan) -> None:
        self._plan = plan
        self._protocol.ask_ahead(2 * max(1, plan.delay) + len(self._uncommitted))

    def _common_weights(self) -> CommonWeights:
        live = self._worker.context.replica.live
        with self._worker.cutting.check.paused():
            return CommonWeights(live, self._indices, self._exchange.outer)

    def _links(self, meeting: Meeting) -> GroupLinks:
        return GroupLinks(self._exchange, meeting.generation, self._poll)

    def _meet_now(self, progress: BackgroundNote) -> Meeting:
        note = self.note("open")
        note.progress = msgspec.msgpack.encode(progress)
        with self._waiting():
            return super().meet(note, None, None)

    def _poll(self) -> None:
        """Hear the coordinator. While a sync point is open, only that may."""
        if self._open:
            try:
                next(self._open)
            except StopIteration as end:
                self._open, self._met = None, end.value
        if not self._open:
            self._protocol.hear_all()

    def _finish_open(self) -> Steps[None]:
        if self._open:
            steps, self._open = self._open, None
            self._met = yield from steps

    def _await_round(self) -> Steps[None]:
        self._poll()
        while self._protocol.starves():
            yield
            self._poll()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        with self._worker.session.watchdog.during("waiting"), self._worker.cutting.check.paused():
            yield
