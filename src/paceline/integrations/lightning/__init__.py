"""The front end for Lightning's `Trainer`, under either of its package names."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from paceline.errors import UsageError
from paceline.integrations import front_end
from paceline.integrations.hooks import Hooks, bound, require_hooks

_TESTED = "2.6.*"
_OF_THE_FIT_LOOP = "setup_data on_advance_start on_advance_end on_run_end epoch_progress"
_OF_THE_EPOCH_LOOP = (
    "run reset advance on_advance_end update_lr_schedulers _should_accumulate _results "
    "_should_check_val_fx batch_progress _batches_that_stepped val_loop.on_run_start "
    "automatic_optimization.optim_progress manual_optimization.optim_step_progress"
)
_NEEDED = [
    *("_run_stage", "_data_connector.prepare_data", "_signal_connector.register_signal_handlers"),
    *(f"fit_loop.{name}" for name in _OF_THE_FIT_LOOP.split()),
    *(f"fit_loop.epoch_loop.{name}" for name in _OF_THE_EPOCH_LOOP.split()),
]


def install(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")

    def fit(fit: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        if not front_end.is_wanted():
            front_end.note_second_training("trainer.fit()")
            return fit(*args, **kwargs)
        if finders := [each for each in trainer.callbacks if hasattr(each, "_early_exit")]:
            if finders[0]._early_exit:  # a Tuner's trial, which puts the weights back
                return fit(*args, **kwargs)
            raise UsageError(
                f"{type(finders[0]).__name__} starts training over inside fit(), and a launch is "
                "one run. Use Tuner(trainer) before fit() instead."
            )
        require_hooks(trainer, package.partition(".")[0], _TESTED, dict.fromkeys(_NEEDED, ""))
        if (strategy := type(trainer.strategy).__name__) != "SingleDeviceStrategy":
            raise front_end.refusal_of_backend(f"Lightning's {strategy}")
        from paceline.integrations.lightning.fitting import Fitting

        arguments = bound(fit, *args, **kwargs)
        path = arguments.pop("ckpt_path", None)
        with Hooks() as hooks:
            # Without a checkpoint, "last" stands for a fresh start.
            fitting = Fitting(trainer, package, hooks, resumes=path not in (None, "last"))
            fit(**arguments)
        fitting.end()
        return None

    wrapt.wrap_function_wrapper(module, "Trainer.fit", fit)
