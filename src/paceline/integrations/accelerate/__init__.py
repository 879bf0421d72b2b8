"""The front end for a loop on Accelerate's `prepare` and `backward`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from paceline.integrations import front_end
from paceline.integrations.hooks import require_hooks
from paceline.worker.variables.stack import script_frames

_TESTED = "1.16.*"
_NEEDED = {
    **dict.fromkeys(("_models", "_optimizers", "_dataloaders", "step", "backward", "gather"), ""),
    **dict.fromkeys(("gradient_state._add_dataloader", "gradient_state.end_of_dataloader"), ""),
}


def install(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "Accelerator.__init__", _init)


def _init(init: Callable[..., None], accelerator: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    callers = (frame.f_globals.get("__name__") for frame in script_frames())
    if not front_end.is_wanted() or "transformers.trainer" in callers:
        return
    require_hooks(accelerator, "accelerate", _TESTED, _NEEDED)
    if (backend := accelerator.distributed_type.value) != "NO":
        raise front_end.refusal_of_backend(f"Accelerate's {backend}")
    from paceline.integrations.accelerate.loop import AccelerateLoop

    AccelerateLoop(accelerator)
