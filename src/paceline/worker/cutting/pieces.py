"""Weighs the losses of a piece where workers cannot meet in the body, as under `run.step`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.worker.cutting.turns import Turn
from paceline.worker.cutting.weighing import Weighing
from paceline.worker.spmd.hooks import Backward


class PieceTurn:
    """Args:
    can_redo: whether the piece could be done again as two.
    on_weight: hears the piece's weight before its first backward pass, or None if the gradient
        must not leave during that pass.
    """

    def __init__(
        self,
        turn: Turn,
        parameters: list[Tensor],
        can_redo: Callable[[], bool],
        on_weight: Callable[[float | None], None],
    ) -> None:
        self.turn = turn
        self.redo = False  # two sizes must show how the loss depends on the rows
        self._parameters, self._can_redo, self._on_weight = parameters, can_redo, on_weight
        self._in_backward = False

    def backward_pass(self, backward: Backward, root: Tensor | None) -> Any:
        turn = self.turn
        if self._in_backward or turn.over:
            return backward()
        loss = turn.read(backward)
        if loss:
            turn.note_form(loss)
        if self.redo or (loss is None and backward.nodes and turn.reads):  # or of another model
            return backward()
        found = turn.as_a_piece(loss, self._can_redo) if loss else turn.without_loss(backward)
        if found and not loss and turn.weighing:  # a piece has one weight
            found.weight = turn.weighing.weight
        self.redo = found is None
        if not turn.weighing:
            self._on_weight(found.weight if found and not turn.check.tape else None)
        self._in_backward = True
        try:
            result = turn.run(backward, found or Weighing(0.0))
        finally:
            self._in_backward = False
        if found:
            # A stand-in for `.grad` has the gradient as its value.
            taped = self._parameters if turn.taped else []
            gradients: list[Any] = [getattr(each.grad, "value", each.grad) for each in taped]
            turn.done(loss, found, gradients)
            if turn.reads:  # with `weight=` the script may divide by its own denominator
                turn.check.note_gradients(gradients)
            if loss:
                turn.require_one_weight(loss, gradients)
            if root is not None and found.factor != 1:
                turn.note_value(root.item())
        return result
