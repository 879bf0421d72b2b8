"""A Trainer under `--parallel`, where `run.backward` takes the place of its `training_step`."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.integrations.front_end import FrontEnd, is_on_meta
from paceline.integrations.hooks import Hooks
from paceline.integrations.trainer.steps import Step, TrainerSteps, has_stock_loss
from paceline.state import pretrained
from paceline.state.absent import made_up
from paceline.worker.cutting.dry_runs import dry_run


def options_for_join(trainer: Any, split: bool) -> dict[str, Any]:
    """A model on the meta device has the weights of the folder that its configuration is from."""
    options, model = {}, trainer.model
    if split and trainer.args.max_grad_norm > 0:
        options["clip_norm"] = trainer.args.max_grad_norm
    if is_on_meta(model):
        names = {str(each.name_or_path) for each in pretrained.transformers_in(model)} - {""}
        for name in (name for name in names if not Path(name).is_dir()):
            raise UsageError(
                f"the model is on the meta device, and its configuration is from {name}, which is "
                "no folder with weights on this machine. For a model on the Hub, write "
                f"AutoConfig.from_pretrained(huggingface_hub.snapshot_download({name!r}))."
            )
        options["weights"] = sorted(map(Path, names)) or None
    return options


class SplitSteps(TrainerSteps):
    """One group computes all of each step. The run clips, so the Trainer logs no `grad_norm`."""

    def __init__(self, trainer: Any, loader: Any, hooks: Hooks) -> None:
        super().__init__(trainer, loader, sums=True)
        self._counts: bool | None = None  # whether the model divides by the Trainer's count
        for name in ("_clip_grad_norm", "_get_grad_norm"):
            hooks.replace(trainer, name, lambda *args, **kwargs: None)
        # The Trainer asks after the step, by when the run has advanced the schedule.
        self._present_rate, self._rate = trainer._get_learning_rate, 0.0
        hooks.replace(trainer, "_get_learning_rate", lambda: self._rate)

    def attach(self, front: FrontEnd) -> None:
        trainer, args = self._trainer, self._trainer.args
        if not has_stock_loss(trainer) or getattr(args, "loss_type", None) == "dft":  # TRL's
            raise _refusal(f"this {type(trainer).__name__} computes a loss of its own")
        if trainer.accelerator.scaler:
            raise UsageError("--parallel cannot scale a Trainer's loss. Use bf16=True, not fp16.")
        super().attach(front)
        if front.is_whole_nowhere and args.save_strategy != "no" and not args.save_only_model:
            args.save_only_model = True
            front.remark("the Trainer's checkpoints lack the optimizer. To resume, use --resume")

    def _train_pieces(self, step: Step) -> Tensor:
        trainer, run, update = self._trainer, self._front.run, self._share["updates"][0]
        if run.workers > 1 or len(self._share["updates"]) != update.size:
            raise UsageError(
                "under --parallel a Trainer runs on one group of processes. Give that as many "
                "stages as there are processes, as in -n 4 --parallel pipeline:stages=4."
            )
        self._rate = self._present_rate()
        trainer.model.train()
        if callable(switch := getattr(trainer.optimizer, "train", None)):
            switch()
        total = torch.zeros((), device=trainer.args.device)
        for batch in update.batches:
            inputs = dict(trainer._prepare_inputs(batch))
            last = batch is update.batches[-1]
            with trainer.compute_loss_context_manager(), self._front.summand(1.0, last):
                if factor := self._factor(inputs, update):
                    loss = run.backward(inputs, None, loss_fn=_ModelLoss(factor))
                    total = total + loss.to(total.device)
        return total

    def _factor(self, inputs: dict[str, Any], update: Any) -> float:
        """From the mean that the model returns to this micro-batch's term of the step's loss."""
        trainer, part = self._trainer, 1.0
        if update.count is not None:
            count = int(trainer._get_num_items_in_batch([inputs], trainer.args.device))
            if not count:
                return 0.0
            if self._counts is None:
                self._counts = self._divides_by(count, inputs)
            part = count / int(update.count) if self._counts else 1.0
        scaled = trainer.loss_is_scaled_for_ga
        scaled = update.count is not None if scaled is None else scaled
        return part if scaled else part / len(update.batches)

    def _divides_by(self, count: int, inputs: dict[str, Any]) -> bool:
        """Whether the model uses `num_items_in_batch`, as a mean's denominator, or ignores it."""
        model = self._trainer.model
        with torch.no_grad(), dry_run(model), made_up(model.parameters(), dense=False):
            given: list[dict[str, int]] = [{}, {"num_items_in_batch": 4 * count}]
            mean, divided = (float(_ModelLoss(1)(model(**inputs, **more), None)) for more in given)
        for divides in (True, False):
            if math.isclose(mean, divided * (4 if divides else 1), rel_tol=1e-3):
                return divides
        raise _refusal("the model's loss is no plain mean over its labels")


class _ModelLoss:
    def __init__(self, factor: float) -> None:
        self._factor = factor

    def __call__(self, output: Any, y: None) -> Tensor:
        if isinstance(output, dict) and "loss" not in output:
            raise UsageError("the model returns no loss. Give the Trainer's batches their labels.")
        loss: Tensor = output["loss"] if isinstance(output, dict) else output[0]
        return loss * self._factor


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, and under --parallel a Trainer must use the one that the model returns. In "
        "place of trainer.train(), import paceline and write these two lines, with your loss as "
        "loss_fn(output, y):\n"
        "    run = paceline.join(model, trainer.create_optimizer())\n"
        "    for x in run.batches(trainer.get_train_dataloader()): "
        "y = x.pop('labels'); run.step(run.backward(x, y, loss_fn=loss_fn))"
    )
