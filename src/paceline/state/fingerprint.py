"""Cheap ways to notice changes that paceline is not told of, in weights and in optimizers."""

import ctypes
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from paceline.state.devices import Later, fetch
from paceline.state.layout import bytes_of, flattened

_SAMPLES = 16  # of each tensor

_TORCHS = ("state", "param_groups", "defaults", "_opt_called", "_step_count")
_DEEPEST = 3


class Fingerprint:
    """Notices that a script has edited the weights.

    It reads a few elements of each tensor, so an edit that spares most of one may go unseen.
    Version counters would not do: `.data` bypasses them, and swapping weights out and back in, as
    for validating an average, moves them. The tensors must be alive whenever it is taken.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._arrays = []
        self._on_devices: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in tensors:
            stride = tensor.numel() // _SAMPLES | 1
            if not tensor.numel():
                continue
            if tensor.is_cpu:  # NumPy is several times quicker at so small a task
                # By address, since a view would pass for one of the script's: see `Replica.house`.
                memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
                elements = np.frombuffer(memoryview(memory), f"u{min(8, tensor.element_size())}")
                self._arrays.append(elements[::stride])
            else:
                kind = tensor.device, tensor.dtype
                self._on_devices.setdefault(kind, []).append(flattened(tensor)[::stride])

    def take(self) -> list[object]:
        """Only to be compared with another."""
        return [*self.take_later()()]

    def take_later(self) -> Later[list[bytes]]:
        samples = [array.tobytes() for array in self._arrays]
        if not self._on_devices:
            return lambda: samples
        copies = fetch([torch.cat(tensors) for tensors in self._on_devices.values()])
        return lambda: samples + [bytes(bytes_of(each)) for each in copies()]


class OptimizerAttributes:
    """Notices an optimizer that keeps state in attributes, which no `state_dict()` holds.

    An attribute that has changed since `join` is taken for state, and any other for a setting.
    """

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
