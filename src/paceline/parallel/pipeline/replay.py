"""Recomputation: a forward pass that keeps nothing, and its exact repetition."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from paceline.errors import UsageError
from paceline.state import randomness

_SMALL = 1 << 16  # elements. A larger buffer that the pass leaves alone is taken for a constant


class Recomputation:
    """`buffers` name those that the pass may write."""

    def __init__(self, model: nn.Module, buffers: Iterable[str]) -> None:
        paths = (name.rpartition(".") for name in set(buffers))
        places = ((model.get_submodule(path)._buffers, key) for path, _, key in paths)
        self._before: list[tuple[Any, str, Tensor]] = [
            (owner, key, old.detach().clone())
            for owner, key in places
            if (old := owner[key]) is not None
        ]
        self._stream = randomness.capture()

    @contextmanager
    def first(self) -> Iterator[None]:
        """Autograd stays on, so that the same kernels run and `requires_grad` is right."""
        with saved_tensors_hooks(lambda tensor: None, _missing):
            yield
        self._before = [(o, key, old) for o, key, old in self._before if not _constant(o[key], old)]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Around forward and backward. What they do to buffers and random streams is undone."""
        present = [(owner, key, owner[key], owner[key].data) for owner, key, _ in self._before]
        for owner, key, old in self._before:
            owner[key].data = old
        try:
            with randomness.preserved():
                randomness.restore(self._stream)
                yield
        finally:
            for owner, key, buffer, data in present:
                owner[key], buffer.data = buffer, data


def _constant(now: Tensor, old: Tensor) -> bool:
    return old.numel() > _SMALL and old.layout == torch.strided and torch.equal(now, old)


def _missing(nothing: None) -> NoReturn:
    raise UsageError(
        "pipeline:recompute keeps nothing from forward, but a layer calls backward within it, or "
        "hands on a tensor inside some object. Use tuples and dicts, or leave recompute out."
    )
