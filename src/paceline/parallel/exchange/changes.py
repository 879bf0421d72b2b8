"""Finds which attributes of a model's modules have changed in this process."""

from collections.abc import Container
from typing import Any

from torch import nn

from paceline.parallel.objects import ValueWatch, flat, same_items
from paceline.parallel.traced.effects import derived

Place = tuple[int, str]  # a module's number, and the attribute's name
Changed = dict[Place, set[int]]  # with the ids of the objects that have changed in place

MISSING: Any = object()

_OWN = {"_flat_weights", "_flat_weight_refs", "_compiled_call_impl"}  # of each process
_IGNORED = frozenset(vars(nn.Module())) - {"training"} | _OWN


class Changes:
    """A buffer that is not persistent counts as an attribute.

    `fixed` has the ids of what is not looked into.
    """

    def __init__(self, modules: list[nn.Module], fixed: Container[int]) -> None:
        self.watches: dict[Place, ValueWatch] = {}  # of the values that are not flat
        self.thorough: dict[Place, ValueWatch] = {}  # of those that a quick watch sees only in part
        self._modules, self._fixed = modules, fixed
        self._seen: list[dict[str, Any]] = [{} for _ in modules]
        self._unversioned: set[Place] = set()  # large, and changed in ways that no version shows

    def value(self, place: Place) -> Any:
        return _attributes(self._modules[place[0]]).get(place[1], MISSING)

    def quick(self) -> Changed:
        """Since the last call."""
        found: Changed = {}
        verdicts: dict[ValueWatch, set[int]] = {}
        for place, watch in self.watches.items():
            if watch not in verdicts:
                verdicts[watch] = watch.changed()
            if verdicts[watch]:
                found[place] = verdicts[watch]
        for number, (module, seen) in enumerate(zip(self._modules, self._seen, strict=True)):
            if not same_items(seen.values(), (own := _attributes(module)).values()):
                self._seen[number] = dict(own)
                for key in sorted((own.keys() | seen.keys()) - _IGNORED):
                    if own.get(key, MISSING) is not seen.get(key, MISSING):
                        found.setdefault((number, key), set())
        found = {at: ids for at, ids in found.items() if not derived(self._modules[at[0]], at[1])}
        self._watch(found)
        return found

    def hidden(self) -> set[Place]:
        """Call it after `quick`, for what that has missed since the last call of this."""
        found = {place for place, watch in self.thorough.items() if watch.changed()}
        self._unversioned |= {place for place in found if not self.thorough[place].long}
        self._watch(found)
        for place, watch in self.watches.items():
            if (watch.long or watch.large) and place not in self.thorough:
                self.thorough[place] = ValueWatch(watch.value, self._fixed, thorough=True)
        return found

    def _watch(self, places: Changed | set[Place]) -> None:
        made: dict[
            int, ValueWatch
        ] = {}  # many modules may hold one object, such as a configuration
        for place in places:
            self.watches.pop(place, None)
            self.thorough.pop(place, None)
            if (value := self.value(place)) is not MISSING and not flat(value):
                if id(value) not in made:
                    made[id(value)] = ValueWatch(value, self._fixed, place in self._unversioned)
                self.watches[place] = made[id(value)]


def _attributes(module: nn.Module) -> dict[str, Any]:
    own, caches = module.__dict__, module._non_persistent_buffers_set
    if not caches:
        return own
    return own | {key: value for key, value in module._buffers.items() if key in caches}
