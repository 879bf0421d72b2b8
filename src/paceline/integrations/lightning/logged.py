"""Makes what `training_step` logs a value over all workers' rows.

Each worker logs its own. They are put together at the steps that go to the logger, and at the
epoch's last batch, so that other steps cross no link for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from paceline.integrations.front_end import FrontEnd
from paceline.integrations.hooks import Hooks


class Logged:
    def __init__(self, trainer: Any, front: FrontEnd, hooks: Hooks) -> None:
        self._trainer, self._front = trainer, front
        self._results = trainer.fit_loop.epoch_loop._results
        self._latest: dict[str, tuple[Tensor, int]] = {}  # with its rows, in the batch in hand
        self._is_last = False
        self._counts = True  # or its rows are another worker's
        modules = trainer.lightning_module.named_modules()
        self._metrics = {path: each for path, each in modules if isinstance(each, Metric)}
        self._before: dict[str, tuple[int, dict[str, Any]]] = {}  # the batch in hand
        self._updated: set[str] = set()  # in training, since they were last merged
        self._merged: list[Metric] = []
        hooks.wrap(self._results, "update_metrics", self._update)
        hooks.wrap(trainer._logger_connector, "on_batch_end", self._on_batch_end)

    @contextmanager
    def batch(self, is_last: bool, counts: bool) -> Iterator[None]:
        self._latest, self._is_last, self._counts = {}, is_last, counts
        # If the script has not reset them, the next merge must count their past only once.
        for metric in () if self._front.is_main else self._merged:
            metric.reset()
        self._merged = []
        self._before = {
            path: (each.update_count, {} if counts else deepcopy(each.metric_state))
            for path, each in self._metrics.items()
        }
        yield

    def _update(self, update: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
        front = self._front
        if not (front.in_batch and front.lockstep and isinstance(value, Tensor)):
            return update(key, value, batch_size)
        self._latest[key] = value, front.share.rows * self._counts
        if not self._counts and self._results[key].meta.is_sum_reduction:
            value = torch.zeros_like(value)
        return update(key, value, batch_size * self._counts)

    def _on_batch_end(self, end: Callable[[], None]) -> None:
        trainer, front = self._trainer, self._front
        shared = trainer.training and front.in_batch and front.lockstep
        for path, (updates, state) in self._before.items() if shared else ():
            if self._metrics[path].update_count != updates:
                self._updated.add(path)
                vars(self._metrics[path]).update(state)  # without rows that count for nothing
        if shared and not front.is_extra:
            steps = trainer.fit_loop.epoch_loop._batches_that_stepped + 1
            every = trainer.log_every_n_steps
            self._is_last |= 0 <= trainer.max_steps <= trainer.global_step
            if self._is_last or (every and not steps % every):
                self._combine()
        end()

    def _combine(self) -> None:
        metrics = self._of_the_epoch() if self._is_last else {}
        own = [self._latest, {key: each.metric_state for key, each in metrics.items()}]
        everyones = self._front.from_all(own)
        for key, result in self._results.items():
            found = [latest[key] for latest, _ in everyones if key in latest]
            if result.meta.on_step and (found := [each for each in found if each[1]]):
                result._forward_cache = _step_value(result.meta, found).to(found[0][0].dtype)
        for key, metric in metrics.items():
            states = [each[key] for _, each in everyones if key in each]
            _merge(metric, states, getattr(metric, "meta", None))

    def _of_the_epoch(self) -> dict[str, Any]:
        """The logged means, and the torchmetrics, which the script may also compute by itself."""
        means = {k: v for k, v in self._results.items() if v.meta.on_epoch and v.is_tensor}
        updated, self._updated = {path: self._metrics[path] for path in self._updated}, set()
        self._merged = list(updated.values())
        return means | updated


def _step_value(meta: Any, found: list[tuple[Tensor, int]]) -> Tensor:
    values = torch.stack([value.cpu().reshape(()) for value, _ in found])
    if not meta.is_mean_reduction:
        reduced: Tensor = meta.reduce_fx(values)
        return reduced
    rows = torch.tensor([count for _, count in found], device="cpu")
    return (values * rows).sum() / rows.sum()


def _merge(metric: Any, states: list[dict[str, Any]], meta: Any) -> None:
    """As torchmetrics does under DDP."""
    metric._computed = None
    for name, reduce in metric._reductions.items():
        values = [state[name] for state in states]
        if meta and (meta.is_max_reduction or meta.is_min_reduction):
            reduce = meta.reduce_fx
        if isinstance(values[0], list):
            setattr(metric, name, [each.to(metric.device) for own in values for each in own])
        else:
            stacked = torch.stack([each.to(metric.device) for each in values])
            setattr(metric, name, reduce(stacked) if reduce else stacked)
