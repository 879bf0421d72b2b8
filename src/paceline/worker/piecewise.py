"""The step engine when the loop's body runs once for each piece, as under `run.step`.

1. Take a lease of rows, cut it into pieces, and yield each (`_run`).
2. During backward, let the gradients leave if the lease is one piece (`_listener`).
3. At `run.step`, add the piece's gradient to the lease's by its weight (`_count_piece`).
4. After the last piece, check that the gradient is finite (`_complete_contribution`).
5. Hand it to the exchange, which makes the update and brings the next lease (`_hand_over`).
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.comm.local import LocalExchange
from paceline.coordinator.messages import Grant, Span
from paceline.errors import UsageError
from paceline.state.devices import Later
from paceline.state.gradients import all_finite
from paceline.worker.cutting.pieces import PieceTurn
from paceline.worker.cutting.turns import Turn
from paceline.worker.data.feed import EXHAUSTED, NO_ROWS, Feed
from paceline.worker.passes import Pass
from paceline.worker.spmd.collectives import Collectives, refusal
from paceline.worker.spmd.hooks import Backward, intercepting_backward
from paceline.worker.worker import Worker


class PiecewisePass(Pass):
    _can_meet = False  # the pass can go on with a body that runs once for each batch

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        self._pieces: deque[Span] = deque()  # what remains of the lease
        self._cut: PieceTurn | None = None  # while the body runs on a part of a batch
        self._fresh = True  # the lease is one piece, and the start of a contribution
        self._resuming = False  # the lease has yet to be given the worker's own buffers
        self._initial: dict[str, bytes] = {}  # what a piece has set before it was given up
        self._stepped_pieces = self._unstepped = 0  # that have had a gradient

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        self._worker.choose_form("script")  # which is refused if the script calls `run.step`
        raise UsageError("optimizer.step() belongs in the body of the loop over run.batches.")

    def total(self, values: list[float], mean: bool) -> list[float]:
        if self._has_pieces():
            raise UsageError(
                f"run.mean and run.sum are over a whole batch, and under {self._worker.setting} "
                "this loop's body runs once for each piece of one. Read the mean from run.metrics, "
                "which has the loss and any number that is passed to run.step."
            )
        return values

    def collectives(self, user: str) -> Collectives | None:
        if self._has_pieces():
            raise refusal(user, self._worker.setting, bool(self._worker.micro_batch))
        return None

    def _has_pieces(self) -> bool:
        worker, cuts = self._worker, self._worker.context.strategy._cuts
        return bool(worker.most_rows) or (cuts and type(worker.exchange) is not LocalExchange)

    def _run(self) -> Iterator[Any]:
        def weighed(backward: Backward, root: Tensor | None) -> Any:
            result = self._cut.backward_pass(backward, root) if self._cut else backward()
            self._worker.context.gradients.flush()
            return result

        worker = self._worker
        hooks = intercepting_backward(weighed, worker.script)
        with hooks if self._has_pieces() else nullcontext():
            while self._goes_on_in_pieces():
                if (batch := self._load_piece()) is EXHAUSTED or batch is NO_ROWS:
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

    def _goes_on_in_pieces(self) -> bool:
        return bool(self._pieces) and not self._worker.session.stopped

    def _await_lease(self) -> Grant:
        grant = super()._await_lease()
        self._feed.most = self._most_rows(grant)
        self._pieces = deque(() if grant.span is None else self._feed.cut(grant.span, grant.ahead))
        self._fresh, self._resuming = len(self._pieces) == 1 and not grant.append, True
        return grant

    def _most_rows(self, grant: Grant) -> int | None:
        worker, memory, bounds = self._worker, self._worker.memory, [self._worker.most_rows]
        may_cut = memory.guarded and self._cuts_exactly() and not worker.cutting.has_batch_norm
        if grant.caution and grant.span and may_cut and worker.takes_pieces and self._has_pieces():
            main = worker.session.is_main
            bounds += memory.after_loss(grant.caution, grant.span.batch, grant.steps, main)
        return min(filter(None, bounds), default=None)

    def _cuts_exactly(self) -> bool:
        return self._worker.cutting.check.repeatable

    def _load_piece(self) -> Any:
        self._enter_piece(piece := self._pieces.popleft())
        batch, self._size = self._feed.load(piece)
        self._worker.memory.in_hand = self._size if piece.size else 0
        if self._feed.unfinished:
            self._pieces.appendleft(piece)
            self._fresh = False
        return batch

    def _begin_piece(self, batch: Any) -> None:
        worker = self._worker
        self._committed.hide()
        if worker.local and self._resuming:
            worker.local.resume(self._contribution.worker, self._leases.grant.fetch)
            self._resuming = False
        self._weight = self._weight_of(batch)
        worker.context.gradients.begin(self._listener(self._weight))
        self._reports.note_streams()

    def _weigh_piece(self, batch: Any) -> None:
        worker = self._worker
        is_cut = self._has_pieces() and bool(worker.micro_batch or not self.share.whole)
        if not is_cut:
            self._turn = Turn(worker.cutting, None, 0, self._weight)
            return
        self._turn = turn = self._new_turn(batch, is_cut)
        parameters, can_meet = worker.cutting.parameters, self._can_meet and not worker.micro_batch
        self._cut = PieceTurn(turn, parameters, self._can_redo, can_meet, self._on_weight)

    def _is_piece(self) -> bool:
        return self._cut is not None

    def _stop_weighing(self) -> None:
        super()._stop_weighing()
        self._cut = None

    def _on_weight(self, weight: float | Later[float] | None) -> None:
        gradients = self._worker.context.gradients
        if callable(weight):
            gradients.listen_later(cache(lambda: self._listener(weight())))
        elif weight != self._weight:
            gradients.listen(self._listener(weight))

    def _listener(self, weight: float | None) -> Callable[[int, Tensor], None] | None:
        if not (self._fresh and weight):
            return None
        return self._worker.exchange.listener(weight / self._leases.loss_scale, weight)

    def _commit(self, metrics: Later[dict[str, float]]) -> None:
        self._committed.require_no_gradient_since()
        if self._cut and self._cut.must_meet():
            self._worker.metrics.add(metrics(), 0.0, self._contribution)  # to be read back
            self._give_up_piece(self._cut)
        else:
            self._count_piece(metrics)
            self._finish_piece()

    def _count_piece(self, metrics: Later[dict[str, float]]) -> None:
        worker, contribution, turn = self._worker, self._contribution, self._turn
        self._end_turn()
        if self._cut and self._cut.redo:
            self._redo_in_two()
            return
        self._count_step()
        weight = turn.weighing.weight if turn.weighing else self._weight
        contribution.samples += self._size
        self._note_gradient()
        if weight:
            worker.context.gradients.absorb(weight / self._leases.loss_scale)
            contribution.weight += weight
        else:  # a mean of nothing, which is NaN
            worker.context.gradients.discard()
        worker.metrics.put_off(lambda: turn.add_metrics(metrics(), worker.metrics, contribution))

    def _give_up_piece(self, cut: PieceTurn) -> None:
        """No worker's piece of this batch counts, and the body runs on it again."""
        self._worker.must_meet |= cut.has_denominators
        self._initial = cut.initial()
        self._turn = Turn(self._worker.cutting, None, 0, 0.0)  # that of the redo will be checked
        self._stop_weighing()
        self._worker.context.gradients.discard()
        self._worker.context.gradients.reset()
        self._leases.changed_buffers = self._worker.context.replica.changed_buffers()
        self._ask_to_meet()

    def _ask_to_meet(self) -> None:
        span, self._piece = self._leases.grant.span, None
        assert span
        asking = self._contribution = self._reports.blank(self._contribution.waited)
        asking.must_meet, asking.skipped = True, span.size
        self._hand_over()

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

    def _finish_unstepped(self) -> None:
        """The body has ended without `run.step`."""
        self._note_gradient()
        counts = not self._turn.weighing or self._turn.weighing.weight
        if self._worker.form == "run" and counts and self._has_finite_gradient():
            self._unstepped += 1
        self._worker.context.gradients.discard()
        self._contribution.skipped += self._size
        self._finish_piece()

    def _count_step(self) -> None:
        """A few pieces may be left out, as for a loss that is not finite, but not half."""
        self._stepped_pieces += 1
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

    def _note_gradient(self) -> None:
        if self._worker.context.gradients.present:
            self._contribution.made = "gradient"

    def _finish_piece(self) -> None:
        piece, self._piece = self._piece, None
        self._worker.memory.done()
        self._rested = perf_counter()
        self._contribution.busy += self._rested - self._started
        self._worker.session.watchdog.enter("script")
        self._reports.add_draws(self._contribution, piece)
        if not self._pieces:
            self._complete_contribution()
            self._hand_over()
            self._evaluate_if_due()

    def _complete_contribution(self) -> None:
        worker, contribution = self._worker, self._contribution
        gradients = worker.context.gradients
        self._committed.hide()
        worker.guards.check_settings()
        check_weights = worker.guards.check_weights_later()
        changed_buffers = worker.context.replica.changed_buffers_later()
        worker.exchange.read_ahead()
        # The one wait for a GPU, which brings all of the above too. It cannot come a step later,
        # since it decides whether the optimizers and the schedulers step, and `run.steps` grows.
        contribution.finite = gradients.finite()
        check_weights()
        changed = self._leases.changed_buffers = changed_buffers()
        worker.metrics.catch_up()
        contribution.unit = gradients.unit
        contribution.attends = worker.attends
        if contribution.finite and contribution.samples:
            buffers = changed if gradients.unit else []
            contribution.touched = sorted(gradients.held) + buffers
            if buffers and contribution.made == "nothing":
                contribution.made = "buffers"
        self._reports.add_state(contribution)
        if not self._leases.grant.fetch:  # after steps of its own, its weights are meant to differ
            contribution.weights = []
        worker.context.clocks.computing += perf_counter() - self._rested
        worker.session.watchdog.enter("waiting")

    def _hand_over(self) -> None:
        """Answer the lease, and wait for the next."""
        self._leases.submit(self._contribution)
        self._await_lease()
