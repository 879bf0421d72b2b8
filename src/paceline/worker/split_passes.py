"""A pass of a worker whose model is split among a group of processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from time import perf_counter
from typing import Any

from torch import Tensor

from paceline.coordinator.messages import Raised, Shortage
from paceline.coordinator.rounds import FollowerError
from paceline.errors import UsageError
from paceline.parallel.exchange.worker import SplitExchange
from paceline.parallel.task import PieceTask
from paceline.state.replica import Replica
from paceline.worker.cutting.refusals import PER_WORKER
from paceline.worker.cutting.turns import Turn
from paceline.worker.cutting.weighing import Piece, Weighing
from paceline.worker.data.feed import Feed
from paceline.worker.pushes.gradients import BodyGradients
from paceline.worker.pushes.passes import PiecePass
from paceline.worker.split_check import SplitCheck
from paceline.worker.split_losses import WeighedTask
from paceline.worker.split_trial import Cuts
from paceline.worker.spmd.notes import script_line
from paceline.worker.worker import Worker


class _SpreadGradients(BodyGradients):
    """The group holds the gradients, and `.grad` has stand-ins that refuse any use themselves."""

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        self._replica = replica
        self._stand_ins: set[int] = set()  # those that the script has yet to step with
        self._unstepped = False  # the last body that had a gradient

    def begin_body(self) -> None:
        self.carried, self.used, self._stand_ins = self._unstepped, False, set()

    def present(self, indices: Iterable[int] | None = None) -> dict[int, Tensor]:
        here = self._replica.present.keys()
        return super().present(here if indices is None else here & set(indices))

    def before_backward(self) -> None:
        """`zero_grad` takes only the stand-ins away, and the group keeps the gradients."""
        self.used |= not self._stand_ins <= self.present().keys()

    def after_backward(self) -> None:
        self._stand_ins, self._unstepped = set(self.present()), True

    def before_step(self) -> None:
        self.before_backward()

    def take(self, indices: Sequence[int], scale: Tensor | None) -> None:
        self._stand_ins.difference_update(indices)
        self._unstepped = False

    def put_away(self) -> None:
        pass


class SplitPass(PiecePass):
    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        super().__init__(worker, feed, weigh)
        assert isinstance(worker.exchange, SplitExchange)
        self._exchange = worker.exchange
        self._exchange.lead.explain = self._explain
        self._deviates = True  # so that the model is whole after a `break`
        self._batch: Any = None

    @property
    def shortage(self) -> Shortage | None:
        return self._shortage_of(not self._failure or self._exchange.lead.member.on_rows)

    def _shortage_of(self, on_rows: bool) -> Shortage | None:
        """Some process of the group has run out of memory."""
        worker, steps = self._worker, self._exchange.lead.member.runner.steps
        cuts = on_rows and self._piece and worker.takes_pieces and not steps
        return worker.shortage() if cuts else None

    def _explain(self, error: FollowerError) -> Raised:
        shortage = self._shortage_of(error.on_rows) if error.out_of_memory else None
        text = error.text
        if error.out_of_memory and not shortage:
            text += f". {self._worker.memory.advice(self.has_local_batch)}"
        return Raised(text, error.refusal, self.samples, self.batch, shortage)

    def _cuts_exactly(self) -> bool:
        """Only a trial could tell whether state may change once a piece, and it might refuse."""
        return not self._exchange.has_written

    def backward(self, x: Any, y: Any, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        self._require_sound()
        worker = self._worker
        if self._piece is None or self.left:
            raise UsageError(
                "under parallel=, run.backward belongs in a loop over run.batches, before run.step."
            )
        scale = worker.scaler.scale if worker.scaler else None
        model = worker.context.replica.model
        call = PieceTask(model, x, y, loss_fn, self._batch, self._weigh, scale)
        if not self._weight:  # a mean of nothing, and still a step of training
            self._contribution.made = "gradient"
            return scale(call.loss) if scale else call.loss
        with self._irrevocably():
            worker.guards.check_weights()
            losses = list(self._body.losses) if self._body else []
            if any(cuts := self._cuts(call.size)):
                call = self._compute_in_parts(call, cuts)
            else:
                self._compute(call)
            if self._body:  # the passes that have timed the layers do not count
                added = (losses.pop() or 0.0) if worker.summand and losses else 0.0
                self._body.losses = [*losses, call.loss + added]
            worker.guards.note_weights()
            return call.loss

    def _cuts(self, size: int) -> Cuts:
        """None count under `per_worker=True`, or where each micro-batch makes its own update."""
        worker, share, runner = self._worker, self.share, self._exchange.lead.member.runner
        if worker.per_worker or runner.steps:
            return Cuts(False, False)
        partial = share.rows < share.size
        in_pieces = partial and bool(self._feed.most)
        # A group that is alone gets a part of a batch after it has lost the others.
        return Cuts(
            runner.cuts(size) or in_pieces, partial and (worker.workers > 1 or not in_pieces)
        )

    def _compute(self, call: PieceTask) -> None:
        with self._worker.guards.steps.lifted():  # pipedream steps here
            self._backward_pass(lambda: self._exchange.backward(call, self._worker.steps), None)

    def _compute_in_parts(self, plain: PieceTask, cuts: Cuts) -> WeighedTask:
        worker, share, size = self._worker, self.share, plain.size
        check = worker.split_check = worker.split_check or SplitCheck(worker.context.replica)
        piece = Piece(size, share.rows, share.size) if share.size else Piece(size, size, size)
        given = {each.name: getattr(plain, each.name) for each in fields(plain)}
        call = WeighedTask(
            **given, losses=check.losses, piece=piece, line=script_line(), step=worker.steps
        )
        if worker.context.replica.lender:  # so that the trial reads no weight from its origin
            self._exchange.arrange(call)
        check.before(call, cuts, self._whole_model)
        self._compute(call)
        check.after(call, cuts, self._whole_model)
        if not self._weigh and (share.size or not call.weight):
            self._note_weight(call, cuts)
        return call

    def _note_weight(self, call: WeighedTask, cuts: Cuts) -> None:
        first = self._turn.weighing
        if not (first and first.weight):
            worker = self._worker
            self._turn = Turn(worker.cutting, call.piece, worker.steps, self._weight)
            self._turn.weighing = Weighing(call.weight)
            return
        counts = first.weight, call.weight
        by_rows = all(count % call.size == 0 for count in counts)
        if call.piece.planned < call.piece.batch and not (by_rows or math.isclose(*counts)):
            raise UsageError(
                f"the loss of run.backward at {call.line} is a mean over {call.weight:g}, and an "
                f"earlier one of the same piece over {first.weight:g}, so no one weight makes the "
                f"pieces add up to the batch. Use one group, and no micro_batch=. {PER_WORKER}"
            )

    @contextmanager
    def _whole_model(self) -> Iterator[None]:
        """For a check, whose time must not count against this group's speed."""
        start, watchdog = perf_counter(), self._worker.session.watchdog
        watchdog.enter("script")
        with self._exchange.whole():
            yield
        self._started += perf_counter() - start

    def show_committed(self) -> None:
        if not self._over:
            self._worker.guards.check_weights()
            self._exchange.fetch_committed()
            self._worker.guards.note_weights()

    def _body_gradients(self) -> BodyGradients:
        return _SpreadGradients(self._worker.context.replica)

    def _has_gradient(self, indices: list[int]) -> bool:
        """Another process may have it."""
        return True

    def _has_finite_gradient(self) -> bool:
        """Only the processes that hold it could tell whether it is finite."""
        return self._worker.context.gradients.present

    def _owns_settings(self) -> bool:
        """A lone group runs the body once for each batch, and steps with its lead's settings."""
        return self._worker.workers == 1 and not self._worker.context.optimizers.batch_schedulers

    def _begin_piece(self, batch: Any) -> None:
        self._batch = batch
        super()._begin_piece(batch)

    def _weigh_piece(self, batch: Any) -> None:
        """`run.backward` weighs each micro-batch."""
        self._turn = Turn(self._worker.cutting, None, 0, self._weight)

    def _finish_piece(self) -> None:
        self._batch = None
        super()._finish_piece()

    def _hold(self) -> None:
        with suppress(UsageError):  # the group is lost, which the next call on the run will say
            super()._hold()
