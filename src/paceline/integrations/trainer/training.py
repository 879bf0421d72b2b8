"""Runs `Trainer.train` on all workers. The Trainer's own loop clips, steps, logs and saves."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from paceline.errors import UsageError
from paceline.integrations.front_end import FrontEnd, is_on_meta, is_split, refusal_of_resume
from paceline.integrations.hooks import Hooks, bound
from paceline.integrations.prepared import follow_step
from paceline.integrations.trainer.evaluation import share_evaluation
from paceline.integrations.trainer.progress import TrainerProgress
from paceline.integrations.trainer.splitting import SplitSteps, options_for_join
from paceline.integrations.trainer.steps import TrainerSteps, has_summed_loss

_MOST_ADDED = 1000  # batches of lost rows in an epoch


class _NoBatches(Exception):
    """The Trainer would take an epoch in which this worker has none for the end of the data."""


class TrainerRun:
    """`resumes` says that the script has asked for one of the Trainer's own checkpoints."""

    _front: FrontEnd
    _steps: TrainerSteps

    def __init__(self, trainer: Any, hooks: Hooks, resumes: bool) -> None:
        self._trainer, self._hooks, self._resumes = trainer, hooks, resumes
        self._progress = TrainerProgress(trainer)
        self._epoch: int | None = -1  # the run's
        self._batches: Generator[Any, None, None] | None = None
        hooks.wrap(trainer, "_prepare_for_training", self._join)
        hooks.wrap(trainer, "training_step", self._training_step)

    def _join(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, hooks = self._trainer, self._hooks
        with Hooks() as meanwhile:
            if is_on_meta(trainer.model):  # `join` gives it a device
                meanwhile.replace(trainer.accelerator, "device_placement", False)
            model, loader = prepare(*args, **kwargs)
        steps: TrainerSteps
        if split := is_split():
            steps = SplitSteps(trainer, loader, hooks)
        else:
            steps = TrainerSteps(trainer, loader, has_summed_loss(trainer))
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        keep, options = {"trainer": self._progress}, options_for_join(trainer, split)
        self._front = front = FrontEnd(
            "the Trainer", trainer.model, [optimizer], keep, [trainer.state], options
        )
        if options.get("weights"):
            front.remark(f"the model has the weights of {', '.join(map(str, options['weights']))}")
        if self._resumes and not front.behind:
            raise refusal_of_resume("resume_from_checkpoint")
        follow_step(trainer.optimizer)
        self._steps = steps
        steps.attach(front)
        self._progress.attach(front, hooks, steps)
        share_evaluation(trainer, front, hooks)
        sized = trainer.state.num_train_epochs <= trainer.state.max_steps
        front.plan_epochs(trainer.state.num_train_epochs if sized else None)
        hooks.wrap(trainer, "_run_epoch", self._run_epoch)
        hooks.wrap(trainer, "get_batch_samples", self._get_batch_samples)
        hooks.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        hooks.wrap(trainer, "_finalize_training", self._finalize)
        return model, loader

    def _training_step(self, step: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
        if not (hasattr(self, "_front") and self._front.in_batch):
            raise UsageError(
                f"{type(self._trainer).__name__} has a training loop of its own, which paceline "
                "cannot enter. Start it without paceline."
            )
        return self._steps.train(lambda inputs, count: step(model, inputs, count))

    def _run_epoch(self, run_epoch: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        trainer, front, given = self._trainer, self._front, bound(run_epoch, *args, **kwargs)
        if self._epoch is not None and self._epoch < given["epoch"]:
            self._epoch = front.next_epoch()
        if self._epoch != given["epoch"]:
            trainer.control.should_training_stop = self._epoch is None
            return
        self._progress.begin_epoch(given["epoch"], given["steps_in_epoch"])
        given["num_update_steps_per_epoch"] += _MOST_ADDED
        self._batches = None
        try:
            run_epoch(**given)
        except _NoBatches:
            if not (front.behind or front.stopped):
                self._end_epoch(given)
        if self._batches and self._has_all_steps():
            next(self._batches, None)  # so the pass ends as one that has run out of batches
        if self._batches:
            self._batches.close()
        if not front.behind and (self._has_all_steps() or not self._steps.has_data):
            trainer.control.should_training_stop = True

    def _has_all_steps(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)

    def _end_epoch(self, given: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_epoch_end(
            trainer.args, trainer.state, trainer.control
        )
        names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, **{n: given[n] for n in names})

    def _get_batch_samples(self, _: object, epoch_iterator: Any, *args: Any, **kw: Any) -> Any:
        is_first = self._batches is None
        self._batches = self._batches or self._steps.batches(epoch_iterator)
        samples = next(self._batches, [])
        if is_first and not samples:
            raise _NoBatches
        self._progress.follow_role()
        return samples, None

    def _save_checkpoint(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if self._front.is_main:
            self._front.show_committed()
            save(*args, **kwargs)

    def _finalize(self, finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """If the main worker is lost meanwhile, its successor does so once the run has ended."""

        def finish() -> Any:
            self._progress.follow_role()
            self._find_best()
            return finalize(*args, **kwargs)

        front, last_epoch = self._front, self._trainer.state.num_train_epochs - 1
        front.leave_epochs(complete=self._has_all_steps() and self._epoch == last_epoch)
        results = [finish()] if front.run.is_main else []
        front.close()
        front.exit_unless_main()
        results = results or [finish()]
        front.results.bring(self._trainer.args.output_dir)
        front.results.follow_all()
        for name in ("save_metrics", "save_state", "create_model_card"):
            front.results.follow(type(self._trainer), name)
        return results[0]

    def _find_best(self) -> None:
        """An earlier main worker may have saved it."""
        args, state = self._trainer.args, self._trainer.state
        if not (args.load_best_model_at_end and state.best_global_step):
            return
        folder = Path(args.output_dir, f"checkpoint-{state.best_global_step}")
        if folder.is_dir():
            state.best_model_checkpoint = str(folder)
        elif state.best_model_checkpoint:
            raise UsageError(
                f"load_best_model_at_end needs {folder}, which a worker on another machine has "
                "saved. Copy it here and use --resume, or give output_dir a shared file system."
            )
