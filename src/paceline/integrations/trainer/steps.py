"""A worker's part of each optimizer step of a Trainer.

The Trainer's loop is given the step's micro-batches, so that it counts tokens and calls callbacks
as it would alone. The worker's own pieces are computed at the last of them.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.integrations.front_end import FrontEnd, advising
from paceline.integrations.prepared import plain_loader
from paceline.integrations.trainer.side_metrics import SideMetrics
from paceline.integrations.updates import updates
from paceline.parallel.task import length
from paceline.state import randomness
from paceline.torch_internals import BatchNorm
from paceline.worker.data.order import is_indexed

Step = Callable[[Any, Any], Tensor]
"""`training_step`, from a micro-batch and the number of items in its update."""

_STOCK_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")
_HUGE = 2**60
_FIX = "Raise gradient_accumulation_steps to at least the number of workers"


class TrainerSteps:
    _front: FrontEnd
    side_metrics: SideMetrics

    def __init__(self, trainer: Any, loader: Any, sums: bool) -> None:
        """`sums` says that a micro-batch may be cut into its rows."""
        self.has_data = True
        self.loss = 0.0  # of the latest step
        self._trainer, self._loader = trainer, loader
        self._size = trainer.args.gradient_accumulation_steps
        self._sums = sums
        self._by_update = self._sums or self._size > 1  # or the run cuts the one micro-batch
        self._share: Any = None
        self._left = 0  # calls of `train` in this step
        self._checked = False
        self._tokens_before = 0  # this step

    def attach(self, front: FrontEnd) -> None:
        self._front = front
        cuts = front.lockstep and not self._by_update
        if cuts and _compares_rows(self._trainer):
            raise UsageError(
                f"the loss of this {type(self._trainer).__name__} compares the rows of a "
                f"micro-batch, so workers cannot each have some of them. {_FIX}, and at least 2."
            )
        self.side_metrics = SideMetrics(self._trainer, front)

    def batches(self, micro_batches: Iterator[Any]) -> Generator[list[Any], None, None]:
        """An epoch's. Each is what the Trainer takes for the micro-batches of a step."""
        with closing(self._front.batches(self._source(micro_batches), self._by_update)) as shares:
            for self._share in shares:
                samples = self._share["updates"][0].batches if self._by_update else [self._share]
                self._left = len(samples)
                self._tokens_before = self._trainer.state.num_input_tokens_seen
                yield samples

    def train(self, step: Step) -> Tensor:
        """Returns the loss of the whole step at its last micro-batch, and 0 before."""
        device = self._trainer.args.device
        self._left -= 1
        if self._left:
            return torch.zeros((), device=device)
        own = self._train_pieces(step) if self._by_update else self._train_share(step)
        whole = self._front.current.loss
        self.loss = float(own) if whole is None else whole
        return torch.full((), self.loss, device=device)  # `torch.tensor` would wait for a GPU

    def count_tokens(self) -> None:
        """The Trainer has counted those of this worker's rows."""
        trainer, state, before = self._trainer, self._trainer.state, self._tokens_before
        if trainer.args.include_num_input_tokens_seen != "no" and not self._by_update:
            added = self._front.run.sum(state.num_input_tokens_seen - before)
            state.num_input_tokens_seen = before + round(added)

    def _source(self, micro_batches: Iterator[Any]) -> Iterable[Any]:
        trainer, front = self._trainer, self._front
        # In lockstep the Trainer itself stops at max_steps.
        left = None if front.lockstep else max(0, trainer.state.max_steps - front.run.steps)
        loader = plain_loader(self._loader)
        if not self._by_update and is_indexed(loader) and (left is None or left >= len(loader)):
            return loader

        def count(batches: list[Any]) -> Any:
            return trainer._get_num_items_in_batch(batches, trainer.args.device)

        micro_batches = self._watched(micro_batches)
        if self._by_update:
            micro_batches = updates(micro_batches, self._size, self._sums, count)
        return islice(micro_batches, left)

    def _watched(self, micro_batches: Iterator[Any]) -> Iterator[Any]:
        self.has_data = False
        for batch in micro_batches:
            self.has_data = True
            if not self._by_update and (length(batch) or 0) > self._trainer._train_batch_size:
                raise UsageError(
                    "the collator makes several rows of each sample, as for the two answers of a "
                    f"pair, so a streamed batch cannot be cut. {_FIX}, or do not stream the data."
                )
            yield batch

    def _train_share(self, step: Step) -> Tensor:
        trainer, share = self._trainer, self._front.share
        if not self._checked:
            self._checked = True
            self._front.require_rows(trainer._train_batch_size, _FIX)
        count = trainer._get_num_items_in_batch([self._share], trainer.args.device)
        if count is not None and self._front.lockstep:
            count = torch.as_tensor(count).new_tensor(self._front.run.sum(float(count)))
        part = share.rows / share.size if share.counts else 0.0
        with self.side_metrics.weighing(part), advising(_FIX):
            return step(self._share, count)

    def _train_pieces(self, step: Step) -> Tensor:
        trainer, front = self._trainer, self._front
        pieces = front.pieces_of(self._share)
        if not self._checked:
            self._checked = True
            self._check_size(self._share["updates"][0].size)
        total = torch.zeros((), device=trainer.args.device)
        if not pieces:
            with front.summand(1.0, last=True):
                trainer.accelerator.backward(total.clone().requires_grad_())
            return total
        for piece in pieces:
            trainer.current_gradient_accumulation_steps = len(piece.update.batches)
            with (
                front.summand(piece.scale, piece is pieces[-1]),
                self.side_metrics.weighing(piece.part),
            ):
                total = total + step(piece.batch, piece.update.count)
        return total

    def _check_size(self, rows: int) -> None:
        front = self._front
        if self._size == 1 and self._trainer.state.global_step == 0:
            front.require_rows(rows, _FIX)
        if front.lockstep and rows < front.run.workers:
            front.remark(f"a step has only {rows} parts, so some workers wait. {_FIX}")


def _compares_rows(trainer: Any) -> bool:
    """KTO's baseline and AOT's sort do, but have no effect while the model equals its reference,
    which is when the run checks the loss."""
    sorts = any(str(each).startswith("aot") for each in getattr(trainer, "loss_types", ()))
    return sorts or getattr(trainer, "calculate_KL", False)


def has_stock_loss(trainer: Any) -> bool:
    """Whether the Trainer's loss is the one that the model returns."""
    methods = type(trainer).compute_loss, type(trainer).training_step
    return (
        all(method.__module__ in _STOCK_LOSSES for method in methods)
        and not (trainer.compute_loss_func or trainer.label_smoother)
        and not getattr(trainer, "aux_loss_enabled", False)
    )


def has_summed_loss(trainer: Any) -> bool:
    """Whether the loss is surely a sum over tokens, divided by the count that the Trainer passes.

    That is so for a model of transformers' own whose loss vanishes as that count grows.
    """
    from transformers.trainer_utils import unwrap_peft_model

    model = unwrap_peft_model(trainer.model)
    if not (
        has_stock_loss(trainer)
        and type(model).__module__.startswith("transformers.models.")
        and trainer.model_accepts_loss_kwargs
        and not any(isinstance(each, BatchNorm) for each in model.modules())
    ):
        return False
    tokens = torch.arange(1, 5, device=trainer.args.device)[None]
    # A model for other inputs fails on these.
    with torch.no_grad(), randomness.preserved(), suppress(Exception):
        one, many = (
            float(trainer.model(input_ids=tokens, labels=tokens, num_items_in_batch=count).loss)
            for count in (1, _HUGE)
        )
        return 0 < many < 1e-15 * one
    return False
