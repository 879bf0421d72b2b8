"""Notices what a forward pass does that its trace would leave out, in silence."""

import random
from typing import Any

import numpy as np
from torch import Generator, Tensor, device, is_inference_mode_enabled, nn
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from paceline.parallel.objects import CONTAINERS, fields_of, generator_state, is_generator
from paceline.parallel.values import nodes_behind
from paceline.state import tree
from paceline.torch_internals import pytree

_TORCHS = set(vars(nn.Module())) - {"training"} | {"_flat_weights", "_flat_weight_refs"}
_WHOLE = ("GeneratedBackwardFor", "CondAutogradOp")  # a trace holds a custom_op or a cond whole
_DEEPEST = 3


class Untraceable(Exception):
    """Its text is a cause and a fix."""


class Effects(TorchFunctionMode):
    """Watches the model from now on, and the operations on tensors while it is entered.

    `real` has the parameters and buffers by name, from before export put stand-ins in their place.
    """

    def __init__(self, model: nn.Module, real: dict[str, Tensor]) -> None:
        super().__init__()
        self._stand_ins = {id(real[name]): tensor for name, tensor in state_of(model).items()}
        self._modules = dict(model.named_modules())
        self._marks = self._attributes()
        self._buffers = self._buffers_now()
        self._streams = _streams()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A weight that is reached by way of a list, say, would become a constant.
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda tensor: self._stand_ins.get(id(tensor), tensor), (args, kwargs or {})
        )
        if not is_dynamo_compiling() and is_inference_mode_enabled():  # dynamo traces a cond
            raise Untraceable("it enters inference_mode, which a trace drops. Use torch.no_grad().")
        if func is Tensor.register_hook:
            raise Untraceable("it puts a hook on a tensor, which a trace drops. Remove that.")
        if getattr(func, "__self__", None) is Tensor.data:
            if func.__name__ == "__get__":
                return args[0].detach()
            raise Untraceable("it assigns to a tensor's .data. Use copy_ under torch.no_grad().")
        return func(*args, **kwargs)

    def check(self, outputs: list[Any]) -> None:
        for name, state in _streams().items():
            if state != self._streams[name]:
                raise Untraceable(
                    f"it draws from {name}, and a trace would repeat one draw for ever. Draw "
                    "tensors with torch.rand and its kin."
                )
        for name, buffer in self._buffers_now().items():
            if buffer is not self._buffers.get(name):
                raise Untraceable(
                    f"its forward replaces the buffer {name}. Update that in place, with copy_."
                )
        for name, mark in self._attributes().items():
            if mark != self._marks.get(name):
                raise Untraceable(
                    f"its forward changes the attribute {name}, which a trace would not. Return "
                    "the value, or keep it in a buffer that is updated in place."
                )
        if (name := _custom_backward(outputs) or "") == "CheckpointFunctionBackward":
            raise Untraceable(
                "a trace would drop a checkpoint's gradient. Use use_reentrant=False."
            )
        if name:
            raise Untraceable(
                f"a trace would drop {name}, the backward of an autograd.Function or a backward "
                "hook. Use plain operations and detach(), or a torch.library.custom_op."
            )

    def _buffers_now(self) -> dict[str, Tensor | None]:
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self._modules.items()
            for name, buffer in module._buffers.items()
        }

    def _attributes(self) -> dict[str, object]:
        return {
            f"{path}.{name}".lstrip("."): _mark(value)
            for path, module in self._modules.items()
            for name, value in vars(module).items()
            if name not in _TORCHS and not derived(module, name)
        }


def state_of(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def derived(module: nn.Module, name: str) -> bool:
    """Whether it is a weight that weight_norm, spectral_norm or prune makes before each call."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


def _streams() -> dict[str, object]:
    return {"Python's random": random.getstate(), "numpy.random": _mark(np.random.get_state())}


def _mark(value: Any, depth: int = _DEEPEST) -> object:
    if isinstance(value, int | float | str | device):
        return repr(value)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if is_generator(value) and not isinstance(value, Generator):
        return tree.digest(generator_state(value))
    if depth and isinstance(value, (*CONTAINERS, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return [_mark(item, depth - 1) for item in items]
    if depth and not isinstance(value, nn.Module) and (fields := fields_of(value)):
        return Same(value), _mark(fields, depth)
    return Same(value)


class Same:
    """Equal for one and the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def _custom_backward(outputs: list[Any]) -> str | None:
    nodes = nodes_behind(output.grad_fn for output in outputs if isinstance(output, Tensor))
    names = (type(node).__name__ for node in nodes if isinstance(node, BackwardCFunction))
    return next((name for name in names if not name.startswith(_WHOLE)), None)
