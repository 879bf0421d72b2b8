"""The layers of an `nn.Sequential`, and what they must not hand on beside their outputs."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel.traced.effects import derived
from paceline.state.tree import flat_bytes
from paceline.torch_internals import NormBase

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SMALL = 1 << 16  # elements. A larger buffer is watched by its version alone

Place = tuple[nn.Module, str]  # of a buffer


class ModuleSequence:
    """Modules by path, which are called in turn. Other segments have the `shared` buffers too."""

    def __init__(self, modules: dict[str, nn.Module], shared: dict[str, Place]) -> None:
        self.name = next(iter(modules))
        self.modules = modules
        self._shared = shared
        self._examined = False

    def __call__(self, value: Any) -> Any:
        before = {name: _looks(*place) for name, place in self._shared.items()}
        for module in self.modules.values():
            value = module(value)
        for name, looks in before.items():
            if _looks(*self._shared[name]) != looks:
                raise UsageError(
                    f"layer {self.name} writes to the buffer {name}, which another layer of the "
                    "nn.Sequential has too, and a pipeline may run them in different processes. "
                    "Give each its own, or put both and those between in one module with a forward."
                )
        if not self._examined:
            self._examined = True
            self._warn_of_kept_results()
        return value

    def _warn_of_kept_results(self) -> None:
        for path, module in self.modules.items():
            for name, inner in module.named_modules(prefix=path):
                for key, value in vars(inner).items():
                    if _has_graph(value) and not derived(inner, key):
                        warnings.warn(
                            f"forward keeps a result in {name}.{key}. In a pipeline that stays in "
                            "one process, so loss_fn and other layers may read a stale value. If "
                            "they use it, return it. Otherwise detach it.",
                            stacklevel=1,
                        )


def segments_of(model: nn.Module) -> list[ModuleSequence]:
    """None, unless it merely calls several modules in turn. A repeated norm's calls share one."""
    modules = list(_chained("", model))
    users: dict[int, list[int]] = defaultdict(list)
    reach = list(range(len(modules)))  # for each, the last that must stay with it
    for number, (path, module) in enumerate(modules):
        for owner, key in _buffers(path, module).values():
            (calls := users[id(owner._buffers[key])]).append(number)
            if isinstance(owner, NormBase):
                reach[calls[0]] = max(reach[calls[0]], number)
    segments, start = [], 0
    for stop in range(1, len(modules) + 1):
        if max(reach[start:stop]) < stop:
            shared = {
                name: (owner, key)
                for named in modules[start:stop]
                for name, (owner, key) in _buffers(*named).items()
                if not all(start <= user < stop for user in users[id(owner._buffers[key])])
            }
            segments.append(ModuleSequence(dict(modules[start:stop]), shared))
            start = stop
    return segments if len(modules) > 1 else []


def _chained(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that it merely calls in turn, or else itself."""
    plain = (
        isinstance(module, nn.Sequential)
        and all(
            getattr(type(module), name) is getattr(nn.Sequential, name) and name not in vars(module)
            for name in ("forward", "__call__", "__iter__")
        )
        and not any(getattr(module, hooks) for hooks in _HOOKS)
    )
    if not plain:
        yield path, module
        return
    for name, child in module._modules.items():  # `named_children` would skip a repeated one
        assert child is not None
        yield from _chained(f"{path}.{name}" if path else name, child)


def _buffers(path: str, module: nn.Module) -> dict[str, Place]:
    """Without those that are not persistent, which are caches."""
    return {
        f"{name}.{key}": (owner, key)
        for name, owner in module.named_modules(prefix=path)
        for key, buffer in owner._buffers.items()
        if buffer is not None and key not in owner._non_persistent_buffers_set
    }


def _looks(owner: nn.Module, key: str) -> object:
    """A write through `.data` leaves the version as it was."""
    if (buffer := owner._buffers[key]) is None:
        return None
    small = buffer.numel() <= _SMALL and buffer.layout == torch.strided
    data = flat_bytes(buffer).numpy().tobytes() if small else None
    return id(buffer), 0 if buffer.is_inference() else buffer._version, data


def _has_graph(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    return any(type(item) is Tensor and item.grad_fn is not None for item in items)
