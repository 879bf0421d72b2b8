"""What a script passes as `keep=`: its state, and how that is put back."""

import copy
from collections import deque
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from paceline.errors import UsageError
from paceline.state import tree
from paceline.state.replica import shares_memory
from paceline.state.stored import Stored, copy_into, loaded

_SMALL = 1024  # elements
_LARGE = "<a large tensor>"  # checkpoints store it


def require_keepable(keep: object) -> None:
    if not isinstance(keep, Mapping):
        raise UsageError("keep= takes a dict of names, such as keep={'scheduler': scheduler}.")
    for name, kept in keep.items():
        stateful = hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")
        if not (stateful or isinstance(kept, dict)):
            raise UsageError(
                f"keep[{name!r}] is a {type(kept).__name__}, which cannot be restored in place. "
                "Put it in a dict, or give it state_dict() and load_state_dict()."
            )
        tree.require_encodable(_state_of(kept), f"keep[{name!r}]")
        of_a_module = not stateful and hasattr(kept, "_metadata")
        if of_a_module and any(isinstance(v, Tensor) and shares_memory(v) for v in kept.values()):
            raise UsageError(
                f"keep[{name!r}] is a module's state_dict(), and restoring it would not reach the "
                "module. Pass the module itself, or a copy.deepcopy of the dict."
            )


def states_of(keep: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _state_of(kept) for name, kept in keep.items()}


def restore(keep: Mapping[str, Any], states: Mapping[str, Any], copies: bool = True) -> None:
    """If it `copies`, the states can be used again. A tensor that left a GPU returns to one."""
    filled: set[int] = set()
    for name, state in states.items():
        if isinstance(keep[name], Module):
            keep[name].load_state_dict(_read_into(keep[name], state))
        elif hasattr(keep[name], "load_state_dict"):
            keep[name].load_state_dict(loaded(state) if copies else state)
        else:
            _fill(keep[name], state, filled)


def outline(state: Any) -> Any:
    """A copy without the large tensors, which is cheap enough to make in every epoch."""
    if isinstance(state, Tensor):
        return state.detach().clone() if state.numel() <= _SMALL else _LARGE
    if isinstance(state, dict):
        return {key: outline(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(outline, state))
    return copy.deepcopy(state)


def large(state: Any) -> list[Tensor | Stored]:
    """The tensors that an `outline` leaves out."""
    if isinstance(state, dict):
        state = list(state.values())
    if type(state) in (list, tuple):
        return [tensor for each in state for tensor in large(each)]
    return [state] if isinstance(state, Tensor | Stored) and state.shape.numel() > _SMALL else []


def complete(earlier: Any, later: Any) -> Any:
    """Fill the gaps in an `outline` with whatever a later state has in the same places."""
    if isinstance(earlier, str) and earlier == _LARGE:
        return later
    if isinstance(earlier, dict) and isinstance(later, dict):
        whole = copy.copy(later)
        whole.clear()
        for key, value in earlier.items():
            whole[key] = complete(value, later.get(key))
        return whole
    if isinstance(earlier, list | tuple) and isinstance(later, list | tuple):
        padded = [*later, *[None] * len(earlier)]
        return type(earlier)(map(complete, earlier, padded))
    return earlier


def _read_into(module: Module, state: Any) -> Any:
    """Fill the tensors that `load_state_dict` would copy to, so that it needs no second model."""
    stock = type(module).load_state_dict is Module.load_state_dict
    if not (stock and isinstance(state, dict)):
        return loaded(state)
    own: dict[str, Tensor] = {}
    for prefix, each in module.named_modules():
        if each._load_state_dict_pre_hooks or each._state_dict_hooks:  # they may convert tensors
            return loaded(state)
        if type(each)._save_to_state_dict is Module._save_to_state_dict:
            own |= each.named_parameters(prefix, recurse=False)
            own |= each.named_buffers(prefix, recurse=False)
    result = copy.copy(state)
    for key, saved in state.items():
        if isinstance(saved, Stored) and key in own and _alike(own[key], saved):
            saved.copy_to(own[key])
            result[key] = own[key]
        else:
            result[key] = loaded(saved)
    return result


def _alike(own: Tensor, saved: Tensor | Stored) -> bool:
    layout = saved.layout if isinstance(saved, Tensor) else torch.strided
    dense = own.layout == layout == torch.strided and not is_lazy(own)
    return dense and (own.shape, own.dtype) == (saved.shape, saved.dtype)


def _filled(own: Any, saved: Any, filled: set[int]) -> Any:
    """The script may hold `own` by a name of its own, so it takes the value in place if it can."""
    if own is saved:
        return own
    if id(own) in filled or not _can_take(own, saved):
        saved = loaded(saved)
        tensors = isinstance(own, Tensor) and isinstance(saved, Tensor)
        return saved.to(own.device) if tensors else saved
    _fill(own, saved, filled)
    return own


def _can_take(own: Any, saved: Any) -> bool:
    """Not if that would write to other memory too, such as the model's."""
    if isinstance(own, Tensor) and isinstance(saved, Tensor | Stored):
        free = not (isinstance(own, Parameter) or own.requires_grad or own.is_inference())
        return free and _alike(own, saved) and not shares_memory(own)
    if isinstance(own, np.ndarray) and isinstance(saved, np.ndarray):
        alike = (own.shape, own.dtype) == (saved.shape, saved.dtype)
        return alike and own.flags.owndata and own.flags.writeable
    if isinstance(own, deque) and isinstance(saved, deque):
        return own.maxlen == saved.maxlen
    return any(isinstance(own, kind) and isinstance(saved, kind) for kind in (list, dict, set))


def _fill(target: Any, state: Any, filled: set[int]) -> None:
    filled.add(id(target))
    if isinstance(target, Tensor):
        copy_into(target, state)
    elif isinstance(target, np.ndarray):
        target[...] = state
    elif isinstance(target, set):
        target.clear()
        target.update(loaded(state))
    elif isinstance(target, list | deque):
        olds = chain(list(target), repeat(None))
        target.clear()
        target.extend([_filled(old, new, filled) for old, new in zip(olds, state, strict=False)])
    else:
        old = dict(target)
        target.clear()
        for key, value in state.items():
            target[loaded(key)] = _filled(old.get(key), value, filled)


def _state_of(kept: Any) -> Any:
    return kept.state_dict() if hasattr(kept, "state_dict") else kept
