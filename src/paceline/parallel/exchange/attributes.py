"""The modules' attributes that can change in place: tensors, arrays, and short lists and dicts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.parallel.traced.effects import Same, derived
from paceline.state import tree

SCALARS = {type(None), bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64}
TORCHS = frozenset(vars(nn.Module()))

_KINDS = (Tensor, np.ndarray, np.generic, list, dict, tuple)
_SHORT = 4096  # items of a container
_SMALL = 1 << 16  # bytes. A larger tensor is known by its version, and an array by its identity
_DEEPEST = 3

Place = tuple[int, str]  # a module's number, and the attribute's name
Changes = dict[Place, tuple[bool, Any]]  # whether it is still the same object, and its encoding


class _Foreign(Exception):
    """It holds something that cannot travel, or that travels as the model's state."""


class ModuleAttributes:
    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._known: dict[Place, tuple[object, object]] = {}  # with their marks

    def changes(self) -> Changes:
        """On the lead: those that the script has made."""
        before = self._known
        self._known = self._marked()
        return {
            place: (before.get(place, (value,))[0] is value, tree.encode(value))
            for place, (value, mark) in self._known.items()
            if place not in before or before[place][1] != mark
        }

    def overlook(self) -> set[Place]:
        """On the lead: those that a pass has changed, which are not for the others."""
        before, self._known = self._known, self._marked()
        return before.keys() - self._known.keys() | {
            place
            for place, (_, mark) in self._known.items()
            if place not in before or before[place][1] != mark
        }

    def imitate(self, changes: Changes, overwrite: bool = False) -> None:
        """`overwrite` keeps a tensor or an array that was written in place, for its aliases."""
        for (number, key), (same, blob) in changes.items():
            own, value = vars(self._modules[number]), tree.decode(blob)
            old: Any = own.get(key)
            if key in self._modules[number]._non_persistent_buffers_set:
                self._modules[number]._buffers[key] = value
            elif same and type(old) is type(value) and isinstance(old, list | dict):
                old.clear()  # other modules may hold it too
                (old.extend if isinstance(old, list) else old.update)(value)
            elif same and overwrite and _fits(old, value):
                old[...] = value
            else:
                own[key] = value

    def _marked(self) -> dict[Place, tuple[object, object]]:
        found: dict[Place, tuple[object, object]] = {}
        for number, module in enumerate(self._modules):
            for key in vars(module).keys() - TORCHS:
                value = vars(module)[key]
                mutable = isinstance(value, _KINDS) and not flat(value) and not derived(module, key)
                if mutable and (mark := mark_of(value, module)) is not None:
                    found[number, key] = value, mark
        return found


def flat(value: Any) -> bool:
    """Whether it is a number, a string or None, or a tuple of such."""
    return type(value) in SCALARS or (type(value) is tuple and all(map(flat, value)))


def mark_of(value: Any, module: nn.Module) -> object:
    """Differs once the value has changed. None if it cannot travel."""
    try:
        return _mark(value, module, _DEEPEST)
    except _Foreign:
        return None


def _fits(old: Any, new: Any) -> bool:
    alike = type(old) is type(new) and isinstance(old, Tensor | np.ndarray)
    return alike and (old.shape, old.dtype) == (new.shape, new.dtype)


def _mark(value: Any, module: nn.Module, depth: int) -> object:
    if type(value) in SCALARS:
        return repr(value)
    if type(value) is Tensor and value.layout == torch.strided and not value.requires_grad:
        if any(value is buffer for buffer in module._buffers.values()) or not tree.encodable(value):
            raise _Foreign
        if value.nbytes <= _SMALL:
            return value.dtype, value.shape, tree.flat_bytes(value).numpy().tobytes()
        return Same(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return (
            value.dtype,
            value.shape,
            value.tobytes() if value.nbytes <= _SMALL else Same(value),
        )
    if depth and type(value) in (list, tuple, dict) and len(value) <= _SHORT:
        items = [*value, *value.values()] if type(value) is dict else value
        return type(value), [_mark(item, module, depth - 1) for item in items]
    raise _Foreign
