"""The front end for transformers' `Trainer` and its subclasses, such as TRL's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from paceline.errors import UsageError
from paceline.integrations import front_end
from paceline.integrations.hooks import Hooks, bound, require_hooks

_TESTED = "5.27.*"
_NEEDED = {
    "_prepare_for_training": "max_steps train_dataloader",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch",
    "get_batch_samples": "epoch_iterator num_batches",
    "_get_num_items_in_batch": "batch_samples device",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch start_time",
    **dict.fromkeys(("training_step", "evaluation_loop", "prediction_step", "_evaluate"), ""),
    **dict.fromkeys(("_save_checkpoint", "_finalize_training", "callback_handler.callbacks"), ""),
}


def install(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "Trainer.train", _train)
    if hasattr(module.Trainer, "_move_model_to_device"):
        wrapt.wrap_function_wrapper(module, "Trainer._move_model_to_device", _move_unless_on_meta)


def _move_unless_on_meta(move: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> None:
    if not front_end.is_on_meta(bound(move, *args, **kwargs)["model"]):
        move(*args, **kwargs)


def _train(train: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
    if not front_end.is_wanted():
        front_end.note_second_training("trainer.train()")
        return train(*args, **kwargs)
    require_hooks(trainer, "transformers", _TESTED, _NEEDED)
    arguments = bound(train, *args, **kwargs)
    _require_supported(trainer, arguments)
    from paceline.integrations.trainer.training import TrainerRun

    with Hooks() as hooks:
        TrainerRun(trainer, hooks, resumes=bool(arguments.pop("resume_from_checkpoint", None)))
        return train(**arguments)


def _require_supported(trainer: Any, arguments: dict[str, Any]) -> None:
    args = trainer.args
    backends = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        "the Trainer's own DDP": args.world_size > 1,
        f"{args.n_gpu} GPUs in one process": args.n_gpu > 1,
    }
    if backend := next((name for name, used in backends.items() if used), None):
        raise front_end.refusal_of_backend(backend)
    if arguments.get("trial") is not None or args.auto_find_batch_size:
        raise UsageError(
            "hyperparameter_search and auto_find_batch_size start training over, and a launch is "
            "one run. Launch the script once for each setting."
        )
    if hasattr(trainer, "num_generations"):
        raise UsageError(
            f"{type(trainer).__name__} generates its samples and compares them across a whole "
            "batch, which workers that each have a part cannot do. Start it without paceline."
        )
