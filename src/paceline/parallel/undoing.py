"""Takes back what a forward pass does to a model, when the pass only serves to split it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.parallel.objects import (
    COMPOSITES,
    CONTAINERS,
    SHORT,
    fields_of,
    generator_state,
    has_fields,
    is_generator,
    items_of,
    set_fields,
    set_generator_state,
)
from paceline.state.absent import is_absent
from paceline.state.reserve import written_tensors
from paceline.torch_internals import TorchDispatchMode

_STANDARD = ("builtins", "collections")
_DEEPEST = 4
_LARGE = 1 << 26  # bytes. A larger attribute is taken for a constant, and not copied

Undo = Callable[[], object]


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Put back the modules' attributes, and what their containers and other objects held.

    It leaves the values of parameters and buffers, and the global random streams.
    """
    state = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    with ExitStack() as stack:
        for module in model.modules():
            for undo in _undos(vars(module), state, _DEEPEST):
                stack.callback(undo)
        yield


@contextmanager
def function_undone(function: Any) -> Iterator[None]:
    """Put back the variables that it names, what they held, and the buffers of such modules."""
    with ExitStack() as stack:
        values = [function, *items_of(function)]
        for each in [each for each in values if isinstance(each, FunctionType)]:
            names = each.__globals__.keys() & set(each.__code__.co_names)
            stack.callback(
                each.__globals__.update, named := {n: each.__globals__[n] for n in names}
            )
            values += named.values()
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    values.append(cell.cell_contents)
        for value in values:
            if isinstance(value, nn.Module):
                stack.enter_context(unwritten(value.buffers()))
                stack.enter_context(undone(value))
            elif not isinstance(value, CONTAINERS) or len(value) <= SHORT:
                for undo in _undos(value, set(), 2):
                    stack.callback(undo)
        yield


@contextmanager
def unwritten(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put their values back."""
    with ExitStack() as stack:
        for tensor in filter(_comparable, tensors):
            stack.callback(_rewrite, tensor, tensor.detach().clone())
        yield


@contextmanager
def weights_unwritten(model: nn.Module) -> Iterator[None]:
    """Like `unwritten`, but it copies only those that are written to, and slows every operator."""
    weights = [(weight, weight.data) for weight in filter(_comparable, model.parameters())]
    with ExitStack() as stack:
        for weight, data in weights:
            stack.callback(setattr, weight, "data", data)
        with _UndoWrites([data for _, data in weights], stack):
            yield


class _UndoWrites(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor], stack: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stack = stack
        self._intact: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._intact.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_tensors(func, args, kwargs):
            if type(tensor) in (Tensor, nn.Parameter) and _comparable(tensor):
                intact = self._intact.pop(tensor.untyped_storage().data_ptr(), [])
                self._stack.enter_context(unwritten(intact))
        return func(*args, **kwargs)


def _undos(value: Any, skipped: set[int], depth: int) -> Iterator[Undo]:
    if isinstance(value, CONTAINERS) and type(value).__module__ in _STANDARD:
        if depth:
            yield partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            for item in value.values() if isinstance(value, dict) else value:
                yield from _undos(item, skipped, depth - 1)
    elif id(value) in skipped:
        return
    elif type(value) is Tensor:
        if not value.requires_grad and _comparable(value) and value.nbytes <= _LARGE:
            yield partial(_rewrite, value, value.clone())
    elif type(value) is np.ndarray:
        if value.flags.writeable and value.nbytes <= _LARGE:
            yield partial(np.copyto, value, value.copy())
    elif is_generator(value):
        yield partial(set_generator_state, value, generator_state(value))
    elif depth and has_fields(type(value)) and not isinstance(value, nn.Module):
        yield partial(set_fields, value, fields := fields_of(value))
        yield from _undos(dict(fields), skipped, depth)
    elif isinstance(value, COMPOSITES):
        yield from _undos(items_of(value), skipped, depth)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _comparable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or is_absent(tensor))


def _rewrite(tensor: Tensor, old: Tensor) -> None:
    if tensor.shape != old.shape:  # an observer for quantization sizes its buffers at first use
        tensor.data = old
    elif not torch.equal(tensor, old):  # an expanded one cannot be written
        tensor.data.copy_(old)
