"""The tensors within a model's arguments or output."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def mapped(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, mapped(change, getattr(leaf, field.name)))
        return leaf

    return tree_map(visit, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(note, nest)
    return found
