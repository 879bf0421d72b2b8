"""The step engine: one batch from top to bottom, when every worker runs the loop's body for each.

    1. Take this worker's rows of the batch from the window, and yield them.
    2. After each `backward()`, meet the others and put the whole batch's gradient in `.grad`.
    3. Let the script step its optimizers, and note that it has, for the next sync point to compare.
    4. When the body has ended, commit the batch. Only a body without `backward()` has to wait here.

A script that turns out to call `run.step` has its first batch done in this way too. All workers
then leave the window and go on piece by piece, unless the body has collectives. They come back for
a batch that cannot be done in that way.

While the body runs, paceline stands in for torch's autograd engine. It stashes `.grad` before a
backward pass, so that the pass's own gradient can be told from what was there. Whatever decides
whether workers meet must follow from their headers alone, or one would wait for ever.

After a loss, the coordinator and the workers move the lost rows to the next batch by the same rule.
So the order in a checkpoint needs no exceptions.
"""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.comm.averaging import Terms
from paceline.comm.background.exchange import BackgroundExchange
from paceline.comm.base import step_whole
from paceline.comm.group import GroupExchange
from paceline.coordinator.messages import Remark, Shortage, names_of
from paceline.coordinator.rounds import GradientReady
from paceline.errors import UsageError
from paceline.state import devices
from paceline.state.devices import Later
from paceline.state.gradients import all_finite
from paceline.state.optimizers import scale_all_
from paceline.worker.checks.guards import arguments_of
from paceline.worker.cutting.meetings import SharedTurn
from paceline.worker.cutting.pieces import load_initial
from paceline.worker.data.feed import Feed
from paceline.worker.piecewise import PiecewisePass
from paceline.worker.spmd.background import BackgroundWindow
from paceline.worker.spmd.batch import Batch
from paceline.worker.spmd.collectives import Collectives
from paceline.worker.spmd.hooks import Backward, intercepting_backward
from paceline.worker.spmd.notes import Note, Parcel
from paceline.worker.spmd.read_ahead import ReadAhead
from paceline.worker.spmd.sharing import Sharing
from paceline.worker.spmd.summands import Summands
from paceline.worker.spmd.sync_points import CollectiveData, Meeting
from paceline.worker.spmd.window import WorkerWindow
from paceline.worker.variables.rows import BatchShare, Group
from paceline.worker.worker import Worker


