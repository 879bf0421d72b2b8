"""Shares the forward passes of a script's own loop over held-out batches.

Every worker runs that loop's body on every whole batch, so its sums are right whatever it does. The
first call of the model shows which fields of a batch are its arguments. The workers then share
those calls for all batches, and a later call gets its result if it has the very same arguments.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from paceline.integrations.front_end import FrontEnd
from paceline.integrations.hooks import Hooks
from paceline.state import tree
from paceline.torch_internals import tree_flatten, tree_leaves, tree_unflatten


class SharedForward:
    def __init__(self, front: FrontEnd, model: nn.Module, loader: Any) -> None:
        self._front, self._model, self._loader = front, model, loader
        self._fields: list[Any] | None = None  # of the first batch, until the model is called
        self._results: dict[str, list[Any]] = {}  # by the digest of their arguments
        self._form: Any = None  # of a result
        self._first_weights: list[tuple[int, int]] = []

    def over(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number, batch in enumerate(batches):
            self._fields = None if number else _fields_of(batch)
            with Hooks() as hooks:
                hooks.wrap(self._model, "forward", self._forward)
                yield batch

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or any(each.training for each in self._model.modules()):
            return forward(*args, **kwargs)
        if self._results and (known := self._results.pop(self._key(args, kwargs), None)):
            return tree_unflatten(send_to_device(known, self._device), self._form)
        result = forward(*args, **kwargs)
        if fields := self._fields:
            self._fields, self._form = None, tree_flatten(result)[1]
            self._first_weights = self._weights()
            self._share(forward, fields, (args, kwargs))
        return result

    def _share(self, forward: Callable[..., Any], fields: list[Any], first_call: Any) -> None:
        values, form = tree_flatten(first_call)
        places = {id(each): place for place, each in enumerate(fields) if isinstance(each, Tensor)}
        if not all(id(each) in places or _is_plain(each) for each in values):
            return

        def call(number: int, batch: Any) -> Any:
            own = _fields_of(send_to_device(batch, self._device))
            if not number or len(own) != len(fields):
                return "", []
            given = [own[places[id(each)]] if id(each) in places else each for each in values]
            args, kwargs = tree_unflatten(given, form)
            key, (result, of_result) = (
                self._key(args, kwargs),
                tree_flatten(forward(*args, **kwargs)),
            )
            return key, result if of_result == self._form else []

        self._results = dict(self._front.outputs(self._loader, call).values())

    def _key(self, args: Any, kwargs: Any) -> str:
        """The script may edit a batch, or swap the weights."""
        call = [args, kwargs] if tree.encodable([args, kwargs]) else None
        autocast = torch.is_autocast_enabled(self._device.type)
        return tree.digest([call, self._weights() == self._first_weights, autocast])

    def _weights(self) -> list[tuple[int, int]]:
        return [(each.data_ptr(), each._version) for each in self._model.parameters()]

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters()).device


def _fields_of(batch: Any) -> list[Any]:
    return tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)
