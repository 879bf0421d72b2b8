"""Runs Lightning's `fit` on all workers: its start and its end, its epochs, and who reports."""

import importlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from paceline.errors import UsageError
from paceline.integrations.front_end import FrontEnd, refusal_of_resume
from paceline.integrations.hooks import Hooks
from paceline.integrations.lightning.epochs import EpochLoop, Fetcher
from paceline.integrations.lightning.progress import LightningProgress, set_all, tallies_of
from paceline.integrations.lightning.validation import share_validation
from paceline.worker import placement


class Fitting:
    """`resumes` says that the script has asked for one of Lightning's own checkpoints."""

    def __init__(self, trainer: Any, package: str, hooks: Hooks, resumes: bool) -> None:
        self._trainer, self._hooks, self._resumes = trainer, hooks, resumes
        self._module = lambda name: importlib.import_module(f"{package}.{name}")
        self._front: FrontEnd | None = None
        place = placement.current
        # Loggers start before the run shows which worker is main.
        self._is_main = not getattr(place, "address", 0) and not getattr(place, "life", 0)
        self._rank_zero_only = self._module("utilities.rank_zero").rank_zero_only
        hooks.replace(type(trainer.strategy), "is_global_zero", property(lambda _: self._is_main))
        hooks.wrap(trainer.strategy, "setup_environment", self._set_up_environment)
        hooks.wrap(trainer._data_connector, "prepare_data", _one_at_a_time)
        # A notice of preemption is the launcher's to answer, with a checkpoint.
        hooks.replace(trainer._signal_connector, "register_signal_handlers", lambda: None)
        # `estimated_stepping_batches` sets up the data before there is an optimizer to join with.
        hooks.replace(self._module("loops.fit_loop"), "_select_data_fetcher", self._fetcher)
        hooks.wrap(trainer, "_run_stage", self._run_stage)

    def end(self) -> None:
        """`fit` has returned."""
        assert self._front
        self._front.exit_unless_main()
        logs = [each.log_dir for each in self._trainer.loggers]
        checkpoints = [
            getattr(each, "dirpath", None) for each in self._trainer.checkpoint_callbacks
        ]
        for folder in [*logs, *checkpoints]:
            self._front.results.bring(folder)
        self._front.results.follow_all()
        self._front.results.follow(type(self._trainer), "save_checkpoint", "filepath")
        for name in ("test", "validate"):  # which add to the logs
            self._front.results.follow(type(self._trainer), name)

    def _set_up_environment(self, set_up: Callable[[], None]) -> None:
        set_up()
        self._rank_zero_only.rank = int(not self._is_main)

    def _fetcher(self, trainer: Any, stage: object) -> Fetcher:
        return Fetcher(trainer, self._front if trainer.current_epoch else None)

    def _run_stage(self, run_stage: Callable[[], Any]) -> None:
        trainer, hooks, fit_loop = self._trainer, self._hooks, self._trainer.fit_loop
        model, keep = trainer.lightning_module, {"lightning": LightningProgress(trainer)}
        if not trainer.optimizers or type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
            raise UsageError(
                "configure_optimizers gave no optimizer, so there is nothing to share."
            )
        self._front = front = FrontEnd(
            "Lightning", model, trainer.optimizers, keep, tallies_of(trainer)
        )
        if self._resumes and not front.behind:
            raise refusal_of_resume("ckpt_path")
        front.plan_epochs(fit_loop.max_epochs if fit_loop.max_epochs >= 0 else None)
        self._follow_role()
        epoch_loop = EpochLoop(trainer, front, hooks, self._follow_role)
        share_validation(trainer, front, hooks)
        hooks.replace(fit_loop.epoch_loop, "run", epoch_loop.run)
        for name in ("on_advance_start", "on_advance_end", "on_run_end"):
            hooks.wrap(fit_loop, name, getattr(self, f"_{name}"))
        hooks.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        run_stage()
        front.close()
        self._follow_role()

    def _on_advance_start(self, start: Callable[[], None]) -> None:
        assert self._front
        if (epoch := self._front.next_epoch()) is None:
            raise StopIteration  # which ends Lightning's loop
        set_all(self._trainer.fit_loop.epoch_progress, epoch, epoch)
        self._follow_role()
        start()

    def _on_advance_end(self, end: Callable[[], None]) -> None:
        assert self._front
        if not self._front.behind:
            end()
        if not (self._front.lockstep or self._front.is_main):
            self._trainer.should_stop = False  # it has not seen all that the main worker has

    def _on_run_end(self, end: Callable[[], None]) -> None:
        assert self._front
        fit_loop = self._trainer.fit_loop
        self._front.leave_epochs(fit_loop.epoch_progress.current.processed == fit_loop.max_epochs)
        self._follow_role()
        end()

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self._front
        if self._is_main:
            self._front.show_committed()
            save(*args, **kwargs)

    def _follow_role(self) -> None:
        assert self._front
        was_main, self._is_main = self._is_main, self._front.is_main
        if was_main == self._is_main:
            return
        trainer, self._rank_zero_only.rank = self._trainer, int(not self._is_main)
        if self._is_main and trainer.enable_autolog_hparams:
            self._module("loggers.utilities")._log_hyperparams(trainer)
        if bar := trainer.progress_bar_callback:
            (bar.enable if self._is_main else bar.disable)()
            if self._is_main and trainer.fit_loop.epoch_progress.current.ready:
                bar.on_train_start(trainer, trainer.lightning_module)
                bar.on_train_epoch_start(trainer, trainer.lightning_module)


def _one_at_a_time(prepare_data: Callable[[], None]) -> None:
    """The workers of a machine would download to the same files."""
    with FileLock(Path(tempfile.gettempdir(), f"paceline-{os.getuid()}-prepare-data.lock")):
        prepare_data()
