"""The optimizers' state in parts, one from each shard, and how the parts become a whole again."""

from collections.abc import Sequence, Set
from typing import Any

from paceline.state.optimizers import Optimizers, portable

Part = dict[str, Any]
"""Checkpoints store it, so keys can only be added."""


def optimizer_part(optimizers: Optimizers, own_keys: Set[str]) -> Part:
    """`own_keys` are the entries of the groups in which a step keeps state. It copies no tensor."""
    own = [{key: group[key] for key in own_keys & group.keys()} for group in optimizers.groups]
    return {"optimizers": optimizers.dump(), "group_state": portable(own)}


def merge_parts(optimizers: Optimizers, parts: Sequence[Part]) -> None:
    """Give the optimizers the state of all shards, whose tensors they may keep.

    The groups' settings stay as they are.
    """
    states = [
        pieces[0] | {"state": {k: v for piece in pieces for k, v in piece["state"].items()}}
        for pieces in zip(*[part["optimizers"] for part in parts], strict=True)
    ]
    groups = [member.param_groups for member in optimizers.members]
    optimizers.load(states)
    for member, own in zip(optimizers.members, groups, strict=True):
        member.param_groups = own  # the script may hold them, or have changed them
    optimizers.set_options(parts[0]["group_state"])
    optimizers.own_keys.update(*parts[0]["group_state"])
