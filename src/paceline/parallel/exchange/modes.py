"""Keeps every process's modules as the script has set the lead's, but for the parameters."""

from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.base import Station
from paceline.parallel.exchange.attributes import SCALARS, Changes, ModuleAttributes, Place, flat
from paceline.parallel.exchange.writes import Writes
from paceline.state import tree
from paceline.state.devices import differing
from paceline.state.optimizers import Optimizers, Options
from paceline.state.replica import Replica

_PLAIN = SCALARS | {tuple}

News = dict[str, Any]


class Modes:
    """The lead's `news` is what has changed. Every process must `learn` it, the lead too."""

    def __init__(self, station: Station, replica: Replica, optimizers: Optimizers) -> None:
        self._station = station
        self._replica = replica
        self._optimizers = optimizers
        self._modules = list(replica.model.modules())
        self._parameters = [*replica.parameters, *replica.fixed.values()]
        self._structure = self._outline()
        self._attributes: list[dict[str, Any]] = [{} for _ in self._modules]
        self._mutable = ModuleAttributes(self._modules)
        self._writes = Writes(replica.model)
        self._written: set[Place] = set()  # on the lead, by the last run
        self._edits = 0  # of those, or of a cache's shape. A trace may have fixed either
        self._shapes: dict[Place, torch.Size | None] = {}  # of the caches
        self._trainable: list[bool] = []
        self._options: Options = []
        self._caches: dict[Place, tuple[Tensor, int]] = {}
        self._known: dict[int, Tensor] = {}  # the buffers, as all had them before the last run
        self._unsettled = set(range(len(replica.buffers)))  # that some have changed since

    def settings(self) -> News:
        options = self._optimizers.options()
        if options == self._options:
            return {}
        self._options = options
        return {"settings": self._optimizers.settings()}

    def news(self) -> News:
        if self._outline() != self._structure:
            raise UsageError(
                "a module, a parameter or a hook was added to the model after join, or replaced, "
                "where other processes of parallel= would not see it. Give the model its final "
                "form before."
            )
        device = self._station.device.type
        news = self.settings()
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if autocast != self._station.autocast_type:
            news["autocast"] = autocast
        if (trainable := [p.requires_grad for p in self._parameters]) != self._trainable:
            news["trainable"] = trainable
        found: News = {"attributes": self._new_attributes(), "caches": self._new_caches()}
        found["mutable"] = self._mutable.changes()
        live = self._buffers()
        self._unsettled.update(self._changed(live))
        found["buffers"] = {number: live[number].clone() for number in sorted(self._unsettled)}
        self._unsettled.clear()
        self._written = set()
        return news | {key: value for key, value in found.items() if value}

    def learn(self, news: News, leads: bool) -> None:
        station = self._station
        station.autocast_type = news.get("autocast", station.autocast_type)
        self._trainable = news.get("trainable", self._trainable)
        for number, changes in news.get("attributes", {}).items():
            self._attributes[number].update(changes)
        for number, key in news.get("mutable", {}):
            self._attributes[number].pop(key, None)
        shapes = {at: getattr(value, "shape", None) for at, value in news.get("caches", {}).items()}
        edited = "mutable" in news or not shapes.items() <= self._shapes.items()
        self._shapes |= shapes
        self._edits += edited
        if edited or news.keys() & {"autocast", "trainable", "attributes"}:
            fixed = [station.autocast_type, self._trainable, self._attributes, self._edits]
            station.mode = tree.digest(fixed)
        buffers = {n: value.to(self._device(n)) for n, value in news.get("buffers", {}).items()}
        if not leads:
            self._imitate(news, buffers)
        self._known |= buffers

    def changed_buffers(self) -> dict[int, Tensor]:
        """By this process, in the last run."""
        live = self._buffers()
        changed = self._changed(live)
        for number in changed:
            self._replica.require_fit(self._replica.buffers[number])
        return {number: live[number].clone() for number in changed}

    def changed_attributes(self) -> Changes:
        """By this follower, in the last run."""
        return self._writes.changes()

    def note_attributes(self) -> None:
        """On the lead, after a run. A reset of what `forward` has written must count as news."""
        self._written = self._mutable.overlook()
        for number, (module, known) in enumerate(zip(self._modules, self._attributes, strict=True)):
            own = vars(module)
            for key, value in known.items():
                if own.get(key) is not value:
                    self._written.add((number, key))
            for key in module._non_persistent_buffers_set:
                if module._buffers.get(key) is not self._caches.get((number, key), (None,))[0]:
                    self._written.add((number, key))

    def merge_attributes(self, changes: list[Changes]) -> None:
        """Give the lead what the others have written, in modules where it has written nothing."""
        own = {number for number, _ in self._written}
        theirs = {at: new for each in changes for at, new in each.items() if at[0] not in own}
        if theirs:
            self._mutable.imitate(theirs, overwrite=True)
            self._mutable.overlook()
            self._written |= theirs.keys()

    def merge_buffers(self, changes: list[dict[int, Tensor]]) -> None:
        """Give the lead each buffer's mean over the processes that have changed it."""
        for number in {number for each in changes for number in each}:
            values = [each[number].to(self._device(number)) for each in changes if number in each]
            averaged = values[1:] and (values[0].is_floating_point() or values[0].is_complex())
            self._set_buffer(number, torch.stack(values).mean(0) if averaged else values[0])
            self._unsettled.add(number)

    def _imitate(self, news: News, buffers: dict[int, Tensor]) -> None:
        if "settings" in news:
            self._optimizers.set_options(news["settings"])
        for parameter, trainable in zip(self._parameters, news.get("trainable", ()), strict=False):
            parameter.requires_grad_(trainable)
        for number, changes in news.get("attributes", {}).items():
            vars(self._modules[number]).update(changes)
        self._mutable.imitate(news.get("mutable", {}))
        for (number, key), value in news.get("caches", {}).items():
            cache = None if value is None else value.to(self._station.device)
            self._modules[number].register_buffer(key, cache, False)
        for number, value in buffers.items():
            self._set_buffer(number, value)
        if news.keys() & {"attributes", "mutable", "caches"}:
            self._writes.overlook()

    def _new_attributes(self) -> dict[int, dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        for number, (module, known) in enumerate(zip(self._modules, self._attributes, strict=True)):
            changes = {
                key: value
                for key, value in vars(module).items()
                if type(value) in _PLAIN and known.get(key, ...) is not value
            }
            for key, value in list(changes.items()):
                if type(value) is tuple and not flat(value):
                    del changes[key]
                elif type(known.get(key, ...)) is type(value) and known[key] == value:
                    known[key] = changes.pop(key)
            if changes:
                found[number] = changes
        for number, key in self._written:
            if flat(value := vars(self._modules[number]).get(key, ...)):
                found.setdefault(number, {})[key] = value
        return found

    def _new_caches(self) -> dict[Place, Tensor | None]:
        """The buffers that are not persistent, if they have been rebound or written to."""
        found: dict[Place, Tensor | None] = {}
        for number, module in enumerate(self._modules):
            for key in module._non_persistent_buffers_set:
                if (value := module._buffers.get(key)) is not None:
                    version = _version(value)
                    old, old_version = self._caches.get((number, key), (None, 0))
                    if old is not value or old_version != version:
                        self._caches[number, key] = value, version
                        found[number, key] = value.clone()
                elif self._caches.pop((number, key), None) or (number, key) in self._written:
                    found[number, key] = None
        return found

    def _outline(self) -> list[object]:
        outline: list[object] = []
        for m in self._modules:
            outline += *m._modules.values(), *map(id, m._parameters.values())
            outline += *m._forward_pre_hooks, *m._forward_hooks
            outline += *m._backward_pre_hooks, *m._backward_hooks
        with torch._C.DisableTorchFunctionSubclass():
            for p in self._parameters:
                outline += *(p._backward_hooks or ()), *(p._post_accumulate_grad_hooks or ())
        return outline

    def _buffers(self) -> list[Tensor]:
        return [self._replica.live(index) for index in self._replica.buffers]

    def _device(self, number: int) -> torch.device:
        return self._replica.live(self._replica.buffers[number]).device

    def _changed(self, live: list[Tensor]) -> list[int]:
        changed = differing(live, list(self._known.values())) if self._known else []
        return [number for number, differs in enumerate(changed) if differs]

    def _set_buffer(self, number: int, value: Tensor) -> None:
        index = self._replica.buffers[number]
        self._replica.require_fit(index)
        self._replica.live(index).copy_(value)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
