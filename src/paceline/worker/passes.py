"""One worker's way through a pass: take a lease, yield its pieces, hand over what they made."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from paceline.comm.local import LocalExchange
from paceline.coordinator.messages import FLUSH, Contribution, Grant, Hold, Span
from paceline.errors import RunFailed, UsageError
from paceline.net.link import Link
from paceline.optim.rule import inner
from paceline.state import randomness, schedulers
from paceline.state.gradients import all_finite
from paceline.strategies import Sync
from paceline.worker.cutting.pieces import PieceTurn
from paceline.worker.cutting.turns import Turn
from paceline.worker.cutting.weighing import Piece
from paceline.worker.data.feed import EXHAUSTED, NO_ROWS, Feed, LocalFeed
from paceline.worker.edits import postpone_edits
from paceline.worker.endings import is_breaking
from paceline.worker.spmd.collectives import Collectives, refusal
from paceline.worker.spmd.hooks import Backward, intercepting_backward
from paceline.worker.variables.rows import Group, Share
from paceline.worker.worker import Worker

COMPARE_EVERY = 16  # updates, between those for which `coordinator.agreement` gets its numbers


class Pass:
    _keeps_buffers = False  # as the body has left them, when the script leaves its loop

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        self.cut = False  # whether some worker ended it early
        self.idle = False  # whether it has ended without a gradient, as validation does
        self.left = False  # whether the script is no longer in the loop
        self.broken_off = False  # surely by `break`, and not by an exception
        self._worker = worker
        self._feed = feed
        self._weigh = weigh
        self._over = False
        self._pieces: deque[Span] = deque()  # what remains of the lease
        self._piece: Span | None = None  # being loaded or computed
        self._size = 0
        self._weight = 0.0
        self._turn = Turn(worker.cutting, None, 0, 0.0)
        self._cut: PieceTurn | None = None  # while the body runs on a part of a batch
        self._loss_scale = 1.0
        self._started = self._rested = 0.0  # when the piece began, and the script last had a turn
        self._fresh = True  # the lease is one piece, and the start of a contribution
        self._changed_buffers: list[int] = []
        self._contribution = self._blank(0.0)
        self._model_when_left: str | None = None
        self._failure: BaseException | None = None  # which left a step half made
        self._local = worker.local
        self._grant = Grant(None, 0, 0, {})
        self._resuming = False  # the lease has yet to be given the worker's own buffers
        alone = type(worker.exchange) is LocalExchange  # with nothing to look ahead of
        self._deviates = worker.context.deviates and not alone
        self._own: list[Tensor] = []  # the tensors to compute on, while the committed are shown
        self._gradients_when_shown: list[object] = []
        self._leases = 0
        self._stepped_pieces = self._unstepped = 0  # that have had a gradient
        self._compares = False  # this lease is one whose weights and draws are compared
        self._origins: dict[str, tuple[object, bool]] = {}  # of the streams, as the piece began
        self._seed: int | None = None  # of torch's stream, likewise

    def pieces(self) -> Iterator[Any]:
        worker = self._worker
        worker.metrics.open()
        worker.cutting.check.teachers.forget()
        try:
            self._await_lease(first=True)
            yield from self._run()
        except GeneratorExit:
            self._stop_weighing()
            self.broken_off = is_breaking(sys._getframe())
            self._hold()
            raise
        finally:
            if not self.left:  # or another pass may have begun
                self._stop_weighing()
                worker.guards.steps.body = None
                worker.session.watchdog.enter("script")
            self.left = True

    def _run(self) -> Iterator[Any]:
        def weighed(backward: Backward, root: Tensor | None) -> Any:
            return self._cut.backward_pass(backward, root) if self._cut else backward()

        hooks = intercepting_backward(weighed, self._worker.script)
        with hooks if self._has_pieces() else nullcontext():
            yield from self._run_pieces()

    def _run_pieces(self) -> Iterator[Any]:
        worker = self._worker
        while self._pieces and not worker.session.stopped:
            self._piece = piece = self._pieces.popleft()
            self._enter_piece(piece)
            batch, self._size = self._feed.load(piece)
            if self._feed.unfinished:
                self._pieces.appendleft(piece)
                self._fresh = False
            if batch is EXHAUSTED or batch is NO_ROWS:
                self._contribution.exhausted = batch is EXHAUSTED
                self._finish_piece()
                continue
            self._begin_piece(batch)
            worker.guards.steps.begin_piece()
            self._weigh_piece(batch)
            yield batch
            del batch
            self._after_body()
            if self._piece:
                self._finish_unstepped()

    def _enter_piece(self, piece: Span) -> None:
        worker = self._worker
        self._started = perf_counter()
        worker.context.clocks.aside += self._started - self._rested
        # A new size may bring a compilation, and local data may be slow to begin.
        usual = piece.size in worker.sizes and (piece.size or self._leases > 1)
        worker.sizes.add(piece.size)
        worker.session.watchdog.enter("piece" if usual else "script")

    def _after_body(self) -> None:
        self._worker.guards.steps.body = None
        if not self.left:
            self._end_turn()
            self._stop_weighing()
        self._require_sound()
        if self.left:
            raise UsageError(
                "a loop over run.batches went on after another had begun. Take them one "
                "after the other, and iterate a validation loader directly."
            )

    def _finish_unstepped(self) -> None:
        """The body has ended without `run.step`."""
        self._note_gradient()
        counts = not self._turn.weighing or self._turn.weighing.weight
        if self._worker.form == "run" and counts and self._has_finite_gradient():
            self._unstepped += 1
        self._worker.context.gradients.discard()
        self._contribution.skipped += self._size
        self._finish_piece()

    def _refuse_accumulation(self) -> None:
        """A few pieces may be left out, as for a loss that is not finite, but not half."""
        if self._stepped_pieces >= 2 and self._unstepped >= max(4, self._stepped_pieces):
            raise UsageError(
                "the loop calls backward() in many turns without run.step, and those gradients "
                "are dropped. To accumulate, give the loader the larger batch, pass "
                "micro_batch= to join and call run.step in every turn. Or call "
                "optimizer.step() in its place, and count batches as in one process."
            )

    def _has_finite_gradient(self) -> bool:
        gradients = [each.grad for each in self._worker.cutting.parameters if each.grad is not None]
        return bool(gradients) and all_finite(gradients)

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        """The body has called `step` on that optimizer. `step` makes the real call."""
        self._worker.choose_form("script")  # which is refused if the script calls `run.step`
        raise UsageError("optimizer.step() belongs in the body of the loop over run.batches.")

    def total(self, values: list[float], mean: bool) -> list[float]:
        """Their sums or means over the batch's rows, if the body has all of those."""
        worker = self._worker
        if self._has_pieces():
            raise UsageError(
                f"run.mean and run.sum are over a whole batch, and under {worker.setting} this "
                "loop's body runs once for each piece of one. Read the mean from run.metrics, "
                "which has the loss and any number that is passed to run.step."
            )
        return values

    def collectives(self, user: str) -> Collectives | None:
        """For `user`, which needs all of the batch's rows. None if this worker has them."""
        if self._has_pieces():
            raise refusal(user, self._worker.setting, bool(self._worker.micro_batch))
        return None

    def _has_pieces(self) -> bool:
        worker, strategy = self._worker, self._worker.context.strategy
        cuts = isinstance(strategy, Sync) and strategy.split
        return bool(worker.micro_batch) or (cuts and type(worker.exchange) is not LocalExchange)

    @property
    def steps_made(self) -> int:
        """With the batch in hand, if its gradient is in."""
        return self._worker.steps

    @property
    def samples(self) -> str | None:
        """Those of the piece in hand, for an error message."""
        return self._feed.describe(self._piece) if self._piece else None

    @property
    def batch(self) -> int | None:
        return self._piece.batch if self._piece else None

    @property
    def share(self) -> Share:
        """Where in its batch the piece in hand lies."""
        assert self._piece
        rows, size = self._feed.locate(self._piece)
        return Share(*rows, size) if size else Share(rows.batch, 0, self._size, 0)

    @property
    def group(self) -> Group | None:
        """None unless all workers run the body for the batch in hand."""
        return None

    def step(self, metrics: dict[str, float]) -> None:
        self._require_sound()
        self._worker.choose_form("run")
        if self._piece is None or self.left:
            raise UsageError(
                "run.step was called twice for one piece, or after its loop. Call it once in the "
                "loop over run.batches, after the last backward()."
            )
        self._worker.guards.check_scaled()
        try:
            if self._own and self._gradient_stamps() != self._gradients_when_shown:
                raise UsageError(
                    "run.every loaded the committed weights before backward(), and under "
                    "this strategy or codec a piece must be computed on others. Call "
                    "run.every after run.step."
                )
            with self._worker.guards.steps.lifted():
                self._count_piece(metrics)
                self._finish_piece()
        except BaseException as error:
            self._failure = error
            raise

    def show_committed(self) -> None:
        """Load the committed model, if the worker has another, until its next piece."""
        worker = self._worker
        if self._deviates and not (self._over or self._own):
            worker.guards.check_weights()
            self._own = [tensor.clone() for tensor in self._overwritten()]
            self._gradients_when_shown = self._gradient_stamps()
            self._load_committed()
            worker.guards.note_weights()

    def _load_committed(self) -> None:
        replica = self._worker.context.replica
        self._worker.exchange.fetch_committed()
        replica.restore_buffers(replica.buffers)

    def _overwritten(self) -> list[Tensor]:
        """All that `_load_committed` writes to."""
        replica = self._worker.context.replica
        live = [replica.live(entry.index) for entry in replica.layout.entries]
        return live + replica.committed[replica.buffers.start :]

    def _gradient_stamps(self) -> list[object]:
        gradients = [parameter.grad for parameter in self._worker.context.replica.parameters]
        return [None if each is None else (id(each), each._version) for each in gradients]

    def _hide_committed(self) -> None:
        worker = self._worker
        worker.guards.check_weights()
        for tensor, value in zip(self._overwritten(), self._own, strict=True):
            tensor.copy_(value)
        self._own = []
        worker.guards.note_weights()

    def _require_sound(self) -> None:
        """A script that catches an error from `run.step` must not train on."""
        if self._failure:
            raise self._failure

    def _count_piece(self, metrics: dict[str, float]) -> None:
        worker, contribution, turn = self._worker, self._contribution, self._turn
        self._end_turn()
        if self._cut and self._cut.redo:
            self._redo_in_two()
            return
        self._stepped_pieces += 1
        self._refuse_accumulation()
        weight = turn.weighing.weight if turn.weighing else self._weight
        contribution.samples += self._size
        self._note_gradient()
        if weight:
            worker.context.gradients.absorb(weight / self._loss_scale)
            contribution.weight += weight
        else:  # a mean of nothing, which is NaN
            worker.context.gradients.discard()
        turn.add_metrics(metrics, worker.metrics, contribution)

    def _new_turn(self, batch: Any, is_cut: bool) -> Turn:
        """Just before the body, since all of torch's operations may be recorded from then on."""
        worker, share = self._worker, self.share
        piece = Piece(self._size or share.rows, share.rows, share.size)
        cut = piece if is_cut and share.size and share.rows else None
        given = self._weigh is not None
        turn = Turn(worker.cutting, cut, worker.steps, self._weight, given, worker.per_worker)
        if turn.record(batch, worker.workers):  # which takes longer, and puts off any compilation
            worker.session.watchdog.enter("script")
            worker.sizes.clear()
        return turn

    def _weigh_piece(self, batch: Any) -> None:
        worker = self._worker
        is_cut = self._has_pieces() and bool(worker.micro_batch or not self.share.whole)
        if not is_cut:
            self._turn = Turn(worker.cutting, None, 0, self._weight)
            return
        self._turn = turn = self._new_turn(batch, is_cut)
        parameters = worker.cutting.parameters
        self._cut = PieceTurn(turn, parameters, self._can_redo, self._on_weight)

    def _on_weight(self, weight: float | None) -> None:
        if weight != self._weight:
            self._worker.context.gradients.listen(self._listener(weight))

    def _can_redo(self) -> bool:
        least = 4 if self._worker.cutting.has_batch_norm else 2
        return self._size >= least and not self._contribution.samples

    def _redo_in_two(self) -> None:
        piece, context = self._piece, self._worker.context
        assert piece
        context.gradients.discard()
        context.replica.restore_buffers(context.replica.changed_buffers())
        middle = piece.start + piece.size // 2
        later = [piece._replace(start=middle), *[each for each in self._pieces if each != piece]]
        self._pieces = deque([*self._feed.cut(piece._replace(stop=middle), later), *later])
        self._fresh = False

    def _end_turn(self) -> None:
        self._turn.finish(shares_initial=not self._cut, micro_batch=bool(self._worker.micro_batch))
        self._started += self._turn.take_seconds()

    def _stop_weighing(self) -> None:
        self._worker.cutting.check.close()
        self._cut = None

    def _note_gradient(self) -> None:
        if self._worker.context.gradients.present:
            self._contribution.made = "gradient"

    def end(self) -> None:
        """Tell the coordinator that the loop has ended, and end the pass for all if it has not."""
        worker = self._worker
        self._stop_weighing()
        self._require_sound()
        self.left = True
        self._piece = worker.guards.steps.body = None
        if self._over:
            worker.session.end_pass()
            return
        if worker.form != "script":
            worker.context.gradients.discard()
        restore_edits = postpone_edits(
            worker, self._model_when_left
        )  # first: once told, a server may write the weights
        if not (self._grant.spmd or self._keeps_buffers):
            self._changed_buffers = worker.context.replica.changed_buffers()
        worker.session.end_pass()
        self._await_lease()
        restore_edits()

    def _begin_piece(self, batch: Any) -> None:
        worker = self._worker
        if self._own:
            self._hide_committed()
        if self._local and self._resuming:
            self._local.resume(self._contribution.worker, self._grant.fetch)
            self._resuming = False
        self._weight = self._weight_of(batch)
        worker.context.gradients.begin(self._listener(self._weight))
        self._note_streams()

    def _listener(self, weight: float | None) -> Callable[[int, Tensor], None] | None:
        if not (self._fresh and weight):
            return None
        return self._worker.exchange.listener(weight / self._loss_scale, weight)

    def _weight_of(self, batch: Any) -> float:
        weight = float(self._weigh(batch)) if self._weigh else float(self._size)
        if not 0 <= weight < math.inf:
            raise UsageError(
                f"weight= gave {weight}. It must give the loss's denominator, 0 or more."
            )
        return weight

    def _note_streams(self) -> None:
        if self._worker.recovery:
            self._seed = torch.initial_seed()
            self._origins = randomness.origins() if self._compares else {}

    def _note_draws(self, piece: Span | None) -> None:
        """The body may have seeded the generators, and every worker's body in the same way."""
        for name, (origin, drawn) in randomness.origins().items() if self._origins else ():
            if drawn and origin != self._origins.get(name, (None,))[0]:
                owner = self._worker.session.rank if isinstance(self._feed, LocalFeed) else piece
                self._contribution.draws[f"{name}:{origin}"] = str(owner)
        if self._seed not in (None, torch.initial_seed()):
            randomness.reseed(self._worker.session.rank, self._worker.steps)

    def _finish_piece(self) -> None:
        worker, contribution = self._worker, self._contribution
        gradients = worker.context.gradients
        piece, self._piece = self._piece, None
        self._rested = perf_counter()
        contribution.busy += self._rested - self._started
        worker.session.watchdog.enter("script")
        self._note_draws(piece)
        if self._pieces:
            return
        if self._own:
            self._hide_committed()
        worker.guards.check_settings()
        worker.guards.check_weights()
        self._changed_buffers = worker.context.replica.changed_buffers()
        contribution.finite = gradients.finite()
        contribution.unit = gradients.unit
        contribution.attends = worker.attends
        if contribution.finite and contribution.samples:
            buffers = self._changed_buffers if gradients.unit else []
            contribution.touched = sorted(gradients.held) + buffers
            if buffers and contribution.made == "nothing":
                contribution.made = "buffers"
        self._report(contribution)
        if not self._grant.fetch:  # after steps of its own, its weights are meant to differ
            contribution.weights = []
        worker.context.clocks.computing += perf_counter() - self._rested
        worker.session.watchdog.enter("waiting")
        self._submit()
        self._await_lease()
        evaluator = worker.evaluator
        if evaluator and worker.session.is_main and (self._over or evaluator.due(worker.steps)):
            evaluator.now(worker.steps, self.show_committed)

    def _report(self, contribution: Contribution) -> None:
        """Add what the coordinator compares among the workers."""
        worker = self._worker
        if worker.recovery:
            worker.recovery.report(contribution, self._compares)
            if self._compares and worker.context.strategy._lockstep:
                contribution.teachers = worker.cutting.check.teachers.changed(worker.steps)

    def _submit(self) -> None:
        worker, contribution, span = self._worker, self._contribution, self._grant.span
        if self._local:
            self._local.take(contribution, self._grant.keep)
            # Or its own linger.
            worker.exchange.updated_buffers.update(worker.context.replica.buffers)
        if worker.context.strategy._probes and contribution.touched:
            held, weights = worker.context.gradients.held, worker.context.replica.committed
            contribution.squared = inner(held, held)
            contribution.read = inner(held, dict(enumerate(weights)))
        self._measure(contribution, span, worker.exchange.count_bytes)
        worker.exchange.submit(contribution)

    def _measure(
        self,
        contribution: Contribution,
        span: Span | None,
        count_bytes: Callable[[Contribution], None] = lambda contribution: None,
    ) -> None:
        worker = self._worker
        if span and (contribution.samples or contribution.skipped):
            contribution.batches = self._feed.batches_in(span)
            contribution.share = self._feed.share_of(span)
        self._feed.report(contribution)
        if isinstance(channel := worker.session.channel, Link):
            contribution.round_trip, contribution.kept = channel.round_trip, self._grant.keep
        count_bytes(contribution)
        if worker.recovery:  # it is live
            worker.context.clocks.empty_into(contribution)
        if worker.pace:
            worker.pace(contribution)

    def _await_lease(self, first: bool = False) -> None:
        watchdog = self._worker.session.watchdog
        watchdog.enter("waiting")
        try:
            if first:
                self._open_exchange()
            self._take_lease()
        finally:
            watchdog.enter("script")

    def _take_lease(self) -> None:
        worker, start = self._worker, perf_counter()
        while (grant := self._follow_run(start)).span is None:
            if grant.spmd:
                self._rested = perf_counter()
                return
            if not self._outlasts(grant):
                self._close(grant)
                return
        if worker.recovery:
            worker.recovery.answer()
        if worker.on_lease:
            worker.on_lease()
        worker.guards.note_weights()
        self._leases += 1
        self._compares = self._leases <= 2 or not grant.version % COMPARE_EVERY
        self._pieces = deque(self._feed.cut(grant.span, grant.ahead))
        self._fresh = len(self._pieces) == 1 and not grant.append
        self._resuming, self._rested = True, perf_counter()

    def _outlasts(self, grant: Grant) -> bool:
        """Whether the pass goes on, after a pause. If not, the exchange is closed."""
        exchange, recovery = self._worker.exchange, self._worker.recovery
        stays_open = grant.pause and exchange.stays_open
        if not stays_open:
            self._close_exchange()
        goes_on = bool(grant.pause and recovery and recovery.attend())
        if goes_on:
            (exchange.carry_on if stays_open else self._open_exchange)()
        elif stays_open:
            self._close_exchange()
        return goes_on

    def _follow_run(self, start: float) -> Grant:
        """Wait for a grant, and bring the model and the schedule to where the run stands."""
        worker = self._worker
        context, exchange = worker.context, worker.exchange
        while (grant := self._next_grant()).span == FLUSH:
            self._contribution = self._blank(0.0)
            self._submit()
        self._contribution = self._blank(perf_counter() - start)
        if not grant.append:
            context.gradients.reset()
            context.replica.restore_buffers(exchange.updated_buffers.union(self._changed_buffers))
            exchange.updated_buffers.clear()
        worker.steps, worker.workers = grant.steps, grant.workers
        self._feed.release(grant.settled)
        worker.metrics.follow(grant.metrics)
        schedulers.follow(context.optimizers, grant.schedulers)
        context.optimizers.schedule(grant.steps if grant.scheduled is None else grant.scheduled)
        worker.guards.note_settings()
        if grant.loss_scale is not None and worker.form != "script":
            self._loss_scale = grant.loss_scale
            worker.scaler.load_state_dict(worker.scaler.state_dict() | {"scale": grant.loss_scale})
        return grant

    def _next_grant(self) -> Grant:
        # Work is granted ahead, before the coordinator has heard that the loop has ended.
        while ((grant := self._worker.exchange.next_grant()).span or grant.spmd) and self.left:
            if grant.spmd:
                self._run_out()
        self._grant = grant
        if self._local and grant.span:
            self._local.granted(self._worker.session.rank, grant)
        return grant

    def _run_out(self) -> None:
        raise NotImplementedError

    def _blank(self, waited: float) -> Contribution:
        return Contribution(
            self._worker.session.rank, 0, 0.0, 0.0, [], {}, made="nothing", waited=waited
        )

    def _open_exchange(self) -> None:
        self._worker.context.replica.open()
        self._worker.exchange.open()
        if self._local:
            self._local.open()

    def _close_exchange(self) -> None:
        self._own, self._changed_buffers = [], []
        self._worker.guards.forget_weights()
        self._worker.exchange.close()
        if self._local:
            self._local.close()

    def _close(self, grant: Grant) -> None:
        self._over, self.cut, self.idle = True, grant.cut, grant.idle
        self._worker.metrics.close()
        self._pieces.clear()
        self._feed.finish(grant.settled, ended=not grant.cut)
        self._feed.close()
        self._worker.session.pass_closed()

    def _hold(self) -> None:
        """The loop was left by `break` or by an exception. The next call on the run shows which."""
        worker = self._worker
        if not (self._over or self._failure or self.left):
            worker.session.channel.send(Hold())
            if self._deviates or worker.guards.shared:  # the script may now read or edit the model
                with suppress(RunFailed):  # which the next call on the run will meet too
                    self._load_committed()
            self._model_when_left = worker.context.replica.digest()
