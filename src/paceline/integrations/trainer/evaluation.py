"""Shares a Trainer's evaluation. The workers compute its batches, and then each has the Trainer's
own loop go over the results, so that metrics come out as they would alone."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.integrations.front_end import FrontEnd
from paceline.integrations.hooks import Hooks, bound
from paceline.integrations.prepared import plain_loader, shuffles
from paceline.integrations.trainer.side_metrics import SideMetrics
from paceline.torch_internals import tree_map_only


def share_evaluation(trainer: Any, front: FrontEnd, hooks: Hooks) -> None:
    side_metrics = SideMetrics(trainer, front)

    def evaluate(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`eval_on_start` has been done in a run that this process joins or resumes."""
        return {} if front.behind else method(*args, **kwargs)

    def evaluation_loop(loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, step = bound(loop, *args, **kwargs), trainer.prediction_step
        loss_only = given.get("prediction_loss_only")
        loss_only = trainer.args.prediction_loss_only if loss_only is None else loss_only
        preprocess = trainer.preprocess_logits_for_metrics

        def predict(number: int, inputs: Any) -> Any:
            with side_metrics.taking("eval") as taken:
                loss, logits, labels = step(
                    trainer.model_wrapped, inputs, loss_only, ignore_keys=given.get("ignore_keys")
                )
            if preprocess and logits is not None:  # which makes them small enough to send
                logits = preprocess(logits, labels)
            return (loss, logits, labels), taken

        def recall(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            number = next(numbers)
            result, taken = known.pop(number, None) or predict(number, inputs)
            side_metrics.give("eval", taken)
            return tree_map_only(Tensor, lambda each: each.to(trainer.args.device), result)

        front.show_committed()
        if callable(switch := getattr(trainer.optimizer, "eval", None)):
            switch()  # a schedule-free optimizer has other weights for evaluation
        loader, numbers = plain_loader(given["dataloader"]), itertools.count()
        known = {} if shuffles(loader) else front.outputs(loader, predict)
        with Hooks() as inner, front.drawing_as_the_run():
            inner.replace(trainer, "prediction_step", recall)
            inner.replace(trainer, "preprocess_logits_for_metrics", None)
            return loop(*args, **kwargs)

    hooks.wrap(trainer, "_evaluate", evaluate)
    hooks.wrap(trainer, "evaluation_loop", evaluation_loop)
