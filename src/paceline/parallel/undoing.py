"""Takes back what a forward pass does to a model, when the pass only serves to split it."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CONTAINERS = (dict, list, set, deque)

_STANDARD = ("builtins", "collections")
_DEEPEST = 4
_LARGE = 1 << 26  # bytes. A larger attribute is taken for a constant, and not copied

Undo = Callable[[], object]


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Put back the modules' attributes, and what their containers, arrays and generators held.

    It leaves the values of parameters and buffers, and the global random streams.
    """
    state = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    with ExitStack() as stack:
        for module in model.modules():
            for undo in _undos(vars(module), state, _DEEPEST):
                stack.callback(undo)
        yield


@contextmanager
def unwritten(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put their values back."""
    with ExitStack() as stack:
        for tensor in filter(_comparable, tensors):
            stack.callback(_rewrite, tensor, tensor.detach().clone())
        yield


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
    elif isinstance(value, torch.Generator | np.random.RandomState):
        stream: Any = value
        yield partial(stream.set_state, stream.get_state())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())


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
    return tensor.layout == torch.strided and not tensor.is_meta


def _rewrite(tensor: Tensor, old: Tensor) -> None:
    if tensor.shape != old.shape:  # an observer for quantization sizes its buffers at first use
        tensor.data = old
    elif not torch.equal(tensor, old):  # an expanded one cannot be written
        tensor.data.copy_(old)
