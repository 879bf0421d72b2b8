"""Weighs the losses of a piece where workers cannot meet in the body, as under `run.step`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from paceline.errors import UsageError
from paceline.state.devices import Later, item_later
from paceline.worker.cutting import state
from paceline.worker.cutting.losses import Loss
from paceline.worker.cutting.meetings import SharedTurn
from paceline.worker.cutting.turns import Turn
from paceline.worker.cutting.weighing import Weighing
from paceline.worker.spmd.hooks import Backward


class PieceTurn:
    """Args:
    can_redo: whether the piece could be done again as two.
    can_meet: whether the batch could be done again by workers that meet in the body.
    on_weight: hears the piece's weight before its first backward pass, or None if the gradient
        must not leave during that pass.
    """

    def __init__(
        self,
        turn: Turn,
        parameters: list[Tensor],
        can_redo: Callable[[], bool],
        can_meet: bool,
        on_weight: Callable[[float | Later[float] | None], None],
    ) -> None:
        self.turn = turn
        self.redo = False  # two sizes must show how the loss depends on the rows
        self._parameters, self._can_redo, self._on_weight = parameters, can_redo, on_weight
        self.has_denominators = False  # that differ, so that the workers must add each up first
        self.may_edit = False  # the piece's own gradient is stepped with, so it may be clipped
        self._can_meet = can_meet
        self._in_backward = False

    def must_meet(self) -> bool:
        """At `run.step`: whether only workers that meet in the body can do justice to the batch."""
        check = self.turn.check
        if self.has_denominators or not (self._can_meet and (tape := check.tape)):
            return self.has_denominators
        with check.paused():  # a statistic that the first batch has set is simply averaged
            return not all(state.can_be_averaged(tape, w, exactly=False) for w in check.initial())

    def initial(self) -> dict[str, bytes]:
        """The tensors that the first batch has set from the piece's rows."""
        with self.turn.check.paused():
            return SharedTurn(self.turn, lambda report: None).initial()

    def backward_pass(self, backward: Backward, root: Tensor | None) -> Any:
        turn = self.turn
        if self._in_backward or turn.over or self.has_denominators:
            return backward()
        loss = turn.read(backward)
        if loss:
            turn.note_form(loss)
        if self.redo or (loss is None and backward.nodes and turn.reads):  # or of another model
            return backward()

        @cache
        def weighing() -> Weighing | None:
            found = turn.as_a_piece(loss, self._can_redo) if loss else turn.without_loss(backward)
            if found and not loss and turn.weighing:  # a piece has one weight
                found.weight = turn.weighing.weight
            self.redo = found is None
            return found

        if waits := bool(loss and not turn.weighing and loss.weighs_later()):
            self._on_weight(lambda: (weighing() or Weighing(0.0)).weight)
        elif (found := weighing()) and not (turn.weighing or turn.check.tape):
            self._on_weight(found.weight)
        elif not turn.weighing:
            self._on_weight(None)
        self._in_backward = True
        try:
            result = turn.run(backward, None if waits else weighing() or Weighing(0.0))
        finally:
            self._in_backward = False
        if found := weighing():
            # A stand-in for `.grad` has the gradient as its value.
            taped = self._parameters if turn.taped else []
            gradients: list[Any] = [getattr(each.grad, "value", each.grad) for each in taped]
            turn.done(loss, found, gradients)
            # With `weight=` the script may divide by its own denominator.
            if turn.reads and not self.may_edit:
                turn.check.note_gradients(gradients)
            if loss:
                self._require_one_weight(loss, gradients)
            if root is not None and found.factor != 1:
                turn.note_value(item_later(root))
        return result

    def _require_one_weight(self, loss: Loss, gradients: list[Tensor]) -> None:
        try:
            self.turn.require_one_weight(loss, gradients)
        except UsageError:
            if not self._can_meet:
                raise
            self.has_denominators = True


def load_initial(turn: Turn, initial: list[dict[str, bytes]]) -> set[str]:
    """Take the first of these results of `PieceTurn.initial`, and return its names. The check does
    not hear of them, since the body may set them again."""
    SharedTurn(turn, lambda report: None).shared((), initial)
    names, turn.check.initialised = turn.check.initialised, set()
    return names
