"""A pass of a worker whose model is split among a group of processes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.exchange.worker import SplitExchange
from paceline.parallel.task import PieceTask
from paceline.state.replica import Replica
from paceline.worker.cutting.turns import Turn
from paceline.worker.data.feed import Feed
from paceline.worker.pushes.gradients import BodyGradients
from paceline.worker.pushes.passes import PiecePass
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
        self._exchange.lead.piece = lambda: (self.samples, self.batch)
        self._deviates = True  # so that the model is whole after a `break`
        self._batch: Any = None

    def backward(self, x: Any, y: Any, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        self._require_sound()
        worker = self._worker
        if self._piece is None or self.left:
            raise UsageError(
                "under parallel=, run.backward belongs in a loop over run.batches, before run.step."
            )
        scale = worker.scaler.scale if worker.scaler else None
        call = PieceTask(
            worker.context.replica.model, x, y, loss_fn, self._batch, self._weigh, scale
        )
        if not self._weight:  # a mean of nothing, and still a step of training
            self._contribution.made = "gradient"
            return scale(call.loss) if scale else call.loss
        try:
            worker.guards.check_weights()
            with worker.guards.steps.lifted():  # pipedream steps here
                self._backward_pass(lambda: self._exchange.backward(call, worker.steps), None)
            if self._body:
                self._body.losses[-1] = call.loss
            worker.guards.note_weights()
            return call.loss
        except BaseException as error:
            self._failure = error
            raise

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
