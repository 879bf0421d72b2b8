"""Shows the lead what a follower's `forward` has written to its modules' attributes.

The lead notices an edit by comparing values. Without this it would still have `hidden = None`, and
miss that the script has set it so again.
"""

import warnings
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from torch import Tensor, nn

from paceline.parallel.exchange.attributes import TORCHS, Changes, Place, flat, mark_of
from paceline.parallel.traced.effects import derived
from paceline.state import tree

_MOST = 1 << 20  # bytes of one module's, at a step
_PATIENCE = 3  # steps, since a constant may be made on first use


class Writes:
    def __init__(self, model: nn.Module) -> None:
        self._names, self._modules = zip(*model.named_modules(), strict=True)
        self._caches = [set(module._non_persistent_buffers_set) for module in self._modules]
        self._known: dict[Place, tuple[Any, object]] = {}  # with their marks
        self._withheld: Counter[int] = Counter()

    def overlook(self) -> None:
        self._known = self._marked()

    def changes(self) -> Changes:
        """All of a module's or none, since one may say whether another is there."""
        before, self._known = self._known, self._marked()
        written: dict[int, dict[str, Any]] = defaultdict(dict)
        for (number, key), (value, mark) in self._known.items():
            old = before.get((number, key))
            if not old or old[1] != mark or (mark is None and old[0] is not value):
                written[number][key] = value
        found: Changes = {}
        for number, values in written.items():
            if self._travels(number, values):
                for key, value in values.items():
                    same = (number, key) in before and before[number, key][0] is value
                    found[number, key] = same, tree.encode(value)
            else:
                self._warn(number, values)
        return found

    def _travels(self, number: int, values: dict[str, Any]) -> bool:
        own = vars(self._modules[number])
        return _size(values) <= _MOST and all(
            flat(value) or self._known[number, key][1] is not None
            if key in own
            else key in self._caches[number] and (value is None or not value.requires_grad)
            for key, value in values.items()
        )

    def _warn(self, number: int, values: dict[str, Any]) -> None:
        self._withheld[number] += 1
        if self._withheld[number] == _PATIENCE:
            names = ", ".join(f"{self._names[number]}.{key}" for key in sorted(values))
            warnings.warn(
                f"forward keeps writing to {names}, which is too large or of the wrong kind to "
                "show to the script's process. If the script resets it, a pipeline may miss that. "
                "Keep what forward reads again in a persistent buffer.",
                stacklevel=1,
            )

    def _marked(self) -> dict[Place, tuple[Any, object]]:
        """A value without a mark is known by its identity. So are the caches."""
        found: dict[Place, tuple[Any, object]] = {}
        for number, module in enumerate(self._modules):
            own = vars(module)
            for key in own.keys() - TORCHS:
                if flat(value := own[key]):
                    found[number, key] = value, None
                elif not derived(module, key) and not key.startswith("_flat_weight"):
                    found[number, key] = value, mark_of(value, module)
            for key in module._non_persistent_buffers_set:
                found[number, key] = module._buffers.get(key), None
        return found


def _size(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, list | tuple | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 0
