"""One call of `run.backward`, as a runner sees it."""

import inspect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel.base import Counts
from paceline.parallel.values import leaves_behind, mapped
from paceline.torch_internals import tree_leaves


def arguments(model: nn.Module, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict is spread over keywords if it has the name of forward's first argument."""
    model = getattr(model, "_orig_mod", model)  # torch.compile hides the names
    if isinstance(x, Mapping) and hasattr(type(model), "get_base_model"):  # and so does PEFT
        model = model.get_base_model()  # type: ignore[operator]
    if isinstance(x, Mapping) and next(iter(inspect.signature(model.forward).parameters), "") in x:
        return (), dict(x)
    return (x,), {}


def length(batch: Any) -> int | None:
    """The first dimension of the first tensor or array in a batch."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, Mapping | list | tuple):
        values = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(length, values)), None)
    return None


def part(batch: Any, rows: slice | list[int], size: int) -> Any:
    """Those rows of every tensor, array or column of plain values that has `size` of them."""
    if rows == slice(0, size) and not isinstance(batch, Mapping):
        return batch
    if isinstance(batch, Tensor | np.ndarray):
        return batch[rows] if batch.shape[:1] == (size,) else batch
    if isinstance(batch, Mapping):
        return {key: part(value, rows, size) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == size and _is_column(batch):
            return batch[rows] if isinstance(rows, slice) else type(batch)(batch[n] for n in rows)
        values = [part(value, rows, size) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch


def _is_column(values: Sequence[Any]) -> bool:
    """Collating leaves strings in a list or a tuple. A tuple of numbers is more likely a shape."""
    kinds = (str, bytes, int, float, np.generic) if isinstance(values, list) else (str, bytes)
    return not hasattr(values, "_fields") and all(isinstance(value, kinds) for value in values)


@dataclass
class PieceTask:
    """The `Task` of a piece. Afterwards `loss` is its mean loss."""

    model: nn.Module
    x: Any
    y: Any
    loss_fn: Callable[[Any, Any], Tensor]
    batch: Any = None  # as the loop got it
    weigh: Callable[[Any], Any] | None = None
    scale: Callable[[Tensor], Tensor] | None = None
    surrounding: Callable[[], AbstractContextManager[Any]] = nullcontext  # of `loss_fn`
    mirrored: Container[Tensor] = ()  # parameters whose holders must get the same gradient

    def __post_init__(self) -> None:
        if not (size := length(self.x)):
            raise UsageError("under parallel=, run.backward's x must hold a tensor of samples.")
        self.size = size
        self._total = float(self.weigh(self.batch)) if self.weigh else float(size)
        self.written: set[int] = set()  # the numbers of the buffers that the run has changed
        self._losses: list[Tensor] = []
        self._shares: dict[tuple[int, int], float] = {}

    @property
    def loss(self) -> Tensor:
        """Raises `UsageError` if the parts that were computed do not make up the piece."""
        if not self._total:
            return torch.tensor(math.nan)
        if not math.isclose(total := sum(self._shares.values()), 1.0, rel_tol=1e-4):
            raise UsageError(
                f"weight= gives the micro-batches {total:.3g} times what it gives their piece. "
                "Under parallel= it must count something in each sample, such as tokens."
            )
        return torch.stack(self._losses).sum()

    @property
    def unit(self) -> float:
        """What turns the gradients that it has left into those of `loss`."""
        return 1.0

    def inputs(self, start: int, stop: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return arguments(self.model, part(self.x, slice(start, stop), self.size))

    def share(self, start: int, stop: int) -> float:
        if not self._total:
            return 0.0
        if not self.weigh or stop - start == self.size:
            return (stop - start) / self.size
        self._require_rows(self.batch, "the batch that weight= is given")
        return float(self.weigh(part(self.batch, slice(start, stop), self.size))) / self._total

    def backward(
        self, output: Any, start: int, stop: int, whole: bool = False, counts: Counts | None = None
    ) -> None:
        with self.surrounding():
            loss = self.loss_of(output, slice(start, stop), counts or {})
        if self.mirrored:
            self._refuse_mirrored(
                loss,
                "loss_fn= uses the model's weights, and only one of their holders computes it. Use "
                "the optimizer's weight_decay, or return the term from forward.",
            )
        if share := self._note(loss, start, stop):
            loss = loss if whole or share == 1 else loss * share
            (self.scale(loss) if self.scale else loss).backward()

    def loss_of(self, output: Any, rows: slice, counts: Counts) -> Tensor:
        if rows != slice(0, self.size) and self.y is not None:
            self._require_rows(self.y, "run.backward's y")
        output = mapped(lambda leaf: self._for_loss(leaf, rows, counts.get(leaf)), output)
        loss = self.loss_fn(output, part(self.y, rows, self.size))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError("loss_fn= must return one number, as a tensor.")
        return loss

    def _for_loss(self, leaf: Tensor, rows: slice, counts: Any) -> Tensor:
        """The same memory, but a `loss_fn` may overwrite it, as in `logits /= 2`."""
        return _Alias.apply(leaf) if leaf.requires_grad else leaf  # type: ignore[no-untyped-call]

    def _note(self, loss: Tensor, start: int, stop: int) -> float:
        """Returns what to multiply the loss of those samples by."""
        self._shares[start, stop] = share = self.share(start, stop)
        self._losses.append(loss.detach().reshape(()) * share)
        return share

    def refuse_mirrored_inputs(self) -> None:
        for value in tree_leaves(self.inputs(0, self.size)) if self.mirrored else ():
            if isinstance(value, Tensor) and value.requires_grad:
                self._refuse_mirrored(
                    value.view_as(value),
                    "run.backward's x was computed from the model's weights, which only one of "
                    "their holders would learn from. Compute it inside forward.",
                )

    def _require_rows(self, value: Any, name: str) -> None:
        if length(value) != self.size:
            raise UsageError(
                f"x has {self.size} samples, and {name} has {length(value) or 'no'} rows, so they "
                "cannot be cut into micro-batches. Put the samples along the first dimension of "
                "both, and reshape inside loss_fn."
            )

    def _refuse_mirrored(self, end: Tensor, complaint: str) -> None:
        if any(leaf in self.mirrored for leaf in leaves_behind([end])):
            raise UsageError(complaint)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
