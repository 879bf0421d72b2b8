"""A parameter that another process holds: it has a shape and no memory, and refuses to be used."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import UsageError

_PROPERTIES = ["device", "dtype", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_sparse", "layout"]
_PROPERTIES += ["itemsize", "nbytes", "ndim", "requires_grad", "shape"]
_METHODS = ["dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel"]
_METHODS += ["requires_grad_", "size", "__len__"]
_TENSOR: Any = Tensor
_HARMLESS = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_HARMLESS |= {getattr(Tensor, name) for name in _METHODS} | {_TENSOR.requires_grad.__set__}
_GRADIENT = _TENSOR.grad.__get__, _TENSOR.grad.__set__
_SPREAD = (
    "the script used a gradient, or added to one, and under parallel= those are spread over "
    "processes. Clip with clip_norm=, and let run.backward compute the whole loss."
)


class _Absent(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HARMLESS or (
            func in _GRADIENT and sys._getframe(1).f_code.co_name == "zero_grad"
        ):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in _GRADIENT:
            raise UsageError(_SPREAD)
        raise UsageError(
            "a weight was used that another process holds, since parallel= splits the model while "
            "it trains. Call the model through run.backward, and use it otherwise between epochs "
            "or under run.every."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a parameter of shape {list(self.shape)} that another process holds>"


class AbsentGradient(Tensor):
    """It has no memory, and refuses every operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor) -> "AbsentGradient":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UsageError(_SPREAD)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that parallel= has taken>"


def is_absent(parameter: Tensor) -> bool:
    return type(parameter) is _Absent


def release(parameter: nn.Parameter) -> None:
    if not is_absent(parameter):
        fill = torch.nan if parameter.is_floating_point() else 0
        parameter.grad = None
        parameter.data = parameter.new_full((), fill).expand(parameter.shape)
        _veil(parameter)


def restore(parameter: nn.Parameter, value: Tensor) -> None:
    _unveil(parameter)
    parameter.data = value


@contextmanager
def unveiled(model: nn.Module) -> Iterator[None]:
    """Meanwhile the absent parameters are plain ones: a NaN, expanded to their shape."""
    absent = list(filter(is_absent, model.parameters()))
    for parameter in absent:
        _unveil(parameter)
    try:
        yield
    finally:
        for parameter in absent:
            _veil(parameter)


def _veil(parameter: nn.Parameter) -> None:
    vars(parameter)["_own_class"], parameter.__class__ = type(parameter), _Absent


def _unveil(parameter: nn.Parameter) -> None:
    if is_absent(parameter):
        parameter.__class__ = vars(parameter).pop("_own_class")
