"""What a callback or a module keeps in its attributes, for checkpoints and joiners."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.state.absent import is_absent
from paceline.torch_internals import tree_leaves


def numbers_in(holder: object) -> dict[str, Any]:
    """Such as a counter, or a list of the losses so far."""
    return {
        name: value.copy() if type(value) is list else value
        for name, value in vars(holder).items()
        if name != "training" and _is_numeric(value)
    }


def tensors_in(holder: object, model: nn.Module) -> dict[str, list[Tensor]]:
    """Those that are not the model's own, such as an average of its weights."""
    own = {each.data_ptr() for each in _tensors_of(model)}
    found = {
        name: [each.detach() for each in _tensors_of(value) if each.data_ptr() not in own]
        for name, value in vars(holder).items()
    }
    return {name: tensors for name, tensors in found.items() if tensors}


def restore_tensors(holder: object, model: nn.Module, saved: dict[str, list[Tensor]]) -> None:
    """In place, so only those that this process's holder has made too."""
    for name, tensors in tensors_in(holder, model).items():
        values = saved.get(name, [])
        if [each.shape for each in tensors] == [each.shape for each in values]:
            for tensor, value in zip(tensors, values, strict=True):
                if not torch.equal(tensor, value.to(tensor)):  # a constant may not be writable
                    tensor.copy_(value)


def _is_numeric(value: object) -> bool:
    items = value if type(value) is list else [value]
    return bool(items) and all(type(each) in (bool, int, float) for each in items)


def _tensors_of(value: object) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [each for each in (*value.parameters(), *value.buffers()) if not is_absent(each)]
    return [each for each in tree_leaves(value) if isinstance(each, Tensor) and not each.is_sparse]
