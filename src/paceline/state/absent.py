"""A parameter that another process holds: it has a shape and no memory.

It refuses to be used, unless it has a *lender*, as those of a model that is whole nowhere do.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline.errors import UsageError
from paceline.torch_internals import (
    DisableTorchFunctionSubclass,
    disabled_torch_function,
    tree_leaves,
)

if TYPE_CHECKING:
    from paceline.state.origin import ModelOrigin

_PROPERTIES = ["device", "dtype", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_sparse", "layout"]
_PROPERTIES += ["is_nested", "is_quantized", "itemsize", "nbytes", "ndim", "requires_grad", "shape"]
_PROPERTIES += ["grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks"]
_METHODS = ["dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel"]
_METHODS += ["requires_grad_", "size", "__len__"]
_METHODS += ["register_hook", "register_post_accumulate_grad_hook"]
_TENSOR: Any = Tensor
_HARMLESS = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_HARMLESS |= {getattr(Tensor, name) for name in _METHODS} | {_TENSOR.requires_grad.__set__}
_GRADIENT = _TENSOR.grad.__get__, _TENSOR.grad.__set__
_SPREAD = (
    "the script used a gradient, or added to one, and under parallel= those are spread over "
    "processes. Clip with clip_norm=, and let run.backward compute the whole loss."
)


class Lending(Protocol):
    """What a replica needs of a lender. `parallel.exchange.borrowing` has the one that there is."""

    available: Callable[[], bool]

    @property
    def origin(self) -> "ModelOrigin": ...

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def fetch(self, name: str) -> Tensor: ...

    def load(self, values: Mapping[str, Any]) -> None: ...

    def digests(self, names: Collection[str]) -> dict[str, str]: ...

    def edits(self) -> dict[str, str]: ...

    def undoing(self, name: str) -> Callable[[], None]: ...


_LENDERS: WeakIdKeyDictionary = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


class _Absent(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HARMLESS or (
            func in _GRADIENT and sys._getframe(1).f_code.co_name in ("zero_grad", "_apply")
        ):
            with DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func in _GRADIENT:
            raise UsageError(_SPREAD)
        first = next(filter(is_absent, tree_leaves((args, kwargs))), None)
        if (lender := lender_of(first)) and lender.available():
            return lender.call(func, args, kwargs or {})
        raise UsageError(
            "a weight was used that another process holds, since parallel= splits the model while "
            "it trains. Call the model through run.backward, and use it otherwise between epochs "
            "or under run.every."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a parameter of shape {list(self.shape)} that another process holds>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class AbsentGradient(Tensor):
    """It has no memory, and refuses every operator."""

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, like: Tensor) -> "AbsentGradient":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UsageError(_SPREAD)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that parallel= has taken>"


def is_absent(parameter: object) -> bool:
    return type(parameter) is _Absent


def set_lender(parameter: Tensor, lender: Lending) -> None:
    _LENDERS[parameter] = lender


def lender_of(parameter: Tensor | None) -> Lending | None:
    return _LENDERS.get(parameter) if is_absent(parameter) else None  # type: ignore[no-any-return, no-untyped-call]


def placeholder(like: Tensor, device: torch.device | str) -> Tensor:
    """One NaN, or a 0 if its type has none, expanded to that shape."""
    fill = torch.nan if like.is_floating_point() else 0
    return torch.full((), fill, dtype=like.dtype, device=device).expand(like.shape)


def release(parameter: nn.Parameter) -> None:
    if not is_absent(parameter):
        parameter.grad = None
        parameter.data = placeholder(parameter, parameter.device)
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


@contextmanager
def made_up(parameters: Iterable[nn.Parameter], dense: bool) -> Iterator[None]:
    """Meanwhile those that are absent have small random values, for a pass that only measures.

    Unless they are `dense`, their rows overlap, so that they take next to no memory.
    """
    absent = {each: each.shape for each in parameters if is_absent(each)}
    generator = torch.Generator().manual_seed(0)
    for parameter, shape in absent.items():
        pool = torch.randn(sum(shape) + 1, generator=generator, device="cpu")
        pool *= math.prod(shape[1:]) ** -0.5 if parameter.is_floating_point() and all(shape) else 0
        value = pool.to(parameter.device, parameter.dtype).as_strided(shape, [1] * len(shape))
        restore(parameter, value.contiguous() if dense else value)
    try:
        yield
    finally:
        for parameter in absent:
            release(parameter)


def _veil(parameter: nn.Parameter) -> None:
    vars(parameter)["_own_class"], parameter.__class__ = type(parameter), _Absent


def _unveil(parameter: nn.Parameter) -> None:
    if is_absent(parameter):
        parameter.__class__ = vars(parameter).pop("_own_class")
