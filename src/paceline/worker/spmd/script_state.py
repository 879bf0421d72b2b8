"""What a script that steps by itself carries from batch to batch, besides the model, the optimizers
and their schedulers: its `GradScaler`s, gradients that it has not finished accumulating, and its
own variables."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from paceline.state.absent import is_absent
from paceline.state.replica import Replica
from paceline.worker.variables.saving import Variables
from paceline.worker.variables.undoing import Assignments


class ScriptState:
    def __init__(self, replica: Replica) -> None:
        self.variables = Variables(replica.model, replica.parameters[0].device)
        self.assignments = Assignments()  # of the loop's body in hand
        self._replica = replica
        self._scalers: list[GradScaler] = []  # in the order of their first use
        self._owed: list[dict[str, Any]] = []  # the states of those that have yet to be used
        self._scaled: tuple[weakref.ref[Tensor], Tensor] | None = None  # the last loss, and before
        self._fresh = False  # no optimizer has stepped since the last backward pass
        self._stepped: set[int] = set()  # the optimizers that have, with the present gradients
        self._adds_to_used = False  # the script has left gradients in place beyond a step

    @contextmanager
    def watching_scalers(self) -> Iterator[None]:
        """Nothing else leads from an optimizer to its scaler."""
        kind, scale = GradScaler, GradScaler.scale  # it may end after the module has been cleared

        def noting(scaler: GradScaler, loss: Any) -> Any:
            if scaler.is_enabled() and scaler not in self._scalers:
                self._scalers.append(scaler)
                if self._owed:
                    scaler.load_state_dict(self._owed.pop(0))
            scaled = scale(scaler, loss)
            if isinstance(loss, Tensor):
                self._scaled = weakref.ref(scaled, self._forget_loss), loss
            return scaled

        kind.scale = noting  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            kind.scale = scale  # type: ignore[method-assign]

    def loss_scale(self) -> float:
        """That of the script's first scaler, or 1. It is the same on all workers."""
        if self._scalers:
            return self._scalers[0].get_scale()
        return float(self._owed[0]["scale"]) if self._owed else 1.0

    def unscaled(self, loss: Any) -> Any:
        return self._scaled[1] if self._scaled and self._scaled[0]() is loss else loss

    def _forget_loss(self, scaled: object) -> None:
        """Or its graph would outlive the script's own use of it."""
        self._scaled = None

    def note_backward(self, accumulates: bool) -> None:
        self._adds_to_used |= accumulates and not self._fresh
        self._fresh = True

    def note_step(self, optimizer: int) -> bool:
        """Returns whether it is the first with these gradients."""
        first = self._fresh or not self._stepped or optimizer in self._stepped
        self._fresh, self._stepped = False, {optimizer} if first else self._stepped | {optimizer}
        return first

    def state(self, with_gradients: bool = True) -> dict[str, Any]:
        """Gradients that the script has stepped with, and is going to clear, are left out."""
        needed = with_gradients and (self._fresh or self._adds_to_used)
        parameters = enumerate(self._replica.parameters if needed else ())
        return {
            "scalers": [scaler.state_dict() for scaler in self._scalers] + self._owed,
            "gradients": {i: p.grad.detach() for i, p in parameters if p.grad is not None},
            "fresh": self._fresh,
            "adds_to_used": self._adds_to_used,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for scaler, saved in zip(self._scalers, state["scalers"], strict=False):
            scaler.load_state_dict(saved)
        self._owed = list(state["scalers"][len(self._scalers) :])
        self._fresh, self._adds_to_used = state["fresh"], state["adds_to_used"]
        for index, parameter in enumerate(self._replica.parameters):
            if (saved := state["gradients"].get(index)) is not None:
                parameter.grad = parameter.data.clone().copy_(saved)
            elif not is_absent(parameter):
                parameter.grad = None
