"""The step engine: one batch from top to bottom, when every worker runs the loop's body for each.

    1. Take this worker's rows of the batch from the window, and yield them.
    2. After each `backward()`, meet the others and put the whole batch's gradient in `.grad`.
    3. Let the script step its optimizers, and note that it has, for the next sync point to compare.
    4. When the body has ended, commit the batch. Only a body without `backward()` has to wait here.

A script that turns out to call `run.step` has its first batch done in this way too. All workers
then leave the window, and go on as a plain `Pass`, unless the body has collectives.
"""

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.api.checks.guards import arguments_of
from paceline.comm.averaging import Part, Terms
from paceline.comm.base import step_whole
from paceline.comm.group import GroupExchange
from paceline.coordinator.messages import Contribution, Grant, Span, names_of
from paceline.coordinator.rounds import GradientReady, SpmdEnd
from paceline.errors import UsageError
from paceline.state.gradients import all_finite
from paceline.state.optimizers import scale_all_
from paceline.worker.cutting.meetings import SharedTurn
from paceline.worker.data.feed import Feed
from paceline.worker.passes import COMPARE_EVERY, Pass
from paceline.worker.spmd.collectives import Collectives
from paceline.worker.spmd.gradients import SharedGradients
from paceline.worker.spmd.hooks import Backward, intercepting_backward
from paceline.worker.spmd.notes import Kind, Note, Parcel, Step, script_line
from paceline.worker.spmd.read_ahead import ReadAhead
from paceline.worker.spmd.rollback import Rollback
from paceline.worker.spmd.sync_points import Meeting, SyncPoints, Transfer
from paceline.worker.variables.rows import Group, Share
from paceline.worker.worker import Worker


class _Batch:
    """The one in hand."""

    def __init__(self, grant: Grant, contribution: Contribution) -> None:
        self.grant = grant
        self.contribution = contribution
        self.ready: dict[int, GradientReady] | None = None  # every worker's, once they have met
        self.trained = False  # it has had a backward pass
        self.careful = False  # the workers also meet at each step, and at the body's end
        self.dropped = False
        self.rollback: Rollback | None = None  # if the body goes on after that
        self.stepped = False
        self.collectives: Collectives | None = None  # unless this worker is alone
        self.gathered = False  # its rows have met in one of those
        self.spoiled = False  # and a worker was then lost, so that it is to be redone
        self.buffers: Terms = {}  # as the body found them, if it may have to be

    @property
    def coupled(self) -> bool:
        """Whether the body has used a differentiable collective."""
        return bool(self.collectives and self.collectives.coupled)


