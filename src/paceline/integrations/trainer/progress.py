"""Keeps a Trainer's count of steps and its callbacks with the run, and lets one worker report."""

import dataclasses
from collections.abc import Callable
from typing import Any

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback

from paceline.integrations.attributes import numbers_in, restore_tensors, tensors_in
from paceline.integrations.front_end import FrontEnd
from paceline.integrations.hooks import Hooks
from paceline.integrations.trainer.steps import TrainerSteps
from paceline.state import tree

_COUNTERS = (
    *("_total_loss_scalar", "_initial_global_step", "_globalstep_last_logged"),
    *("current_flos", "_total_train_tokens"),
)
_REPORTERS = ("transformers.integrations", "transformers.utils.notebook")
_DECISIONS = ("log", "evaluate", "save", "epoch_stop", "training_stop")


class TrainerProgress:
    """It is in `keep=`, so it reaches checkpoints and joiners."""

    _front: FrontEnd
    _steps: TrainerSteps

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._callbacks = list(trainer.callback_handler.callbacks)
        self._withheld: list[Any] = []  # the callbacks that only the main worker has
        self._first_step = 0  # of this epoch
        self._epoch = self._micro_batches = 0

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {k: v for k, v in dataclasses.asdict(trainer.state).items() if "process" not in k}
        return {
            "state": state,
            "counters": {
                name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)
            },
            "loss": float(getattr(trainer, "_tr_loss", 0.0)),
            "first_step": self._first_step,
            "callbacks": {name: numbers_in(each) for name, each in self._deciders().items()},
            "tensors": tree.pack(
                {name: tensors_in(each, trainer.model) for name, each in self._deciders().items()}
            ),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, self._first_step = self._trainer, saved["first_step"]
        # A resumed run may have been given more steps.
        ends = {name: getattr(trainer.state, name) for name in ("max_steps", "num_train_epochs")}
        vars(trainer.state).update(saved["state"] | ends)
        vars(trainer).update(saved["counters"])
        if hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.fill_(saved["loss"])
        tensors = tree.unpack(saved["tensors"])
        for name, callback in self._deciders().items():
            restore_tensors(callback, trainer.model, tensors.get(name, {}))
            vars(callback).update(saved["callbacks"].get(name, {}))

    def attach(self, front: FrontEnd, hooks: Hooks, steps: TrainerSteps) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._front, self._steps = front, steps
        if not front.is_main:
            self._withheld = [each for each in handler.callbacks if _reports(each)]
            handler.callbacks = [each for each in handler.callbacks if not _reports(each)]
        for name in ("is_world_process_zero", "is_local_process_zero"):
            hooks.replace(trainer, name, lambda: front.is_main)
            setattr(trainer.state, name, front.is_main)
        hooks.wrap(handler, "on_step_end", self._on_step_end)
        hooks.wrap(handler, "on_epoch_end", self._on_epoch_end)

    def begin_epoch(self, epoch: int, micro_batches: int) -> None:
        self._epoch, self._micro_batches = epoch, micro_batches
        if not self._front.behind:
            self._first_step = self._trainer.state.global_step

    def follow_role(self) -> None:
        """A worker that has become the main one begins to report."""
        trainer, state = self._trainer, self._trainer.state
        state.is_world_process_zero = state.is_local_process_zero = self._front.is_main
        if self._withheld and self._front.is_main:
            handler, others = trainer.callback_handler, trainer.callback_handler.callbacks
            handler.callbacks, self._withheld = self._withheld, []
            handler.call_event("on_train_begin", trainer.args, state, trainer.control)
            handler.callbacks = others + handler.callbacks

    def _on_step_end(self, event: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        front, side_metrics = self._front, self._steps.side_metrics
        self.follow_role()
        if front.lockstep:
            self._steps.count_tokens()
        if front.lockstep and front.is_extra:
            state.global_step -= 1
            self._trainer._tr_loss -= self._steps.loss
            return control
        if not front.lockstep:
            state.global_step -= 1
            self._trainer._tr_loss -= self._steps.loss
            self._catch_up(front.current.steps_made)
        self._place_in_epoch()
        control = self._decide(event(args, state, control))
        on_schedule = front.lockstep and _flow(args, state, type(control)()).should_log
        if on_schedule or control.should_log:
            side_metrics.before_log(together=on_schedule)
        return control

    def _on_epoch_end(self, event: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if not self._front.lockstep:
            self._catch_up(self._front.run.steps)
            self._place_in_epoch()
        self.follow_role()
        before = control.should_log
        control = event(args, state, control)
        if control.should_log and not before:
            self._steps.side_metrics.before_log(together=False)
        if not self._front.is_main:
            control.should_training_stop &= self._front.lockstep
        return control

    def _catch_up(self, steps: int) -> None:
        """Other workers have made steps too. What was due at any of them is due now."""
        trainer, state = self._trainer, self._trainer.state
        while state.global_step < steps:
            state.global_step += 1
            trainer._tr_loss += self._steps.loss
            if self._front.is_main:
                _flow(trainer.args, state, trainer.control)

    def _place_in_epoch(self) -> None:
        trainer = self._trainer
        steps = trainer.state.global_step - self._first_step
        done = steps * trainer.args.gradient_accumulation_steps
        trainer.state.epoch = self._epoch + min(1.0, done / self._micro_batches)

    def _decide(self, control: Any) -> Any:
        """A worker that sees only some of the steps leaves every decision to the main one."""
        for name in _DECISIONS if not (self._front.lockstep or self._front.is_main) else ():
            setattr(control, f"should_{name}", False)
        return control

    def _deciders(self) -> dict[str, Any]:
        others = [each for each in self._callbacks if not _reports(each)]
        return {f"{number} {type(each).__name__}": each for number, each in enumerate(others)}


def _flow(args: Any, state: Any, control: Any) -> Any:
    return DefaultFlowCallback().on_step_end(args, state, control)


def _reports(callback: object) -> bool:
    kinds = type(callback).__mro__
    return isinstance(callback, PrinterCallback | ProgressCallback) or any(
        kind.__module__.startswith(_REPORTERS) for kind in kinds
    )
