"""One turn of the loop's body on a part of a batch: how its losses are weighed, and checked."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import perf_counter
from typing import Any

from torch import Tensor, nn

from paceline.coordinator.messages import Contribution
from paceline.errors import UsageError
from paceline.state.devices import Later
from paceline.state.replica import Replica
from paceline.worker.cutting import refusals, rules, weighing
from paceline.worker.cutting.check import CutCheck
from paceline.worker.cutting.losses import Loss, Losses
from paceline.worker.cutting.teachers import Teachers
from paceline.worker.cutting.terms import LossTerm
from paceline.worker.cutting.weighing import Piece, Weighed, Weighing
from paceline.worker.metrics import Metrics
from paceline.worker.spmd.hooks import Backward
from paceline.worker.spmd.notes import script_line

_MOST_COMPARISONS = 4  # in one turn, which may have a backward pass for each row
_BATCH_NORM = nn.modules.batchnorm._BatchNorm


class Cutting:
    """What a worker has learned of the script, which lasts from one pass to the next."""

    def __init__(self, replica: Replica, remark: Callable[[str], None]) -> None:
        self.model = replica.model
        self.parameters: list[Tensor] = replica.parameters
        self.identities = frozenset(map(id, self.parameters))
        self.losses = Losses(self.identities)
        self.check = CutCheck(replica.model, Teachers(self.identities), remark)
        modules = list(replica.model.modules())
        self.has_batch_norm = any(isinstance(each, _BATCH_NORM) for each in modules)
        self.has_buffers = any(
            not isinstance(each, _BATCH_NORM) and next(each.buffers(False), None) is not None
            for each in modules
        )


class Turn:
    """Args:
    piece: None if the batch is not cut, so that there is nothing to do.
    weight: of the piece, by its rows or by the script's `weight=`.
    given: whether by the latter.
    """

    def __init__(
        self,
        cutting: Cutting,
        piece: Piece | None,
        batch: int,
        weight: float,
        given: bool = False,
        per_worker: bool = False,
    ) -> None:
        self.weighing: Weighing | None = None  # of the latest backward pass
        self.check = cutting.check
        self.reads = bool(piece) and not (given or per_worker)
        self.over = False
        self.counts = bool(weight)  # or the worker has no rows, and computes some of another's
        self._seconds = 0.0  # that the check has taken
        self._cutting, self._piece, self._batch = cutting, piece, batch
        self._weight, self._given, self._per_worker = weight, given, per_worker
        self._earlier: list[Weighed] = []  # the terms of its backward passes so far
        self._read: list[Loss] = []
        self._compared: list[Weighed] = []
        self._comparisons = 0
        self._losses: list[tuple[Later[float], Weighing]] = []  # with their values

    @property
    def taped(self) -> bool:
        return self.check.tape is not None

    def take_seconds(self) -> float:
        """They say nothing of the worker's speed."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def note_gather(self) -> None:
        if self.check.tape:
            self.check.tape.gathered = True

    def are_parameters(self, tensors: Iterable[Any]) -> bool:
        return self._cutting.identities.issuperset(map(id, tensors))

    def tensor(self, name: str) -> Tensor:
        """A parameter or a buffer."""
        path, _, key = name.rpartition(".")
        return getattr(self._cutting.model.get_submodule(path), key)

    def record(self, batch: Any, workers: int) -> bool:
        """Begins the check, if one is due."""
        if not (piece := self._piece):
            return False
        wanted = self.counts and (self._cutting.has_buffers or not self._per_worker)
        rows = piece.rows if wanted and piece.planned < piece.batch else None
        return self.check.begin(batch, self._batch, workers, rows)

    def read(self, backward: Backward) -> Loss | None:
        """None if there is no single number to weigh, or no need to."""
        if not (self.reads and self._piece and backward.nodes):
            return None
        line, check, losses = script_line(), self.check, self._cutting.losses
        site = line, sum(each.line == line for each in self._read) if self._read else 0
        with check.paused(), refusals.Explaining(line):
            loss = losses.read(backward.nodes, site, self._piece, self._batch, check.tape)
            form = loss.form
            if form.fresh:
                check.in_full = True
            if form.plain and form.fresh:  # in case it is compiled later
                form.learn([loss.reading()])
        self._read.append(loss)
        if form.trains and not form.taped and len(form.seen) < 3 and self._batch not in form.seen:
            # A term may be there only in every tenth batch, as a lazy regulariser is.
            check.expect(2 * self._batch - form.seen[-1] if form.seen else self._batch + 1)
            form.seen.append(self._batch)
        return loss if form.trains else None

    def without_loss(self, backward: Backward) -> Weighing:
        """A pass from a tensor is of its sum, or else goes on where an earlier one has stopped."""
        if backward.nodes or not (self.reads and self._piece):
            return Weighing(self._weight, by_rows=True)
        with self.check.paused():
            node = backward.summed()
        if node:
            return weighing.alone(
                [Weighed(LossTerm(node, node, "sum", (), [], ()), None, 0, True)], self._piece
            )
        return (
            replace(self.weighing, factors=[])
            if self.weighing
            else Weighing(self._weight, by_rows=True)
        )

    def without_others(self, loss: Loss, by_rows: bool) -> Weighing | None:
        """Where workers can meet, the weighing if that is not needed. `by_rows` asks for weights in
        proportion to the rows."""
        if loss.learns:
            return None
        with self.check.paused():
            terms = loss.weighed()
            if not weighing.always_alike(terms, loss.piece):
                return None
        found = loss.alone(terms)
        return None if by_rows and not found.by_rows else found

    def with_others(self, loss: Loss, own: bytes, reports: list[bytes]) -> Weighing:
        with self.check.paused(), refusals.Explaining(loss.line):
            return loss.settle(own, reports)

    def note_form(self, loss: Loss) -> None:
        """A body that cuts its piece further, with a backward pass for each part, has weighed those
        parts by itself. Only the second pass shows that."""
        if loss is self._read[0]:
            return
        first = next(each for each in self._read if each.line == loss.line)
        alike = first is not loss and first.form.signature == loss.form.signature
        if alike and not (first.form.partial or first.covers_piece):
            loss.form, first.form.partial, self._earlier = first.form, True, []
            self.weighing = self.weighing and Weighing(self._weight, by_rows=True)

    def as_a_piece(self, loss: Loss, can_redo: Callable[[], bool]) -> Weighing | None:
        """Where workers cannot meet. None if the piece must be done again in two of other sizes."""
        with self.check.paused(), refusals.Explaining(loss.line):
            if loss.learns:
                reading, form = loss.reading(), loss.form
                if not form.evidence and rules.needs_two_sizes(reading) and can_redo():
                    form.evidence = [reading]
                    self.check.insist()
                    return None
                form.learn([reading])
            terms = loss.weighed()
            self._earlier += terms
        return loss.alone(terms, self.weighing.weight if self.weighing else None)

    def run(self, backward: Callable[[], Any], found: Weighing | None) -> Any:
        hooks = found.apply() if found else []
        try:
            return backward()
        finally:
            for hook in hooks:
                hook.remove()

    def done(self, loss: Loss | None, found: Weighing, gradients: Iterable[Tensor]) -> None:
        """After a backward pass that has made these gradients."""
        self.weighing = found
        if self.check.tape:
            start = perf_counter()
            self.compare(loss, gradients)
            self._seconds += perf_counter() - start

    def compare(self, loss: Loss | None, gradients: Iterable[Tensor]) -> None:
        with self.check.paused():
            self._compared += loss.weighed() if loss else []
        self._comparisons += 1
        if self._comparisons <= _MOST_COMPARISONS:
            self.check.compare(self._compared, list(gradients), self._given, self._per_worker)

    def require_one_weight(self, loss: Loss, gradients: Iterable[Tensor]) -> None:
        """After `as_a_piece` and the backward pass."""
        if not weighing.alike_here(self._earlier, loss.piece):
            measured = self.check.measure(self._earlier[:1], list(gradients))
            raise UsageError(refusals.several_denominators(self._earlier, loss, measured))

    def note_value(self, value: Later[float]) -> None:
        """Of the latest loss, by which it is known if the script logs it."""
        if self.weighing and self._piece:
            self._losses.append((value, self.weighing))

    def as_mean(self, value: float, unless: Weighing | None = None) -> tuple[float, float]:
        """A number and a weight whose mean over the pieces is the batch's."""
        known = (each for loss, each in reversed(self._losses) if loss() == value)
        found = next(known, None) if not math.isnan(value) else self.weighing
        factor = found.factor if found and found.factor is not None else 1.0
        found = found or unless
        weight = found.weight if found and not found.by_rows else self._weight
        return value * factor if factor else 0.0, weight

    def add_metrics(self, values: dict[str, float], metrics: Metrics, to: Contribution) -> None:
        """Only the loss has the weight of the gradient. An accuracy is still over the rows."""
        if "loss" in values and self.weighing and self._piece:
            loss, weight = self.as_mean(values["loss"], self.weighing)
            metrics.add({"loss": loss}, weight, to)
            values = {name: value for name, value in values.items() if name != "loss"}
        metrics.add(values, self._weight, to)

    def finish(self, shares_initial: bool, micro_batch: bool = False) -> None:
        over, self.over = self.over, True
        self._read, self._earlier, self._compared = [], [], []  # which hold the autograd graph
        if self._piece and not over:
            self._seconds += self.check.finish(self._per_worker, shares_initial, micro_batch)
