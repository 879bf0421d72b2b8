"""Keeps every process's modules as the script has set the lead's, but for the parameters."""

from typing import Any

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.base import Station
from paceline.parallel.exchange.attributes import Attributes
from paceline.state import tree
from paceline.state.devices import differing
from paceline.state.optimizers import Optimizers, Options
from paceline.state.replica import Replica
from paceline.torch_internals import DisableTorchFunctionSubclass

News = dict[str, Any]


class Modes:
    """The lead's `news` is what has changed. Every process must `learn` it, the lead too."""

    def __init__(
        self, station: Station, replica: Replica, optimizers: Optimizers, apart: bool
    ) -> None:
        self.attributes = Attributes(station, replica, apart)
        self._station = station
        self._replica = replica
        self._optimizers = optimizers
        self._modules = list(replica.model.modules())
        self._parameters = [*replica.parameters, *replica.fixed.values()]
        self._structure = self._outline()
        self._edits = 0  # of attributes that are not flat, which a trace may have fixed
        self._trainable: list[bool] = []
        self._options: Options = []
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
        flat = dict(self.attributes.flat)
        found: News = {"attributes": self.attributes.edits()}
        outdated = self._outdates_traces()
        if outdated or news.keys() & {"autocast", "trainable"} or flat != self.attributes.flat:
            self._edits += outdated
            news["mode"] = tree.digest([autocast, trainable, self.attributes.flat, self._edits])
        live = self._buffers()
        self._unsettled.update(self._changed(live))
        found["buffers"] = {number: live[number].clone() for number in sorted(self._unsettled)}
        self._unsettled.clear()
        return news | {key: value for key, value in found.items() if value}

    def learn(self, news: News, leads: bool) -> None:
        station = self._station
        station.autocast_type = news.get("autocast", station.autocast_type)
        station.mode = news.get("mode", station.mode)
        self._trainable = news.get("trainable", self._trainable)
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
        self.attributes.imitate(news.get("attributes", {}))
        for number, value in buffers.items():
            self._set_buffer(number, value)

    def _outdates_traces(self) -> bool:
        """An attribute that keeps changing, as a history does, matters only if a trace reads it."""
        edited = {(self._modules[number], key) for number, key in self.attributes.edited}
        unread = self._station.unread
        outdated = not edited <= unread
        if self._station.mode is not None:
            unread |= {(module, key) for module, key in edited if key not in module._buffers}
        return outdated

    def _outline(self) -> list[object]:
        outline: list[object] = []
        for m in self._modules:
            outline += *m._modules.values(), *map(id, m._parameters.values())
            outline += *m._forward_pre_hooks, *m._forward_hooks
            outline += *m._backward_pre_hooks, *m._backward_hooks
        with DisableTorchFunctionSubclass():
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
