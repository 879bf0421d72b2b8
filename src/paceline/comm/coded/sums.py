"""Many tensors in one piece of host memory for each type, so that one allreduce sums them all."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.comm.coded.peers import Peers
from paceline.state.devices import copy_all
from paceline.state.optimizers import scale_


class SumTerm(NamedTuple):
    """A worker's term of one sum: `value * factor`, or zero, in the shape and type of `like`."""

    like: Tensor
    value: Tensor | None
    factor: float = 1.0


class Sums:
    """The memory is used again and again. A wire that has failed may still write to it."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._flats: dict[torch.dtype, Tensor] = {}
        self._forms: list[tuple[int, torch.Size, torch.dtype]] = []

    def load(self, parts: Mapping[int, SumTerm]) -> None:
        forms = [(key, part.like.shape, part.like.dtype) for key, part in sorted(parts.items())]
        if forms != self._forms:
            self._lay_out(forms)
        values = {key: part.value for key, part in parts.items() if part.value is not None}
        copy_all([self.tensors[key] for key in values], list(values.values()))
        for key, part in parts.items():
            if key in values:
                scale_(self.tensors[key], part.factor)
            else:
                self.tensors[key].zero_()

    def travel(self, peers: Peers) -> None:
        for flat in self._flats.values():
            peers.sum(flat)

    def _lay_out(self, forms: list[tuple[int, torch.Size, torch.dtype]]) -> None:
        lengths: Counter[torch.dtype] = Counter()
        starts = []
        for _, shape, dtype in forms:
            starts.append(lengths[dtype])
            lengths[dtype] += shape.numel()
        self._forms = forms
        self._flats = {d: torch.empty(n, dtype=d, device="cpu") for d, n in lengths.items()}
        self.tensors = {
            key: self._flats[dtype][start : start + shape.numel()].view(shape)
            for (key, shape, dtype), start in zip(forms, starts, strict=True)
        }
