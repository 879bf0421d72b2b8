"""Weighs the losses of a share where every worker runs the body, so that all can meet in it.

Most losses need no meeting. For one that is new, or whose terms have different denominators, the
workers exchange what they have read of it before the backward pass.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import Tensor

from paceline.errors import UsageError
from paceline.state.devices import Later
from paceline.state.layout import bytes_of, from_bytes
from paceline.state.optimizers import scale_all_
from paceline.worker.cutting.losses import Loss
from paceline.worker.cutting.refusals import unweighable
from paceline.worker.cutting.turns import Turn
from paceline.worker.cutting.weighing import Weighing
from paceline.worker.spmd.hooks import Backward


class SharedTurn:
    """Args:
    compare: from this worker's report to all workers', or None if the batch is dropped.
    """

    def __init__(self, turn: Turn, compare: Callable[[bytes], list[bytes] | None]) -> None:
        self.waits = False  # the latest weighing would wait for a GPU, and has no factors
        self._turn, self._compare = turn, compare
        self._loss: Loss | None = None  # of the latest backward pass
        self._weighing = Weighing(0.0)
        self._by_rows = False
        self._unassigned: list[tuple[Loss, Weighing | None]] = []  # of calls of `autograd.grad`

    def weigh(self, backward: Backward, coupled: bool) -> Later[Weighing]:
        """Other workers' gradients pass through a `coupled` one, so its weight must not be 0. Nor
        could a worker be called to a meeting from inside its backward pass, so all meet first."""
        turn = self._turn
        self._loss = loss = turn.read(backward)
        self._by_rows = coupled or turn.check.has_running_means
        self.waits = bool(loss and turn.counts and not self._by_rows and loss.weighs_later())

        @cache
        def weighing() -> Weighing:
            if loss:
                known = None if coupled else turn.without_others(loss, self._by_rows)
                self._weighing = known or self._meet()
            else:
                self._weighing = turn.without_loss(backward)
            if not turn.counts:
                self._weighing = Weighing(0.0)
            return self._weighing

        if not self.waits:
            weighing()
        return weighing

    def done(self, gradients: Iterable[Tensor]) -> None:
        self._turn.done(self._loss, self._weighing, gradients)

    def grad(self, backward: Backward) -> Any:
        """Its result may be only for this worker's log, so the workers do not meet yet."""
        turn, (_, _, _, with_graph, inputs, *_) = self._turn, backward.args
        loss = None if with_graph or not turn.are_parameters(inputs) else turn.read(backward)
        if loss:
            self._unassigned.append((loss, turn.without_others(loss, by_rows=False)))
        result = backward()
        if loss and self._unassigned[-1][1] and turn.taped:
            turn.compare(loss, result)
        return result

    def unit_of(self, backward: Backward) -> float:
        """What this worker's root counts for, if `autograd.grad` may pass through a collective.
        A root with many elements stands for its sum, as in a gradient penalty."""
        names = [node.name() for node in backward.nodes]
        if not names or (names == ["SumBackward0"] and not self._turn.reads):
            return float(self._turn.counts)
        found = self.weigh(backward, coupled=True)()
        return found.weight * (found.factor or 1.0)

    def weigh_assigned(self, gradients: Iterable[Tensor], weight: float) -> float:
        """For gradients that the script has assigned. Scales them, and returns their weight."""
        calls, self._unassigned = self._unassigned, []
        if not calls:
            return weight
        found = []
        for self._loss, known in calls:
            found.append(known or self._meet())
        self._weighing = Weighing(found[0].weight, [(t, 1.0) for t, _ in found[0].factors])
        by_rows = all(each.by_rows and each.factor == found[0].factor for each in found)
        alike = by_rows or len({(each.weight, each.factor) for each in found}) == 1
        return self._rescale(gradients, found[0] if alike else None)

    def weigh_afterwards(self, gradients: Iterable[Tensor]) -> float:
        """Another worker has asked for a meeting, after this one's backward pass."""
        if self._loss is None:
            self._compare(b"")
            return self._weighing.weight
        return self._rescale(gradients, self._meet())

    def initial(self) -> dict[str, bytes]:
        """The tensors that the first batch has set from this worker's rows."""
        if not (writes := self._turn.check.initial()):
            return {}
        tensors = {each.name: each.tensor.data for each in writes if each.tensor is not None}
        return {name: bytes(bytes_of(each.cpu().contiguous())) for name, each in tensors.items()}

    def shared(self, gradients: Iterable[Tensor], initial: list[dict[str, bytes]]) -> None:
        """The workers have shared these gradients, and take the first one's initial values."""
        if tape := self._turn.check.tape:
            for gradient in gradients:
                tape.forget(gradient)
        values = next(filter(None, initial), {})
        for name, data in values.items():
            tensor = self._turn.tensor(name)
            tensor.data.copy_(from_bytes(data, tensor.dtype, tensor.shape))
        self._turn.check.initialised.update(values)

    def _meet(self) -> Weighing:
        turn, loss = self._turn, self._loss
        assert loss
        with turn.check.paused():
            own = loss.report(turn.counts, self._by_rows)
        reports = self._compare(own)
        return Weighing(0.0) if reports is None else turn.with_others(loss, own, reports)

    def _rescale(self, gradients: Iterable[Tensor], found: Weighing | None) -> float:
        assert self._loss
        if found and not found.weight:
            return 0.0
        if not found or (ratio := found.in_place_of(self._weighing)) is None:
            why = "its terms need different weights, and their gradients have been added up already"
            raise UsageError(unweighable(self._loss.line, why))
        scale_all_(list(gradients), ratio)
        self._turn.weighing = self._weighing = found
        return found.weight