class SpmdPass(PiecewisePass):
    _can_meet = True
    _window: WorkerWindow
    _sharing: Sharing
    _summands: Summands

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        self._in_window = False
        self._hand: Batch | None = None
        self._read_ahead = ReadAhead()
        self._initialised: set[str] = set()  # tensors, by a piece that was then given up

    def _run(self) -> Iterator[Any]:
        while (self._pieces or self._leases.grant.spmd) and not self._worker.session.stopped:
            yield from self._run_window() if self._leases.grant.spmd else super()._run()

    def _run_window(self) -> Iterator[Any]:
        worker = self._worker
        self._open_window()
        hooks = intercepting_backward(self._backward_pass, worker.script, self._grad_pass)
        with hooks, self._window.sync.variances.watching():
            while hand := self._next_batch():
                if self._has_rows(hand):
                    yield self._load_batch(hand)
                    self._after_body()
                    if worker.session.stopped:
                        return
                if self._hand:
                    self._finish_batch(hand)
        self._close_window()
        self._await_lease()

    def _run_out(self) -> None:
        """The others learn at their next sync point that the script has left its loop."""
        if not self._in_window:
            self._open_window()
        self._window.undo_edits()
        if self._hand:
            self._finish_batch(self._hand)
        while hand := self._next_batch():
            self._finish_batch(hand)
        self._close_window()

    def _hold(self) -> None:
        self._worker.guards.note_settings()
        super()._hold()
        if self._in_window and self._model_when_left:
            self._window.hold()

    def _open_window(self) -> None:
        worker = self._worker
        assert isinstance(worker.exchange, GroupExchange)
        if isinstance(worker.exchange, BackgroundExchange):
            self._window = BackgroundWindow(worker, worker.exchange, self._feed)
        else:
            self._window = WorkerWindow(worker, worker.exchange, self._feed)
        self._in_window = True
        self._window.open()
        self._sharing = Sharing(worker, self._window, self._meet)
        self._summands = Summands(worker, self._window, self._sharing)
        if self._feed.has_more() is not None:
            self._compare_supplies()
        elif self._window.was_asked_for:
            self._share_initial()

    def _share_initial(self) -> None:
        """The body may not set them again, since it has seen a first batch."""
        note = self._window.note("open")
        note.initial, self._initial = self._initial, {}
        initial = [each.initial for each in self._meet(note).notes.values()]
        self._initialised = load_initial(self._turn, initial)

    def _compare_supplies(self) -> None:
        """Under `local=True` a worker that has run out repeats a batch, if it has ever had one."""
        window = self._window
        note = window.note("open")
        note.idle = not self._feed.can_repeat()
        notes = self._meet(note).notes
        if (idle := [w for w, each in notes.items() if each.idle]) and not window.end.exhausted:
            why = f"{names_of(idle)} has no data to run the loop's body on. Give each worker some"
            self._worker.choose_form("run", why)
            self._worker.must_meet, window.last = False, True

    def _close_window(self) -> None:
        self._window.bring_together()
        self._sharing.send_pending("close")
        self._in_window = False
        self._window.close()

    def _next_batch(self) -> Batch | None:
        window, start = self._window, perf_counter()
        if not (grant := window.next_round()):
            return None
        made = self._contribution = self._reports.blank(perf_counter() - start)
        self._hand = Batch(self._worker, window.gradients, grant, window.spans, made)
        self._started, self._piece, self._size, self._weight = perf_counter(), None, 0, 0.0
        self._reports.begin_lease(grant)
        return self._hand

    def _has_rows(self, hand: Batch) -> bool:
        """A round beyond the end of a stream has none, and the workers only agree on that."""
        end, batch, first = self._window.end, hand.grant.settled, self._window.first_open_batch
        pending = [span for _, span in self._sharing.unsent] + end.lost + end.counted
        self._feed.release(min([batch if first is None else first, *(s.batch for s in pending)]))
        with self._worker.session.watchdog.during("script"):
            return self._feed.reaches(batch)

    def _load_batch(self, hand: Batch) -> Any:
        """A worker that has no rows computes some of another's, which count for nothing."""
        worker, own, averager = self._worker, hand.grant.span, self._window.sync.averager
        if worker.on_lease:
            worker.on_lease()
        self._enter_piece(span := own or min(hand.spans.values(), key=lambda span: span.size))
        batch, size = self._feed.load_or_repeat(span, hand.grant.ahead)
        self._size = hand.contribution.samples = size if own else 0
        hand.loaded = True
        self._weight = self._weight_of(batch) if self._size else 0.0
        hand.unit = hand.contribution.weight = self._weight
        averager.rows, averager.share = self._size, self._feed.share_of(span)
        if worker.workers > 1:
            hand.collectives = Collectives(
                worker.session.rank, self.share, self._collect, self._unit
            )
        if worker.workers > 1 or worker.must_meet or worker.form != "script":
            hand.start, holders = worker.body_start, [*worker.keep.values(), *worker.counters]
            hand.start.note(holders, self._window.sync.take_changed())
        worker.memory.in_hand = span.size
        if worker.must_meet:
            self._feed.keep_a_copy()
        self._reports.note_streams()
        worker.guards.steps.begin_piece()
        self._turn = self._new_turn(batch, is_cut=worker.workers > 1)
        hand.losses = SharedTurn(self._turn, self._compare_terms)
        self._read_ahead.begin_batch()
        return batch

    def _backward_pass(self, backward: Backward, root: Tensor | None) -> Any:
        """Stands in for the autograd engine while the body runs."""
        hand, gradients = self._hand, self._window.gradients
        if hand is None or hand.dropped or hand.in_backward or self.left:
            return backward()
        self._require_sound()
        if self._worker.summand:
            return self._summands.add(hand, self._turn, backward, root)
        with self._turn.check.paused():  # now, so that it arrives while backward runs
            value = None if root is None else devices.item_later(root)
        run = hand.collectives.completed(backward) if hand.collectives else backward
        weighing = hand.losses.weigh(backward, hand.coupled) if not hand.dropped else None
        if hand.dropped or weighing is None:
            return run()
        turn, averager, waits = self._turn, self._window.sync.averager, hand.losses.waits
        hand.unit = hand.unit if waits else weighing().weight
        deferred = self._worker.no_sync or bool(gradients.pending)
        weight = None if deferred or turn.taped else lambda: weighing().weight
        self._worker.script.note_backward(gradients.stash())
        hand.in_backward = True
        try:
            with averager.overlapping(weight, waits):
                result = turn.run(run, None if waits else weighing())
            terms = gradients.of()
        except BaseException:
            gradients.forget_backward()
            raise
        finally:
            hand.in_backward = False
        with turn.check.paused():
            loss, hand.unit = value() if value else None, weighing().weight
        if not terms or hand.dropped:  # it was of another model, or a collective has failed
            gradients.put_back(terms)
            return result
        self._read_ahead.check(backward.nodes, terms.values(), turn.check.tape)
        hand.losses.done(terms.values())
        self._started += turn.take_seconds()
        with turn.check.paused():
            if value:
                turn.note_value(value)
            if loss is not None and hand.ready is None:
                hand.contribution.weight = turn.as_mean(loss)[1]
                turn.add_metrics({"loss": loss}, self._worker.metrics, hand.contribution)
            self._sharing.share(hand, terms, deferred, loss is None or math.isfinite(loss))
        return result

    def _grad_pass(self, backward: Backward, root: Tensor | None) -> Any:
        """`autograd.grad`, whose result the script may assign to `.grad`."""
        hand = self._hand
        if hand is None or hand.dropped or hand.in_backward or self.left:
            return backward()
        before = hand.unit
        hand.unit = hand.losses.unit_of(backward) if hand.coupled else before
        try:
            return hand.losses.grad(backward)
        finally:
            hand.unit = before

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        hand, worker = self._hand, self._worker
        if hand is None:
            return super().optimizer_step(number, step)
        self._require_sound()
        if hand.in_backward:
            raise UsageError(
                "an optimizer stepped during backward(), before the workers could share that "
                "gradient. Call it afterwards."
            )
        worker.choose_form("script")
        with self._turn.check.paused():
            self._sharing.before_step(hand, number)
        if hand.dropped:
            return None
        hand.stepped.add(number)
        optimizer = worker.context.optimizers.members[number]
        self._window.note_step(number, optimizer)
        self._sharing.stepped.add(number)
        # A closure has a loss, which the check must see.
        with self._turn.check.paused(not any(arguments_of(step))), self._window.stepping():
            return worker.step_optimizer(number, step)

    def _in_turn(self) -> bool:
        return bool(self._hand) or super()._in_turn()

    def _commit(self, metrics: Later[dict[str, float]]) -> None:
        hand, worker = self._hand, self._worker
        if hand is None:
            return super()._commit(metrics)
        self._count_step()
        hand.contribution.metrics.clear()
        worker.metrics.follow(hand.grant.metrics)
        self._turn.add_metrics(metrics(), worker.metrics, hand.contribution)
        worker.cutting.check.initialised |= self._initialised
        self._initialised = set()
        self._end_turn()
        self._sharing.before_step(hand, None)
        window, scale = self._window, self._leases.loss_scale
        terms = window.gradients.of()
        scale_all_(list(terms.values()), 1 / scale)
        if not (hand.dropped or all_finite(terms.values())):
            hand.dropped = True
            if worker.scaler and window.overflowed(scale):
                self._leases.use_loss_scale(scale * worker.scaler.get_backoff_factor())
        if not hand.dropped:
            with window.stepping():
                step_whole(worker.context, terms)
        hand.stepped.update(range(len(worker.context.optimizers.members)))
        worker.context.gradients.discard()
        self._finish_batch(hand)

    def _finish_batch(self, hand: Batch) -> None:
        window = self._window
        if not hand.dropped and (hand.careful or hand.ready is None):
            note = window.note("left" if self.left else "end")
            note.gradients = window.gradients.nonzero()
            if self._size or not self.left:
                note.assigned = self._worker.script.assignments.changes()
            self._meet(note)
        if self._worker.form == "run" and hand.trained and not (hand.stepped or hand.dropped):
            self._unstepped += self._has_finite_gradient()
        self._clock_the_rest()
        self._worker.memory.done()
        if hand.spoiled and self.left:
            text = "the loop was left in a batch that was to be done again, so that made no step"
            self._worker.session.channel.send(Remark(text, once=True))
        hand.undo_if_dropped()
        self._hand, self._piece = None, None
        if hand.spoiled:  # the next window begins with the first batch that is not committed
            if self._size:
                self._feed.put_back()
        else:
            window.finish(hand, self.left)
        window.follow_run(added=self._feed.is_added(hand.grant.settled))
        self._rested = perf_counter()
        self._evaluate_if_due()

    def total(self, values: list[float], mean: bool) -> list[float]:
        hand = self._hand
        if hand is None or hand.dropped or self.left:
            return values if hand else super().total(values, mean)
        note = self._window.note("value")
        factor = self._weight if mean else float(bool(self._size))
        if mean and len(values) == 1:  # it may be the loss, which need not be over rows
            value, factor = self._turn.as_mean(values[0])
            values = [value]
        note.values = [value * factor if factor else 0.0 for value in values]
        note.part.weight = factor
        meeting = self._meet(note)
        if hand.dropped:
            return values
        return [
            total / (meeting.weight or math.nan) if mean else total for total in meeting.totals()
        ]

    def collectives(self, user: str) -> Collectives | None:
        if not self._in_window:
            return super().collectives(user)
        if self._hand is None and user == "run.gather":
            raise UsageError(
                "run.gather came after run.step, which ends the batch. Call it before."
            )
        self._worker.must_meet = True
        return self._hand.collectives if self._hand else None

    @property
    def is_redone(self) -> bool:
        return bool(self._hand and self._hand.spoiled)

    @property
    def shortage(self) -> Shortage | None:
        if not (hand := self._hand):
            return super().shortage
        optimizers = self._worker.context.optimizers.members
        if self._failure or (hand.trained and len(hand.stepped) == len(optimizers)):
            return None  # its rows have been freed
        late = hand.trained or hand.stepped or self._window.gradients.pending
        return self._worker.shortage(bool(late) and self._worker.workers > 1)

    @property
    def steps_made(self) -> int:
        hand = self._hand
        return self._worker.steps + bool(hand and hand.trained and not hand.dropped)

    @property
    def loss(self) -> float | None:
        made = [each.contribution for each in ((self._hand and self._hand.ready) or {}).values()]
        weight = sum(each.metric_weights.get("loss", each.weight) for each in made)
        return sum(each.metrics.get("loss", 0.0) for each in made) / weight if weight else None

    @property
    def share(self) -> BatchShare:
        return super().share._replace(counts=bool(self._size))

    @property
    def group(self) -> Group | None:
        if not self._hand:
            return None
        spans = {worker: (span.start, span.stop) for worker, span in self._hand.spans.items()}
        return Group(spans, self._gather_rows)

    def _unit(self) -> float:
        return self._hand.unit if self._hand else 0.0

    def _collect(self, parcel: Parcel, transfer: CollectiveData) -> dict[int, Parcel] | None:
        hand = self._hand
        if hand is None or hand.dropped or self.left:
            return None
        self._require_sound()
        self._turn.note_gather()
        hand.gathered, note, spans = True, self._window.note("collective"), hand.spans
        note.parcel = parcel
        notes = self._meet(note, transfer).notes
        order = sorted(notes, key=lambda worker: spans[worker].start if worker in spans else 0)
        return None if hand.dropped else {w: each for w in order if (each := notes[w].parcel)}

    def _gather_rows(self, rows: bytes) -> dict[int, bytes] | None:
        note = self._window.note("value")
        note.rows = rows
        meeting = self._meet(note)
        return None if meeting.skippers else {w: each.rows for w, each in meeting.notes.items()}

    def _compare_terms(self, report: bytes) -> list[bytes] | None:
        """Every worker's, unless the batch is dropped. Some may have had to be called in."""
        while self._hand and not self._hand.dropped:
            note = self._window.note("terms")
            note.terms = report
            notes = self._meet(note).notes.values()
            if all(each.kind == "terms" for each in notes):
                return [each.terms for each in notes]
        return None

    def _meet(
        self, note: Note, load: Terms | CollectiveData | None = None, trains: bool = False
    ) -> Meeting:
        gradients = None if isinstance(load, CollectiveData) else load
        hand, worker, start = self._hand, self._worker, perf_counter()
        self._clock_the_rest()
        try:
            worker.session.watchdog.enter("waiting")
            ready = self._account(hand, note.accounts, gradients or {}) if hand else None
            meeting = self._window.meet(note, ready, load)
        except BaseException as error:  # the others are past this point, so there is no way back
            self._failure = error
            raise
        finally:
            worker.session.watchdog.enter("script")
        self._rested = perf_counter()
        if hand:
            if hand.ready is None:
                self._started += self._rested - start
            with self._turn.check.paused():
                hand.learn(meeting, note, trains)
            self._window.last |= hand.spoiled
            if hand.dropped:  # the workers that have left the body have not had its backward pass
                self._sharing.stepped.clear()
        return meeting

    def _clock_the_rest(self) -> None:
        """The body's time after its first backward pass, which does not decide the shares."""
        now = perf_counter()
        if self._hand and self._hand.ready is not None:
            self._worker.context.clocks.computing += now - self._rested
        self._rested = now

    def _account(self, hand: Batch, final: bool, gradients: Terms) -> GradientReady | None:
        made, span = hand.contribution, hand.grant.span
        if hand.ready is None and final:
            made.busy, made.unit = perf_counter() - self._started, made.weight
            self._reports.add_draws(made, self._piece)
            self._piece = None  # what the body raises from now on is not the fault of its rows
            self._reports.add_state(made)
            made.sent = made.received = self._window.sync.averager.traffic(gradients)
            self._reports.add_measures(made, span)
        wanted = span and (hand.ready is None or hand.careful)
        return GradientReady(made, {}, False) if wanted else None
