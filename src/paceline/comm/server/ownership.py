"""Which shard holds which tensor and its optimizer state, and how those are packed for the wire."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from torch import Tensor

from paceline.state.layout import Layout
from paceline.state.optimizers import Optimizers, keyed, portable
from paceline.state.stored import loaded

BUCKET_BYTES = 1 << 20

Part = dict[str, Any]
"""Checkpoints store it, so keys can only be added."""


def owners(layout: Layout, servers: int) -> list[int]:
    """Whole tensors, the largest first, each to the shard that holds least so far."""
    loads = [0] * servers
    owner = [0] * len(layout.entries)
    for entry in sorted(layout.entries, key=lambda entry: -entry.size):
        owner[entry.index] = shard = loads.index(min(loads))
        loads[shard] += entry.size
    return owner


def buckets(layout: Layout, indices: Iterable[int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    size = 0
    for index in indices:
        bucket.append(index)
        size += layout.entries[index].size
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def largest_share(layout: Layout, servers: int) -> float:
    """The part of the model's bytes that the fullest server holds."""
    loads = [0] * servers
    for entry, owner in zip(layout.entries, owners(layout, servers), strict=True):
        loads[owner] += entry.size
    return max(loads) / (sum(loads) or 1)


def optimizer_part(optimizers: Optimizers, own_keys: Set[str]) -> Part:
    """`own_keys` are the entries of the groups in which a step keeps state. It copies no tensor."""
    own = [{key: group[key] for key in own_keys & group.keys()} for group in optimizers.groups]
    return {"optimizers": optimizers.dump(), "group_state": portable(own)}


def merge_parts(
    optimizers: Optimizers, parts: Sequence[Part], unwanted: Set[Tensor] = frozenset()
) -> None:
    """Give the optimizers the state of all shards, whose tensors they may keep.

    The groups' settings stay as they are. The state of `unwanted` parameters is never read.
    """
    states = []
    for member, *pieces in zip(optimizers.members, *[p["optimizers"] for p in parts], strict=True):
        left_out = {key for key, each in keyed(member, pieces[0]).items() if each in unwanted}
        merged = {k: v for piece in pieces for k, v in piece["state"].items() if k not in left_out}
        states.append(pieces[0] | {"state": merged})
    groups = [member.param_groups for member in optimizers.members]
    optimizers.load(states)
    for member, own in zip(optimizers.members, groups, strict=True):
        member.param_groups = own  # the script may hold them, or have changed them
    optimizers.set_options(loaded(parts[0]["group_state"]))
    optimizers.own_keys.update(*parts[0]["group_state"])
