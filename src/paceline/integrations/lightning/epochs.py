"""One epoch of Lightning's training, on this worker's batches. Lightning itself runs each."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import islice
from typing import Any

import torch

from paceline.errors import UsageError
from paceline.integrations.front_end import FrontEnd, Lookahead, advising
from paceline.integrations.hooks import Hooks
from paceline.integrations.lightning.logged import Logged
from paceline.integrations.lightning.progress import counters_of, restore_counters, set_all
from paceline.integrations.updates import MicroBatchPiece, updates
from paceline.worker.data.order import is_indexed

_ENOUGH = 4  # micro-batches in a step, from which on they are dealt out whole


class Fetcher:
    """Stands in for Lightning's, which would read ahead. It gives the batch that it is handed."""

    def __init__(self, trainer: Any, reloading: FrontEnd | None) -> None:
        if (
            "dataloader_iter"
            in inspect.signature(trainer.lightning_module.training_step).parameters
        ):
            raise UsageError(
                "training_step takes dataloader_iter, so paceline cannot tell which batch a "
                "gradient is of. Let it take the batch."
            )
        self._reloading = reloading  # the run, if the loaders are those of a later epoch
        self.batch: Any = None
        self.done = False  # whether that is the epoch's last

    def __iter__(self) -> "Fetcher":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0

    def setup(self, loaders: Any) -> None:
        """Their length needs an iterator. Starting it would draw random numbers."""
        if self._reloading:  # Lightning then starts one more than it reads
            with self._reloading.drawing_as_the_run():
                iter(loaders)
        kind = sys.modules[type(loaders).__module__]._SUPPORTED_MODES[loaders._mode]["iterator"]
        self.loaders, loaders._iterator = loaders, kind(loaders.flattened, loaders.limits)

    def teardown(self) -> None:
        self.batch = None


