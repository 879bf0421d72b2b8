"""The graph of a model that is not an `nn.Sequential`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from paceline.parallel.graph import Graph


class Tracer:
    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        raise NotImplementedError

    def graph(self, args: Sequence[Any], kwargs: Mapping[str, Any], mode: Hashable) -> Graph:
        raise NotImplementedError

    def follow(self, recipe: str, mode: Hashable) -> Graph:
        raise NotImplementedError
