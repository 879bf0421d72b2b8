"""Notices an optimizer that keeps state in attributes, which no `state_dict()` holds."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

_TORCHS = ("state", "param_groups", "defaults", "_opt_called", "_step_count")
_DEEPEST = 3


class OptimizerAttributes:
    """One that has changed since `join` is taken for state, and any other for a setting."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._watched = [
            (each, _marks(each))
            for each in optimizers
            if not type(each).__module__.startswith("torch.optim.")
            and type(each).state_dict is Optimizer.state_dict
            and not each._optimizer_state_dict_post_hooks
        ]

    def remark(self) -> str | None:
        """What the user must know, once."""
        changed = [
            f"{type(each).__name__}.{name}"
            for each, before in self._watched
            for name, mark in _marks(each).items()
            if mark != before.get(name)
        ]
        if not changed:
            return None
        self._watched = []
        return (
            f"the optimizer's state_dict() lacks {', '.join(changed)}, so a resumed run, a joiner "
            "or a replaced server starts that afresh. Keep it in self.state or in param_groups."
        )


def _marks(optimizer: Optimizer) -> dict[str, object]:
    return {
        name: _mark(value, _DEEPEST)
        for name, value in vars(optimizer).items()
        if name not in _TORCHS and not name.startswith(("_optimizer_", "_warned_"))
    }


def _mark(value: object, depth: int) -> object:
    """It reads no tensor's elements."""
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        return id(value), value.is_inference() or value._version
    if depth and isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        return [_mark(item, depth - 1) for item in items]
    return None