class EpochLoop:
    def __init__(
        self, trainer: Any, front: FrontEnd, hooks: Hooks, on_batch: Callable[[], None]
    ) -> None:
        self._trainer, self._front, self._on_batch = trainer, front, on_batch
        self._loop = trainer.fit_loop.epoch_loop
        self._logged = Logged(trainer, front, hooks)
        self._lookahead = Lookahead(None)
        self._pieces: list[MicroBatchPiece] | None = (
            None  # to compute at this micro-batch, if they are dealt
        )
        self._checked = 0  # the batches of this epoch for which validation has been considered
        hooks.wrap(trainer.strategy, "training_step", self._training_step)
        hooks.wrap(trainer.precision_plugin, "optimizer_step", self._optimizer_step)
        if not front.lockstep:
            hooks.wrap(self._loop, "update_lr_schedulers", self._update_schedulers)
            hooks.wrap(self._loop, "_should_check_val_fx", self._should_validate)

    def run(self, fetcher: Fetcher) -> None:
        trainer, front, loop = self._trainer, self._front, self._loop
        loop.reset()
        self._checked = 0
        whole = self._deals_whole(fetcher.loaders)
        batches = front.batches(self._source(fetcher.loaders, whole), whole)
        with closing(batches), advising(f"Set accumulate_grad_batches to {_ENOUGH} or more"):
            for batch in batches:
                self._on_batch()
                try:
                    self._run_batch(fetcher, batch, whole)
                except StopIteration:  # on_train_batch_start has returned -1
                    return
                stops = trainer.should_stop and trainer.fit_loop._can_stop_early
                full = 0 <= trainer.max_steps <= trainer.global_step
                if (
                    front.lockstep
                    and (stops or full)
                    and not (fetcher.done or front.current.is_redone)
                ):
                    return
                if stops and front.is_main and not front.lockstep:
                    return
        if not (front.behind or front.stopped):
            self._on_batch()
            self._end(fetcher)

    def _deals_whole(self, loaders: Any) -> bool:
        """Or else each micro-batch is cut. It must not depend on the number of workers."""
        size = self._trainer.accumulate_grad_batches
        rows = min(getattr(each, "batch_size", None) or _ENOUGH for each in loaders.flattened)
        self._front.require_rows(max(rows, size), "Raise accumulate_grad_batches or the batch size")
        return size > 1 and (size >= min(rows, _ENOUGH) or not self._front.lockstep)

    def _source(self, loaders: Any, whole: bool) -> Iterable[Any]:
        trainer, front = self._trainer, self._front
        length, size = trainer.num_training_batches, trainer.accumulate_grad_batches
        self._lookahead = Lookahead(None if length == math.inf else int(length))
        # In lockstep, `run` stops at max_steps.
        limited = trainer.max_steps >= 0 and not front.lockstep
        left = max(0, trainer.max_steps - front.run.steps) if limited else None
        loader = loaders.iterables
        if not whole and is_indexed(loader) and len(loader) == length <= (left or length):
            return loader  # type: ignore[no-any-return]
        batches = self._lookahead.over(_batches_of(loaders, self._lookahead.length))
        return islice(updates(batches, size) if whole else batches, left)

    def _run_batch(self, fetcher: Fetcher, batch: Any, whole: bool) -> None:
        trainer, front, progress = self._trainer, self._front, self._loop.batch_progress
        size = trainer.accumulate_grad_batches if whole else 1
        counters = counters_of(trainer) if front.is_added else None
        if counters:  # it goes in the place of the batch before
            if not self._loop._should_accumulate():
                trainer.lightning_module.zero_grad()
            self._move_to((progress.current.ready - 1) // size * size)
        elif not front.lockstep:
            self._move_to(front.share.batch * size)
            self._count_steps(front.run.steps)
        if whole:
            self._run_update(fetcher, batch)
        else:
            self._advance(fetcher, batch)
        if counters:
            restore_counters(trainer, counters)

    def _run_update(self, fetcher: Fetcher, share: Any) -> None:
        """Lightning goes through all micro-batches, so that it calls its hooks as usual."""
        front, progress = self._front, self._loop.batch_progress
        pieces = front.pieces_of(share)
        update = share["updates"][0]
        left = (self._lookahead.length or math.inf) - progress.current.ready
        count = int(min(left, self._trainer.accumulate_grad_batches))
        for number in range(count):
            last = number == count - 1
            self._pieces = [each for each in pieces if min(each.number, count - 1) == number]
            batch = (
                self._pieces[0].batch
                if self._pieces
                else update.batches[number % len(update.batches)]
            )
            with front.summand(self._pieces[0].scale if self._pieces else 1.0, last):
                self._advance(fetcher, batch)
        self._pieces = None

    def _advance(self, fetcher: Fetcher, batch: Any) -> None:
        front, loop = self._front, self._loop
        fetcher.batch, number = batch, loop.batch_progress.current.ready + 1
        fetcher.done = number == self._lookahead.length
        steps = fetcher.done or not number % self._trainer.accumulate_grad_batches
        defers = not steps and self._pieces is None
        logging = self._logged.batch(fetcher.done, front.share.counts and self._pieces != [])
        with front.run.no_sync() if defers else nullcontext(), logging:
            loop.advance(fetcher)
        fetcher.batch = None
        if not (fetcher.done or front.is_extra):
            loop.on_advance_end(fetcher)

    def _training_step(self, step: Callable[..., Any], batch: Any, *number: int) -> Any:
        trainer = self._trainer
        if self._pieces is None:
            return step(batch, *number)
        if not self._pieces:
            return torch.zeros((), device=trainer.strategy.root_device, requires_grad=True)
        output = step(batch, *number)
        for piece in self._pieces[1:]:  # of a worker that was lost
            more = step(trainer.strategy.batch_to_device(piece.batch), *number)
            output = _loss_in(output) + _loss_in(more) * piece.scale / self._pieces[0].scale
        return torch.zeros((), requires_grad=True) if output is None else output

    def _optimizer_step(self, step: Callable[..., Any], optimizer: Any, **options: Any) -> Any:
        """Lightning's closure has forward and backward, and the gradient must be whole before the
        step begins. Only an optimizer from outside torch might want its closure later."""
        kind = type(optimizer)

        def closure_first(step: Callable[..., Any], closure: Any = None, **options: Any) -> Any:
            with torch.enable_grad():
                result = closure() if closure else None
            step(**options)
            return result

        plain = kind.__module__.startswith("torch.optim.") and kind is not torch.optim.LBFGS
        with Hooks() as hooks:
            if plain or self._pieces is not None:
                hooks.wrap(optimizer, "step", closure_first)
            return step(optimizer, **options)

    def _end(self, fetcher: Fetcher) -> None:
        """What follows the last batch, such as validation, comes once the pass has ended."""
        loop, length = self._loop, self._lookahead.length
        if not self._front.lockstep:
            self._count_steps(self._front.run.steps)
            if length is None:
                return
            self._move_to(length)
            loop.batch_progress.is_last_batch = True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if loop.batch_progress.is_last_batch:
            loop.on_advance_end(fetcher)

    def _move_to(self, batches: int) -> None:
        progress = self._loop.batch_progress
        before = progress.total.ready - progress.current.ready
        set_all(progress, batches, before + batches)

    def _count_steps(self, steps: int) -> None:
        """Other workers have made steps too."""
        loop, optimizers = self._loop, len(self._trainer.optimizers)
        loop._batches_that_stepped = steps
        set_all(loop.automatic_optimization.optim_progress.optimizer.step, steps, steps)
        set_all(loop.manual_optimization.optim_step_progress, *[steps * optimizers] * 2)

    def _update_schedulers(
        self, update: Callable[..., None], interval: str, **options: Any
    ) -> None:
        """Only one worker has the epoch's last batch, so all do this after the pass."""
        if interval == "step" or not self._front.in_batch:
            update(interval, **options)

    def _should_validate(self, should: Callable[[Any], bool], fetcher: Any) -> bool:
        """In a pass, the main worker does once the run is past a batch at which it was due."""
        if not self._front.in_batch:
            return should(fetcher)
        every, done = self._trainer.val_check_batch, self._loop.batch_progress.current.ready
        checked, self._checked = self._checked, done
        due = done // every > checked // every if every else should(fetcher)
        return bool(due and self._front.is_main and self._loop._should_check_val_epoch())


def _batches_of(loaders: Any, limit: int | None) -> Iterator[Any]:
    """Their own iterator does not stop at `limit_train_batches`."""
    for batch, _, _ in islice(loaders, limit):
        yield batch


def _loss_in(output: Any) -> Any:
    return output["loss"] if isinstance(output, dict) else 0.0 if output is None else output
