"""Weighs the micro-batches of a split model by the denominators in their losses' graphs."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.base import Counts
from paceline.parallel.task import PieceTask, part
from paceline.parallel.undoing import function_undone
from paceline.parallel.values import put_together, taken_apart, tensors_in
from paceline.state import randomness, tree
from paceline.torch_internals import next_node_number
from paceline.worker.cutting import terms, weighing
from paceline.worker.cutting.losses import Loss, Losses
from paceline.worker.cutting.refusals import Explaining, several_denominators
from paceline.worker.cutting.tape import Tape, recording
from paceline.worker.cutting.weighing import Piece, Weighing

UNCUT = "Or leave the batch whole, with one group and either tensor or pipeline:micro_batches=1."


def counts_of(output: Tensor) -> list[tuple[float, bool]] | None:
    """If an output is a loss, each term's denominator, and whether that depends on the labels."""
    if output.ndim or not output.grad_fn:
        return None
    found = []
    for term in (term for group in terms.read([output.grad_fn]) for term in group):
        divisors = [each.divisor for each in term.factors if each.divides]
        if term.kind == "mean" and term.shape:
            found.append((float(term.denominator), term.total is not None))
        elif term.kind == "sum" and divisors:
            found.append((0.0 if term.is_empty() else float(divisors[-1]), True))
    return sorted(set(found))


def by_labels(counts: Iterable[Any]) -> int:
    """How many outputs are means whose denominators depend on the labels."""
    return sum(any(varies for _, varies in each or ()) for each in counts)


@dataclass
class WeighedTask(PieceTask):
    """A micro-batch's denominator is known only after its forward pass, and their sum only at the
    end. So each loss is multiplied by its denominator over a guess at that sum."""

    losses: Losses = field(kw_only=True)
    piece: Piece = field(kw_only=True)
    line: str = field(kw_only=True)  # of the script's call
    step: int = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = 0.0
        self.counted = 0  # outputs of the model, as `by_labels` has it
        self.forms: set[object] = set()  # of its losses. A new one calls for a trial
        self._guess = 0.0
        self._site = f"{self.line} {id(getattr(self.loss_fn, '__code__', type(self.loss_fn)))}"

    @property
    def loss(self) -> Tensor:
        if self.weigh:
            return super().loss
        return (
            torch.stack(self._losses).sum() * self.unit if self.weight else torch.tensor(math.nan)
        )

    @property
    def unit(self) -> float:
        return self._guess / self.weight if self.weight else 1.0

    def read(self, loss: Tensor, piece: Piece, tape: Tape | None = None) -> Loss:
        return self.losses.read([loss.grad_fn], (self._site, 0), piece, self.step, tape)

    def loss_of(self, output: Any, rows: slice, counts: Counts) -> Tensor:
        nodes = next_node_number()
        loss = super().loss_of(output, rows, counts)
        self._nodes = next_node_number() - nodes
        self._latest, self.counted = (output, counts), by_labels(counts.values())
        return loss

    def for_rows(self, rows: list[int]) -> "WeighedTask":
        if self.y is not None:
            self._require_rows(self.y, "run.backward's y")
        x, y = (part(each, rows, self.size) for each in (self.x, self.y))
        return replace(self, x=x, y=y, weigh=None)

    def weighing_of(self, *parts: Loss) -> list[Weighing]:
        with Explaining(self.line):
            for loss in parts:
                if loss.learns:
                    loss.form.learn([each.reading() for each in parts if each.form is loss.form])
        return [loss.alone(_weighed(loss)) for loss in parts]

    def require_one_weight(self, loss: Loss, measured: str = "") -> None:
        if not weighing.alike_here(found := _weighed(loss), loss.piece):
            fix = f"Divide all terms by one count. {UNCUT}"
            raise UsageError(
                several_denominators(found, replace(loss, line=self.line), measured, fix)
            )

    def _for_loss(self, leaf: Tensor, rows: slice, counts: Any) -> Tensor:
        """A loss that the model has computed gets a graph with the same denominators."""
        if leaf.ndim or not leaf.requires_grad:
            return super()._for_loss(leaf, rows, counts)
        if not counts:
            return leaf.clone()
        precise = leaf.double() / len(counts)
        first, *others = [_mean(precise, *each, rows=rows.stop - rows.start) for each in counts]
        return sum(others, first).to(leaf.dtype)

    def _note(self, loss: Tensor, start: int, stop: int) -> float:
        latest, self._latest = self._latest, (None, {})
        if not loss.grad_fn:  # on which backward() fails as it does in one process
            return super()._note(loss, start, stop)
        planned: Any = (stop - start) * self.piece.planned / self.piece.rows
        read = self.read(loss, Piece(stop - start, planned, self.piece.batch))
        self.forms.add((self._site, read.form.signature, self._nodes))
        if self.weigh:
            return super()._note(loss, start, stop)
        studied = [] if read.form.plain or read.form.taped else self._study(*latest, start, stop)
        *_, found = self.weighing_of(*studied, read)
        self.require_one_weight(read)
        if not found.weight:
            return 0.0
        self.weight += found.weight
        self._guess = self._guess or found.weight * self.size / (stop - start)
        found.apply()  # they go with the graph
        share = found.weight / self._guess
        self._losses.append(loss.detach().reshape(()) * (share * (found.factor or 1)))
        return share

    def _study(self, output: Any, counts: Counts, start: int, stop: int) -> list[Loss]:
        """A loss of a new form is recorded at two sizes, which tell its counts from constants."""
        (form, tensors), size, found = taken_apart(output), stop - start, []
        own = [counts.get(each) for each in tensors]
        for rows in [list(range(size)), [*range(size), 0]][: 1 if any(own) else 2]:
            task = self.for_rows([start + row for row in rows])
            with suppress(Exception), function_undone(self.loss_fn):  # it may need other sizes
                taped = Taped.of(Output(task, form, part(tensors, rows, size), own))
                found.append(self.read(taped.loss, Piece(*[len(rows)] * 3), taped.tape))
        return found


