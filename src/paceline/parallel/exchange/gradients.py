"""What a pass takes for its gradients when they are spread over a group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.state.absent import AbsentGradient
from paceline.state.gradients import Gradients
from paceline.state.replica import Replica

_ELSEWHERE = torch.empty(0, device="cpu")
_ALONE = (
    "under parallel= the gradient must come from run.backward alone. Write "
    "run.step(run.backward(x, y, loss_fn=...)), in place of loss.backward()."
)


class GroupGradients(Gradients):
    """It knows only which there are, and has the group do the rest through `note`.

    Until the piece ends, the `.grad` of the lead's own parameters refuses to be used. Were it None,
    a script that clips or masks only those would do nothing, without a word.
    """

    note: Callable[..., Any]

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        self._replica = replica
        self._piece: set[int] | None = None
        self._piece_unit = 1.0
        self._stand_ins: dict[int, Tensor] = {}
        self._piece_finite = self._held_finite = True

    @property
    def present(self) -> bool:
        return self._piece is not None

    def produced(self, touched: set[int], finite: bool, unit: float) -> None:
        """The run's gradients times `unit` are those of the piece's loss."""
        if self._piece is None:
            self._piece_unit = unit
        self.note("add", unit / self._piece_unit)
        self._piece = touched | (self._piece or set())
        self._piece_finite &= finite
        for index in self._piece & self._replica.present.keys():
            if index not in self._stand_ins:
                self._stand_ins[index] = AbsentGradient(self._parameters[index])
            self._parameters[index].grad = self._stand_ins[index]

    def require_none(self) -> None:
        """Of the script's own making."""
        for parameter in self._present():
            if not isinstance(parameter.grad, AbsentGradient | None):
                raise UsageError(_ALONE)
            parameter.grad = None

    def reset(self) -> None:
        if self.unit:
            self.note("reset")
        super().reset()
        self._held_finite = True

    def absorb(self, unit: float) -> None:
        if self._piece is None:
            raise UsageError(_ALONE)
        self.require_none()
        unit *= self._piece_unit
        self.note("absorb", unit)
        self.unit = self.unit or unit
        self.held.update(dict.fromkeys(self._piece, _ELSEWHERE))
        self._held_finite &= self._piece_finite
        self._piece, self._piece_finite = None, True

    def discard(self) -> None:
        if self._piece is not None:
            self.note("discard")
        self._piece, self._piece_finite = None, True
        for parameter in self._present():
            parameter.grad = None

    def finite(self) -> bool:
        return self._held_finite

    def _present(self) -> list[Tensor]:
        return [self._parameters[index] for index in self._replica.present]
