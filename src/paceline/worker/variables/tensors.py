"""Tensors that the script's loops change in place and that `join` was not given, such as a teacher,
an average of the weights or a running centre.

A worker that joined with its first teacher would compute other gradients than the rest, and nothing
would show it. So whatever has changed since it was first seen travels with the run's state.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.worker.variables import finding, stack
from paceline.worker.variables.bytecode import flow_of

_SAMPLES = 16  # of each tensor, since a change through `.data` leaves its version alone
_DEPTH = 3
_MOST_ENTRIES = 2000  # a longer list or dict is data


class ChangedTensors:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first: dict[str, tuple[int, Tensor]] = {}  # by key, its version and some elements

    def watch(self, kept: Mapping[str, object]) -> None:
        for key, tensor in self._find(kept).items():
            if key not in self._first:
                self._first[key] = tensor._version, _sample(tensor)

    def state(self, kept: Mapping[str, object]) -> dict[str, Tensor]:
        """They share the script's memory."""
        found = {key: tensor for key, tensor in self._find(kept).items() if key in self._first}
        return {k: t.detach() for k, t in found.items() if self._differs(k, t)}

    def restore(self, kept: Mapping[str, object], state: Mapping[str, Tensor]) -> None:
        for key, tensor in self._find(kept).items() if state else ():
            if key in state and state[key].shape == tensor.shape:
                tensor.data.copy_(state[key])

    def _differs(self, key: str, tensor: Tensor) -> bool:
        (version, then), now = self._first[key], _sample(tensor)
        return version != tensor._version or now.device != then.device or not now.equal(then)

    def _find(self, kept: Mapping[str, object]) -> dict[str, Tensor]:
        """Under the names of the outermost frame that has them, which is there in every loop."""
        others = _tensors_in("", [self._model, *kept.values()], _DEPTH + 1)
        seen, found = {_memory(tensor) for _, tensor in others}, {}
        for key, value in _named_by_script():
            for path, tensor in _tensors_in(key, value, _DEPTH):
                if _memory(tensor) not in seen:
                    seen.add(_memory(tensor))
                    found[path] = tensor
        return found


def _named_by_script() -> Iterator[tuple[str, object]]:
    """Without the variables that a loop assigns, which `finding` has."""
    for frame in reversed(list(stack.script_frames())):
        code, flow = frame.f_code, flow_of(frame.f_code)
        loops = flow.loops_around(flow.at(frame.f_lasti))
        names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names}
        for name in sorted(names.difference(*(loop.assigned for loop in loops))):
            variable, local = finding.named(frame, name), stack.is_local(code, name)
            value = stack.read(frame, name, None, code.co_varnames) if local else variable.get()
            yield variable.key, value


def _tensors_in(key: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    kind = type(value)  # `isinstance` would wake lazy proxies
    parts: Iterable[tuple[object, object]] = ()
    if kind in (Tensor, nn.Parameter):
        plain = value.layout == torch.strided and not (value.is_meta or value.is_inference())
        if plain and value.numel() and value.is_leaf:
            yield key, value
    elif issubclass(kind, nn.Module):
        parts, depth = [*value.named_parameters(), *value.named_buffers()], 1
    elif issubclass(kind, dict | list | tuple):
        if len(value) <= _MOST_ENTRIES:
            parts = value.items() if issubclass(kind, dict) else enumerate(value)
    elif not issubclass(kind, Optimizer | LRScheduler | type) and (
        finding.is_record(kind) or hasattr(kind, "load_state_dict")
    ):
        parts = getattr(value, "__dict__", {}).items()
    for name, part in list(parts) if depth else ():
        if isinstance(name, str | int):
            yield from _tensors_in(f"{key}.{name}", part, depth - 1)


def _memory(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()


def _sample(tensor: Tensor) -> Tensor:
    """As bytes, so that a NaN equals itself."""
    count = tensor.numel()
    places = torch.arange(0, count, count // _SAMPLES | 1, device=tensor.device)
    return tensor.detach().take(places).view(torch.uint8)
