"""Makes the prepared training loader `run.batches`, and tells an `Accelerator` of the run."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.state import PartialState
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor

from paceline.errors import UsageError
from paceline.integrations.accelerate.evaluation import SharedForward
from paceline.integrations.front_end import FrontEnd, Lookahead, refusal_of_resume
from paceline.integrations.hooks import Hooks, bound
from paceline.integrations.prepared import follow_step, plain_loader, shuffles
from paceline.worker.data.order import has_length, is_indexed


class AccelerateLoop:
    """It joins at the first loop over the training loader, and lasts as long as the script."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._front: FrontEnd | None = None
        self._held_out = False  # another loader has given a batch since the last backward pass
        self._position = 0  # the batches of this epoch so far
        self._trains = False  # whether the model was in training mode in the first loop
        self._trackers: Callable[[], None] | None = None  # starts them, on the main worker
        self._hooks = hooks = Hooks()
        for kind in (DataLoaderShard, DataLoaderDispatcher):
            hooks.replace(kind, "__iter__", self._iterating(kind.__iter__))
        for name in ("is_main_process", "is_local_main_process"):
            hooks.replace(PartialState, name, property(lambda state: self._is_main()))
        for name in ("backward", "no_sync", "gather", "reduce", "init_trackers", "load_state"):
            hooks.wrap(accelerator, name, getattr(self, f"_{name}"))
        for name in ("log", "get_tracker"):
            hooks.wrap(accelerator, name, self._with_trackers)
        for name in ("save_state", "save_model"):
            hooks.wrap(accelerator, name, self._save)

    def state_dict(self) -> dict[str, int]:
        return {"step": self._accelerator.step, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._accelerator.step, self._position = state["step"], state["position"]

    def _is_main(self) -> bool:
        return not self._front or self._front.acts_as_main

    def _iterating(self, plain: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        def iterate(loader: Any) -> Iterator[Any]:
            if self._is_training(loader):
                return self._batches(loader)
            if not self._front:
                return plain(loader)
            batches = self._whole_batches(self._front, plain(loader))
            if len(models := self._accelerator._models) > 1:
                return batches
            return SharedForward(self._front, models[0], plain_loader(loader)).over(batches)

        return iterate

    def _has_share(self, front: FrontEnd) -> bool:
        """Whether the batch in hand is cut. A held-out one is not, even in the middle of a step."""
        return front.in_batch and front.lockstep and not self._held_out

    def _whole_batches(self, front: FrontEnd, batches: Iterator[Any]) -> Iterator[Any]:
        with front.drawing_as_the_run():  # a loader's seeds move the order of later epochs
            first = list(islice(batches, 1))
        try:
            for batch in chain(first, batches):
                self._held_out = True
                yield batch
        finally:
            self._held_out = False

    def _is_training(self, loader: Any) -> bool:
        """Training has the first loader that shuffles, or else the first of all."""
        accelerator = self._accelerator
        shuffled = [each for each in accelerator._dataloaders if shuffles(each)]
        if not any(loader is each for each in shuffled[:1] or accelerator._dataloaders[:1]):
            return False
        if not (accelerator._optimizers and accelerator._models and torch.is_grad_enabled()):
            return False
        trains = any(model.training for model in accelerator._models)
        self._trains |= trains
        return trains or not self._trains

    def _join(self) -> FrontEnd:
        models, prepared = self._accelerator._models, self._accelerator._optimizers
        optimizers = [each.optimizer for each in prepared]
        model = models[0] if len(models) == 1 else models
        front = FrontEnd(
            "Accelerate", model, optimizers, {"accelerator": self}, [self._accelerator]
        )
        for optimizer in prepared:
            follow_step(optimizer)
        front.results.follow_pretrained()
        front.results.follow(type(self._accelerator), "save", "f", 1)
        return front

    def _batches(self, loader: Any) -> Iterator[Any]:
        self._front = front = self._front or self._join()
        source = plain_loader(loader)
        front.require_rows(
            getattr(source.batch_sampler, "batch_size", 2), "Raise the loader's batch size"
        )
        lookahead = Lookahead(
            len(source) if isinstance(source, Sized) and has_length(source) else None
        )
        loader.begin()
        loader.set_epoch(loader.iteration)
        self._position = 0
        steps = None if front.behind else front.run.steps
        try:
            for batch in front.run.batches(
                source if is_indexed(source) else lookahead.over(source)
            ):
                front.begin_batch()
                self._position += not front.is_added
                loader.end_of_dataloader = self._position == lookahead.length
                device = getattr(loader, "device", self._accelerator.device)
                yield batch if device is None else send_to_device(batch, device)
            loader.iteration += 1
        finally:
            loader.end()
        if steps == 0 == front.run.steps and self._position and front.run.workers > 1:
            raise UsageError(
                "a loop over the training loader has made no step, and each worker has seen only "
                "its own rows in it. If it is not meant to train, as when it computes statistics "
                "of the data, put the whole loop inside `with torch.no_grad():`."
            )

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        if not (self._front and (self._front.in_batch or self._front.repeating)):
            raise UsageError(
                "accelerator.backward() was called outside a loop over the training loader, so "
                "each worker would train a model of its own. Pass the model, the optimizer and "
                "that loader to accelerator.prepare, before any other loader, and call "
                "model.train() before the loop. Or use paceline.join and run.batches."
            )
        self._held_out = False
        backward(loss, **options)

    @contextmanager
    def _no_sync(self, no_sync: Callable[..., Any], model: Any) -> Iterator[None]:
        with self._front.run.no_sync() if self._front else nullcontext():
            yield

    def _gather(self, gather: Callable[..., Any], tensors: Any) -> Any:
        front = self._front
        if not (front and self._has_share(front)):
            return gather(tensors)

        def of_all(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] == (front.share.rows,):
                return front.run.gather(tensor)
            own = torch.atleast_1d(tensor.detach()) if front.share.counts else None
            return torch.cat([t.to(tensor.device) for t in front.from_all(own) if t is not None])

        return recursively_apply(of_all, tensors)

    def _reduce(
        self, reduce: Callable[..., Any], tensor: Any, reduction: str = "sum", **more: Any
    ) -> Any:
        front, reduced = self._front, reduce(tensor, reduction, **more)
        if not (front and self._has_share(front) and reduction in ("sum", "mean")):
            return reduced
        return recursively_apply(getattr(front.run, reduction), reduced)

    def _init_trackers(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Only the run shows which worker is to log."""
        self._trackers = partial(start, *args, **kwargs)

    def _with_trackers(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_main() and (start := self._trackers):
            self._trackers = None
            start()
        return method(*args, **kwargs) if self._is_main() or method.__name__ != "log" else None

    def _load_state(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._front:
            raise refusal_of_resume("accelerator.load_state")
        return load(*args, **kwargs)

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_main():
            return None
        if not self._front:
            return save(*args, **kwargs)
        self._front.show_committed()
        saved = save(*args, **kwargs)
        self._front.results.bring(bound(save, *args, **kwargs).get("save_directory"))
        return saved
