"""What `from_pretrained` makes of a file's keys. It renames some, and stacks a mixture's experts.

The rules are those that transformers has for the model. A tensor that it would convert in any
other way keeps its key, so that the model's own is reported as missing.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch

from paceline.state.stored import Stored

_STACKED = [("MergeModulelist", 0)]
_STACKED_AND_JOINED = [*_STACKED, ("Concatenate", 1)]


def as_loaded(
    transformer: Any, tensors: Mapping[str, Stored], wanted: Container[str]
) -> dict[str, Stored]:
    """A key changes only into one that is `wanted`. Nothing is read."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(transformer)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    stacking = {
        pattern: rule.source_patterns
        for rule in converters
        if [(type(op).__name__, getattr(op, "dim", None)) for op in rule.operations]
        in (_STACKED, _STACKED_AND_JOINED)
        for pattern in rule.source_patterns
    }
    found: dict[str, Stored] = {}
    experts: dict[str, dict[str, list[Stored]]] = defaultdict(dict)
    for key in sorted(tensors, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(key, renamings, converters)
        if new in wanted and pattern in stacking:
            experts[new] = experts[new] or {each: [] for each in stacking[pattern]}
            experts[new][pattern].append(tensors[key])
        else:
            found[new if new in wanted and pattern is None else key] = tensors[key]
    stacks = {key: _stacked(list(parts.values())) for key, parts in experts.items()}
    return found | {key: stack for key, stack in stacks.items() if stack}


def _stacked(parts: list[list[Stored]]) -> Stored | None:
    """Each part has a tensor for each expert. An expert's rows are those of its parts in turn."""
    kinds = {(each.dtype, each.shape) for part in parts for each in part}
    if len(kinds) > 1 or len(set(map(len, parts))) > 1:
        return None
    dtype, (rows, *rest) = kinds.pop()
    experts = list(zip(*parts, strict=True))
    slices = [each for expert in experts for tensor in expert for each in tensor.slices]
    return Stored(dtype, torch.Size([len(experts), len(parts) * rows, *rest]), slices)
