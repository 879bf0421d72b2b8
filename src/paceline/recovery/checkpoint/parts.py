"""The *parts* of a split model: the weights and the optimizer's state that each process holds.

They are joined, without being read, into what the checkpoint of an unsplit model has.

So every reader has one path. Only a lead reads them, since it needs the weights anyway for a script
that validates first, and it is usually on the head's machine.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from paceline.state.stored import Stored


class CheckpointPart(TypedDict):
    """Each is by the names of parameters. Checkpoints store it, so keys can only be added."""

    model: dict[str, Any]
    state: dict[str, dict[str, Any]]
    cuts: dict[str, int]  # the dimension, of those of which it has a shard


class Outline(TypedDict):
    """What the section "run" says of the parts."""

    count: int
    keys: list[dict[str, Any]] | None  # for each optimizer, those of `state_dict()` by name


def section_of_part(position: int) -> str:
    return f"part-{position}"


def join(
    run: dict[str, Any], buffers: dict[str, Any], parts: Sequence[CheckpointPart]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sections "run" and "model" with the parts' tensors, which are `Stored`."""
    cuts = {name: dim for part in parts for name, dim in part["cuts"].items()}
    weights, states = defaultdict(list), defaultdict(list)
    for part in parts:
        for name, weight in part["model"].items():
            weights[name].append(weight)
        for name, state in part["state"].items():
            states[name].append(state)

    def state_of(name: str) -> dict[str, Any]:
        shards = states[name]
        return {key: _joined([s[key] for s in shards], cuts.get(name)) for key in shards[0]}

    if keys := run["parts"]["keys"]:
        filled = [
            saved | {"state": {key: state_of(name) for name, key in own.items() if name in states}}
            for saved, own in zip(run["optimizers"], keys, strict=True)
        ]
        run = run | {"optimizers": filled}
    return run, buffers | {name: _joined(each, cuts.get(name)) for name, each in weights.items()}


@dataclass(frozen=True, eq=False)
class _Shards(Stored):
    """Its `slices` are those of the shards, and so are not in the order of its own elements."""

    shards: Sequence[Stored] = ()
    dim: int = 0

    def copy_to(self, target: Tensor) -> None:
        sizes = [shard.shape[self.dim] for shard in self.shards]
        places = torch.split(target.detach(), sizes, self.dim)
        for shard, place in zip(self.shards, places, strict=True):
            shard.copy_to(place)


def _joined(shards: list[Any], dim: int | None) -> Any:
    """A count of steps and the like is the same beside every shard."""
    first = shards[0]
    if dim is None or not (isinstance(first, Stored) and dim < len(first.shape)):
        return first
    shape = list(first.shape)
    shape[dim] = sum(shard.shape[dim] for shard in shards)
    slices = [each for shard in shards for each in shard.slices]
    return _Shards(first.dtype, torch.Size(shape), slices, first.on_gpu, shards, dim)
