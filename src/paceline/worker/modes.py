"""Which modules are in eval mode. Validation on the main worker alone may leave some so."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def modes_of(model: nn.Module, keep: Mapping[str, Any]) -> dict[str, bool]:
    """Each module's `training`, by a name that checkpoints store."""
    return {name: module.training for name, module in _modules(model, keep).items()}


def set_modes(model: nn.Module, keep: Mapping[str, Any], modes: Mapping[str, bool]) -> None:
    """Through `train`, parents first, since a module may do more there than set its flag."""
    modules = [(m, modes[name]) for name, m in _modules(model, keep).items() if name in modes]
    for module, training in modules:
        if module.training != training:
            module.train(training)
    for module, training in modules:
        module.training = training


def _modules(model: nn.Module, keep: Mapping[str, Any]) -> dict[str, nn.Module]:
    roots = {"model": model} | {f"keep[{name!r}]": value for name, value in keep.items()}
    return {
        name: module
        for prefix, root in roots.items()
        if isinstance(root, nn.Module)
        for name, module in root.named_modules(prefix=prefix)
    }