class Output(NamedTuple):
    """Of the model, for the rows of a task."""

    task: WeighedTask
    form: Any
    tensors: list[Tensor]
    counts: list[Any]

    def leaves(self) -> list[Tensor]:
        """Copies, since `loss_fn` may write to them."""
        return [each.detach().clone().requires_grad_(each.requires_grad) for each in self.tensors]

    def loss(self, leaves: list[Tensor]) -> Tensor:
        counts, task = dict(zip(leaves, self.counts, strict=True)), self.task
        task = replace(task, y=part(task.y, list(range(task.size)), task.size))
        return task.loss_of(put_together(self.form, leaves), slice(0, task.size), counts)


class Taped(NamedTuple):
    """A call of `loss_fn`. The tape shows which of its divisors are counts over the rows."""

    loss: Tensor
    leaves: list[Tensor]
    tape: Tape
    drew: bool

    @classmethod
    def of(cls, output: Output) -> "Taped":
        leaves, task = output.leaves(), output.task
        inputs = [
            each for each, counts in zip(leaves, output.counts, strict=True) if each.ndim or counts
        ]
        tape = Tape([*inputs, *tensors_in(task.y)], task.size, False)
        with randomness.preserved():
            stream = tree.digest(randomness.capture())
            with recording(tape):
                loss = output.loss(leaves)
            drew = stream != tree.digest(randomness.capture())
        drew |= any(each.is_random for each in tape.operations)
        return cls(loss, leaves, tape, drew)

    def gradients(self, factor: float) -> list[Tensor]:
        found = {each: torch.zeros_like(each) for each in self.leaves}
        if factor and (learning := [each for each in self.leaves if each.requires_grad]):
            gradients = torch.autograd.grad(self.loss * factor, learning, materialize_grads=True)
            found.update(zip(learning, gradients, strict=True))
        return list(found.values())


def _weighed(loss: Loss) -> list[weighing.Weighed]:
    """A number from the model that shows no denominator goes with the other terms."""
    return [each for each in loss.weighed() if each.term.shape or each.term.kind != "mean"]


def _mean(value: Tensor, count: float, varies: bool, *, rows: int) -> Tensor:
    """The same number, as a mean over so many."""
    if count % rows == 0 and not varies:
        return value.expand(rows).mean()
    first = torch.zeros(rows, dtype=torch.long, device=value.device)
    return F.nll_loss(-value.expand(rows, 1), first, value.new_full((1,), count / rows))