class SpmdPass(Pass):
    _sync: SyncPoints
    _gradients: SharedGradients
    _losses: SharedTurn

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        assert isinstance(worker.exchange, GroupExchange)
        self._exchange, self._protocol = worker.exchange, worker.exchange.protocol
        self._in_window = False
        self._hand: _Batch | None = None
        self._steps: list[Step] = []  # since the last sync point
        self._unshared: set[int] = set()  # optimizers that have stepped since the last gradient
        self._unsent: list[tuple[int, Span]] = []  # workers' rows whose gradients are pending
        self._end = SpmdEnd()
        self._last = False  # no batch follows in this window
        self._in_backward = False
        self._read_ahead = ReadAhead()
        self._unit = 0.0  # what this worker's gradient counts for, in the backward pass in hand

    def backward_pass(self, backward: Backward, root: Tensor | None) -> Any:
        """Stands in for the autograd engine while the body runs."""
        hand, gradients = self._hand, self._gradients
        if hand is None or hand.dropped or self._in_backward or self.left:
            return backward()
        self._require_sound()
        run = hand.collectives.completed(backward) if hand.collectives else backward
        weighing = self._losses.weigh(backward, hand.coupled) if not hand.dropped else None
        if hand.dropped or not weighing:
            return run()
        turn, self._unit = self._turn, weighing.weight
        deferred = self._worker.no_sync or bool(gradients.pending)
        self._worker.script.note_backward(gradients.stash())
        self._in_backward = True
        try:
            with self._sync.averager.overlapping(None if deferred or turn.taped else self._unit):
                result = turn.run(run, weighing)
            terms = gradients.of()
        except BaseException:
            gradients.forget_backward()
            raise
        finally:
            self._in_backward = False
        if not terms or hand.dropped:  # it was of another model, or a collective has failed
            gradients.put_back(terms)
            return result
        self._read_ahead.check(backward.nodes, terms.values(), turn.check.tape)
        self._losses.done(terms.values())
        self._started += turn.take_seconds()
        with turn.check.paused():
            loss = None if root is None else root.item()
            if loss is not None:
                turn.note_value(loss)
            if loss is not None and hand.ready is None:
                hand.contribution.weight = turn.as_mean(loss)[1]
                turn.add_metrics({"loss": loss}, self._worker.metrics, hand.contribution)
            self._share(terms, deferred, finite=loss is None or math.isfinite(loss))
        return result

    def _grad_pass(self, backward: Backward, root: Tensor | None) -> Any:
        """`autograd.grad`, whose result the script may assign to `.grad`."""
        if self._hand is None or self._hand.dropped or self._in_backward or self.left:
            return backward()
        before = self._unit
        self._unit = self._losses.unit_of(backward) if self._hand.coupled else before
        try:
            return self._losses.grad(backward)
        finally:
            self._unit = before

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        hand, worker = self._hand, self._worker
        if hand is None:
            return super().optimizer_step(number, step)
        self._require_sound()
        if self._in_backward:
            raise UsageError(
                "an optimizer stepped during backward(), before the workers could share that "
                "gradient. Step it afterwards."
            )
        worker.choose_form("script")
        with self._turn.check.paused():
            self._before_step(hand, number)
        if hand.dropped:
            return None
        hand.stepped = True
        optimizer = worker.context.optimizers.members[number]
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        self._steps.append(Step(number, rates, script_line()))
        self._unshared.add(number)
        with self._turn.check.paused(not any(arguments_of(step))):  # a closure has a loss
            return worker.step_optimizer(number, step)

    def step(self, metrics: dict[str, float]) -> None:
        hand, worker = self._hand, self._worker
        if hand is None or self.left:
            return super().step(metrics)
        self._require_sound()
        worker.choose_form("run")
        worker.guards.check_scaled()
        hand.contribution.metrics.clear()
        worker.metrics.follow(hand.grant.metrics)
        self._turn.add_metrics(metrics, worker.metrics, hand.contribution)
        self._end_turn()
        self._before_step(hand, None)
        with worker.guards.steps.lifted():
            terms = self._gradients.of()
            scale_all_(list(terms.values()), 1 / self._loss_scale)
            if not (hand.dropped or all_finite(terms.values())):
                hand.dropped = True
                if worker.scaler:  # the next window brings a lower scale
                    self._end.overflowed, self._last = self._loss_scale, True
            if not hand.dropped:
                step_whole(worker.context, terms)
            hand.stepped = True
            worker.context.gradients.discard()
            self._finish_batch()

    def total(self, values: list[float], mean: bool) -> list[float]:
        hand = self._hand
        if hand is None or hand.dropped or self.left:
            return values if hand else super().total(values, mean)
        note = self._note("value")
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
        self._worker.gathers = True
        return self._hand.collectives if self._hand else None

    @property
    def steps_made(self) -> int:
        hand = self._hand
        return self._worker.steps + bool(hand and hand.trained and not hand.dropped)

    @property
    def share(self) -> Share:
        return super().share._replace(counts=bool(self._size))

    @property
    def group(self) -> Group | None:
        if not self._hand:
            return None
        spans = {worker: (span.start, span.stop) for worker, span in self._protocol.spans.items()}
        return Group(spans, self._gather_rows)

    def _collect(self, parcel: Parcel, transfer: Transfer) -> dict[int, Parcel] | None:
        hand, spans = self._hand, self._protocol.spans
        if hand is None or hand.dropped or self.left:
            return None
        self._require_sound()
        self._turn.note_gather()
        hand.gathered, note = True, self._note("collective")
        note.parcel = parcel
        notes = self._meet(note, transfer).notes
        order = sorted(notes, key=lambda worker: spans[worker].start if worker in spans else 0)
        return None if hand.dropped else {w: each for w in order if (each := notes[w].parcel)}

    def _gather_rows(self, rows: bytes) -> dict[int, bytes] | None:
        note = self._note("value")
        note.rows = rows
        meeting = self._meet(note)
        return None if meeting.skippers else {w: each.rows for w, each in meeting.notes.items()}

    def _run(self) -> Iterator[Any]:
        worker = self._worker
        while self._grant.spmd:
            self._open_window()
            hooks = intercepting_backward(self.backward_pass, worker.script, self._grad_pass)
            with hooks, self._sync.variances.watching():
                while self._next_batch():
                    if not self._has_batch():
                        self._finish_batch()
                        continue
                    yield self._load_batch()
                    self._after_body()
                    if worker.session.stopped:
                        return
                    if self._hand:
                        self._finish_batch()
            self._close_window()
            self._await_lease()
        yield from super()._run()

    def _run_out(self) -> None:
        """The script has left its loop, and the others learn of that at their next sync point."""
        if not self._in_window:
            self._open_window()
        if self._hand:
            self._finish_batch()
        if self._next_batch():
            self._finish_batch()
        self._close_window()

    def _hold(self) -> None:
        self._worker.guards.note_settings()
        super()._hold()

    def _open_window(self) -> None:
        context = self._worker.context
        context.replica.open()
        self._sync = SyncPoints(self._exchange, context.replica, self._worker.session.rank)
        self._gradients = SharedGradients(context.replica)
        self._in_window, self._last, self._end = True, False, SpmdEnd()
        self._steps, self._unshared, self._unsent = [], set(), []
        self._follow_members()
        if self._feed.has_more() is not None:
            self._compare_supplies()

    def _compare_supplies(self) -> None:
        """Under `local=True` a worker that has run out repeats a batch, if it has ever had one."""
        note = self._note("open")
        note.idle = not self._feed.can_repeat()
        notes = self._meet(note).notes
        if (idle := [w for w, each in notes.items() if each.idle]) and not self._end.exhausted:
            why = f"{names_of(idle)} has no data to run the loop's body on. Give each worker some"
            self._worker.choose_form("run", why)
            self._worker.gathers, self._last = False, True

    def _next_batch(self) -> bool:
        worker, start = self._worker, perf_counter()
        with worker.session.watchdog.during("waiting"):
            grant = None if self._last else self._exchange.drive(self._protocol.next_round())
        if grant:
            self._contribution = self._blank(perf_counter() - start)
            self._hand = _Batch(grant, self._contribution)
            self._started, self._piece, self._size, self._weight = perf_counter(), None, 0, 0.0
            self._leases += 1
            self._compares = self._leases <= 2 or not grant.version % COMPARE_EVERY
        return bool(grant)

    def _has_batch(self) -> bool:
        """A round beyond the end of a stream has none, and the workers only agree on that."""
        assert self._hand
        pending = [span for _, span in self._unsent] + self._end.lost + self._end.counted
        batch = self._hand.grant.settled
        self._feed.release(min([batch, *(span.batch for span in pending)]))
        with self._worker.session.watchdog.during("script"):
            return self._feed.reaches(batch)

    def _load_batch(self) -> Any:
        """A worker that has no rows computes some of another's, which count for nothing."""
        hand, worker = self._hand, self._worker
        assert hand
        if worker.on_lease:
            worker.on_lease()
        own = hand.grant.span
        self._piece = span = own or min(self._protocol.spans.values(), key=lambda span: span.size)
        self._enter_piece(span)
        batch, size = self._feed.load_or_repeat(span, hand.grant.ahead)
        self._size = hand.contribution.samples = size if own else 0
        self._weight = hand.contribution.weight = self._weight_of(batch) if self._size else 0.0
        self._sync.averager.rows, self._sync.averager.share = self._size, self._feed.share_of(span)
        self._unit, replica = self._weight, worker.context.replica
        if worker.workers > 1:
            rank, unit = worker.session.rank, lambda: self._unit
            hand.collectives = Collectives(rank, self.share, self._collect, unit)
        if worker.gathers:
            hand.buffers = {index: replica.live(index).clone() for index in replica.buffers}
            self._feed.keep_a_copy()
        self._note_streams()
        worker.guards.steps.begin_piece()
        self._turn = self._new_turn(batch, is_cut=worker.workers > 1)
        self._losses = SharedTurn(self._turn, self._compare_terms)
        self._read_ahead.begin_batch()
        return batch

    def _compare_terms(self, report: bytes) -> list[bytes] | None:
        """Every worker's, unless the batch is dropped. Some may have had to be called in."""
        while self._hand and not self._hand.dropped:
            note = self._note("terms")
            note.terms = report
            notes = self._meet(note).notes.values()
            if all(each.kind == "terms" for each in notes):
                return [each.terms for each in notes]
        return None

    def _share(self, terms: Terms, deferred: bool, finite: bool = True) -> None:
        hand, gradients, weight = self._hand, self._gradients, self._unit
        assert hand
        for term in () if weight else terms.values():
            term.zero_()  # a mean of nothing is NaN
        note = self._note(
            "no_sync" if self._worker.no_sync else "weigh" if deferred else "gradient"
        )
        note.finite, note.part = finite, Part(unit=weight, weight=weight)
        if deferred:
            note.gradients, note.values = sorted(terms), [gradients.pending_share]
        note.initial = self._losses.initial()
        meeting = self._meet(note, None if deferred else terms, trains=True)
        if meeting.asks_for_terms:
            self._unit = self._losses.weigh_afterwards(terms.values())
            if not hand.dropped:
                return self._share(terms, deferred, finite)
        self._losses.shared(terms.values(), [each.initial for each in meeting.notes.values()])
        if hand.dropped or not deferred:
            gradients.put_back(terms)
        else:
            touched = {i for each in meeting.notes.values() for i in each.gradients or ()}
            gradients.make_up_for_losses(*meeting.totals())
            share = weight / meeting.weight if meeting.weight else 1 / len(meeting.notes)
            gradients.put_off(terms, share, touched)
            spans = self._protocol.spans
            self._unsent += [(w, spans[w]) for w in meeting.notes if w in spans]
            if not self._worker.no_sync:
                self._send_pending("gradient")
        self._unshared.clear()

    def _send_pending(self, kind: Kind) -> None:
        note = self._note(kind)
        terms: Terms = {}
        note.part = Part(unit=1.0, weight=1.0)
        if self._gradients.pending:
            terms = self._gradients.of(sorted(self._gradients.pending))
            note.part.weight = self._gradients.pending_share
        rows = self._worker.script.variables.rows
        note.rows = rows.payload() if kind == "close" else b""
        meeting = self._meet(note, terms)
        if kind == "close":
            rows.join({worker: each.rows for worker, each in meeting.notes.items()})
        if not meeting.skippers:
            self._gradients.settle_pending(terms)
            gone = [span for worker, span in self._unsent if worker not in meeting.notes]
            self._end.counted += [span for span in dict.fromkeys(gone) if span.size]
            self._unsent = []

    def _before_step(self, hand: _Batch, number: int | None) -> None:
        """No optimizer may step with a gradient that only this worker has."""
        gradients = self._gradients
        if gradients.pending and not hand.dropped:
            self._send_pending("gradient")
        indices = self._worker.indices_of(number)
        if hand.dropped:
            return
        if terms := gradients.of(
            indices if number in self._unshared else gradients.unknown(indices)
        ):
            terms = gradients.own_memory(terms)
            self._unit = self._losses.weigh_assigned(terms.values(), self._unit)
            self._share(terms, deferred=False)
        elif hand.careful:
            self._meet(self._note("step"))

    def _finish_batch(self) -> None:
        hand, worker = self._hand, self._worker
        assert hand
        if not hand.dropped and (hand.careful or hand.ready is None):
            note = self._note("left" if self.left else "end")
            note.gradients = self._gradients.nonzero()
            note.assigned = worker.script.turn.changes() if self._size or not self.left else {}
            self._meet(note)
        self._clock_the_rest()
        if hand.rollback:
            self._gradients.load(hand.rollback.restore())
        if worker.form == "run" and worker.gathers:
            hand.dropped |= hand.trained and not hand.stepped
            worker.context.gradients.discard()
        if hand.spoiled or (hand.dropped and worker.form == "run"):
            self._restore_buffers(hand)
        self._hand, self._piece = None, None
        if hand.spoiled:  # the next window begins with the first batch that is not committed
            if self._size:
                self._feed.put_back()
        elif hand.ready is not None and (hand.trained or not self._end.cut):
            self._commit(hand, hand.ready)
        self._show(self._protocol.standing())
        self._rested = perf_counter()
        if worker.evaluator and worker.session.is_main and worker.evaluator.due(worker.steps):
            worker.evaluator.now(worker.steps)

    def _restore_buffers(self, hand: _Batch) -> None:
        for index, value in hand.buffers.items():
            self._worker.context.replica.live(index).copy_(value)

    def _commit(self, hand: _Batch, ready: dict[int, GradientReady]) -> None:
        """Every worker comes to the same account of the batch."""
        end, spans = self._end, self._protocol.spans
        for worker, span in spans.items():
            if span in end.counted:  # its gradient was still pending when its worker was lost
                end.counted.remove(span)
                del ready[worker]
            if worker not in ready and span.size:
                end.lost.append(span)
        trained = hand.trained and not hand.dropped
        for each in ready.values():
            made = each.contribution
            made.made = "gradient" if trained else "nothing"
            if hand.dropped or not (trained or made.metrics):
                made.samples, made.skipped, made.weight = 0, made.samples, 0.0
        self._protocol.commit(ready)

    def _close_window(self) -> None:
        self._send_pending("close")
        self._sync.averager.close()
        self._in_window = False
        if spans := self._end.lost + self._end.counted:
            self._feed.requeue(spans, self._protocol.next_batch)
        self._worker.context.replica.open()
        self._protocol.leave(self._end)

    def _note(self, kind: Kind) -> Note:
        line = "" if kind in ("end", "left", "open", "close") else script_line()
        note = Note(kind, self._protocol.version, line, self._steps, form=self._worker.form)
        note.more, note.gathers, self._steps = self._feed.has_more(), self._worker.gathers, []
        return note

    def _meet(
        self, note: Note, load: Terms | Transfer | None = None, trains: bool = False
    ) -> Meeting:
        gradients = None if isinstance(load, Transfer) else load
        hand, worker, start = self._hand, self._worker, perf_counter()
        accounts = note.kind not in ("value", "collective", "terms", "step")
        self._clock_the_rest()
        try:
            worker.session.watchdog.enter("waiting")
            ready = self._account(hand, accounts, gradients or {}) if hand else None
            with self._turn.check.paused():
                meeting = self._sync.meet(note, ready, load)
            self._learn(meeting)
        except BaseException as error:  # the others are past this point, so there is no way back
            self._failure = error
            raise
        finally:
            worker.session.watchdog.enter("script")
        self._rested = perf_counter()
        if hand and hand.ready is None:
            self._started += self._rested - start
        if hand:
            settled = not meeting.asks_for_terms
            with self._turn.check.paused():
                self._apply(hand, meeting, note, trains and settled, accounts and settled)
        return meeting

    def _clock_the_rest(self) -> None:
        """The body's time after its first backward pass, which does not decide the shares."""
        now = perf_counter()
        if self._hand and self._hand.ready is not None:
            self._worker.context.clocks.computing += now - self._rested
        self._rested = now

    def _account(self, hand: _Batch, final: bool, gradients: Terms) -> GradientReady | None:
        made, span = hand.contribution, hand.grant.span
        if hand.ready is None and final:
            made.busy, made.unit = perf_counter() - self._started, made.weight
            self._note_draws(self._piece)
            self._piece = None  # what the body raises from now on is not the fault of its rows
            self._report(made)
            made.sent = made.received = self._sync.averager.traffic(gradients)
            self._measure(made, span)
        wanted = span and (hand.ready is None or hand.careful)
        return GradientReady(made, {}, False) if wanted else None

    def _learn(self, meeting: Meeting) -> None:
        """Whatever decides on the next sync points must follow from the headers alone."""
        notes, worker = meeting.notes.values(), self._worker
        self._follow_members()
        for note in notes if worker.form == "unknown" else ():
            worker.choose_form(note.form)
        self._end.cut |= any(note.kind == "left" for note in notes)
        self._end.exhausted = all(note.more is False for note in notes)
        recalled = any(header.last for header in meeting.headers.values())
        stays = any(note.gathers for note in notes)
        self._end.driven |= any(note.form == "run" for note in notes) and not stays
        self._last |= recalled or self._end.cut or self._end.exhausted or self._end.driven

    def _apply(
        self, hand: _Batch, meeting: Meeting, own: Note, trains: bool, accounts: bool
    ) -> None:
        notes, worker = meeting.notes, self._worker
        ready = {w: header.ready for w, header in meeting.headers.items() if header.ready}
        lost = hand.gathered and not notes.keys() >= self._protocol.spans.keys()
        if accounts or meeting.skippers:
            # A later account has the metrics of `run.step`. A worker lost since still counts.
            hand.ready = (hand.ready or {}) | ready
        hand.careful |= any(note.form != "script" or not note.finite for note in notes.values())
        has_rows = any(each.contribution.samples for each in (hand.ready or {}).values())
        hand.spoiled = lost and not (hand.trained or hand.stepped or meeting.skippers)
        hand.dropped = bool(meeting.skippers) or (trains and not has_rows) or hand.spoiled
        self._last |= hand.spoiled
        hand.trained |= trains and not hand.dropped
        if hand.dropped:  # the workers that have left the body have not had its backward pass
            self._unshared.clear()
        if hand.dropped and (hand.spoiled or own.kind not in ("end", "left")):
            gradients = self._gradients.copy(during_backward=trains or self._in_backward)
            like = notes[meeting.skippers[0]] if meeting.skippers else None
            if hand.spoiled:  # as if a worker had left the body at its very start
                like = Note("end", own.version, gradients=list(gradients))
            hand.rollback = Rollback(worker, gradients, like)

    def _follow_members(self) -> None:
        worker = self._worker
        worker.workers = len(self._protocol.members)
        if self._protocol.main == worker.session.rank:
            worker.session.take_lead()

    def _show(self, standing: Grant) -> None:
        worker = self._worker
        worker.steps = standing.steps
        worker.metrics.follow(standing.metrics)
        worker.guards.check_structure()
        worker.context.optimizers.schedule(standing.steps)
        worker.guards.note_positions()
