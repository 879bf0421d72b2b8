"""A pass of a script without a launcher. If it steps by itself, its batches are only counted."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from paceline.state import devices
from paceline.state.devices import Later
from paceline.worker.piecewise import PiecewisePass
from paceline.worker.spmd.hooks import intercepting_backward


class SoloPass(PiecewisePass):
    _stepped = False  # in the body in hand
    _loss: Later[float] | None = None  # of its first backward pass

    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        self._worker.choose_form("script")
        self._stepped = self._keeps_buffers = True
        return self._worker.step_optimizer(number, step)

    @property
    def steps_made(self) -> int:
        return self._worker.steps + self._stepped

    def _run(self) -> Iterator[Any]:
        if self._worker.form == "run":
            yield from super()._run()
            return
        with intercepting_backward(self._backward_pass, self._worker.script):
            yield from super()._run()

    def _backward_pass(self, run: Callable[[], Any], root: Tensor | None) -> Any:
        self._worker.script.note_backward(accumulates=False)
        if self._piece and self._loss is None and root is not None:
            self._loss = devices.item_later(root)
        return run()

    def _begin_piece(self, batch: Any) -> None:
        self._loss = None
        if self._worker.form == "run":
            super()._begin_piece(batch)
        else:
            self._weight = self._weight_of(batch)

    def _finish_piece(self) -> None:
        """If the script steps by itself, this is only for the end of its data."""
        if self._worker.form == "run":
            super()._finish_piece()
            return
        self._piece = None
        self._hand_over()

    def _hold(self) -> None:
        if self._piece and self._stepped and not self.left:  # the batch counts all the same
            self._finish_unstepped()
        super()._hold()

    def _finish_unstepped(self) -> None:
        worker, made = self._worker, self._contribution
        if worker.form == "run":
            super()._finish_unstepped()
            return
        if self._stepped or self._loss is not None:
            made.samples, made.weight, made.made = self._size, self._weight, "gradient"
            if self._loss is not None:
                worker.metrics.add({"loss": self._loss()}, self._weight, made)
        else:
            made.skipped = self._size
        self._piece, self._stepped = None, False
        worker.guards.check_structure()
        self._hand_over()
