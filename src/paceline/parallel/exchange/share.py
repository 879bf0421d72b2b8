"""The parameters that one process of a group holds, and their optimizer state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.parallel.base import LEAD, Holding
from paceline.state import absent
from paceline.state.layout import return_freed_memory
from paceline.state.optimizers import Optimizers, Options
from paceline.state.replica import Replica

State = dict[str, Any]


class ParameterShare:
    """The script's optimizers step it, with these tensors and this state in place of their own."""

    def __init__(
        self,
        replica: Replica,
        optimizers: Optimizers,
        holdings: Mapping[str, Holding],
        position: int,
        first: Callable[[str], Tensor] | None = None,
    ) -> None:
        """`first` gives the first values of the parameters that are absent already."""
        self.position = position
        entries = replica.layout.entries
        self.indices = {entries[i].name: i for i in range(len(replica.parameters))}  # if stepped
        self.wholes: dict[str, Any] = {n: replica.parameters[i] for n, i in self.indices.items()}
        self.wholes |= replica.fixed
        self.holdings = {name: holdings.get(name, Holding((LEAD,))) for name in self.wholes}
        self.tensors: dict[str, Any] = {}
        self._replica = replica
        for name, whole in self.wholes.items():
            if position in (holding := self.holdings[name]).members:
                value = first(name) if first and absent.is_absent(whole) else whole.detach()
                if holding.dim is not None:
                    shard = self.part(name, value, position).contiguous().clone()
                    whole = nn.Parameter(shard, whole.requires_grad)
                elif absent.is_absent(whole):
                    self._hold(name, value)
                self.tensors[name] = whole
                del value
        self._optimizers = optimizers
        self._elsewhere = [
            n for n, whole in self.wholes.items() if self.tensors.get(n) is not whole
        ]
        self._strides = {
            name: torch.empty_like(self.wholes[name], device="meta").stride()
            for name in self._elsewhere
            if not replica.lender
        }
        names = {whole: name for name, whole in self.wholes.items()}
        self._lists = [
            [self.tensors[names[p]] for p in group["params"] if names[p] in self.tensors]
            for group in optimizers.groups
        ]
        owners = [n for n, each in enumerate(optimizers.members) for _ in each.param_groups]
        self._groups = {name: entries[index].group or 0 for name, index in self.indices.items()}
        self.owners = {name: owners[group] for name, group in self._groups.items()}
        self._states: list[dict[Tensor, State]] = [defaultdict(dict) for _ in optimizers.members]

    def speaks_for(self, name: str) -> bool:
        """Whether this process's copy is the one that counts, in a norm or for the lead."""
        return self.position in self.speakers(name)

    def speakers(self, name: str) -> tuple[int, ...]:
        holding = self.holdings[name]
        return holding.members[:1] if holding.dim is None else holding.members

    def joined(self, name: str, parts: list[Any]) -> Any:
        """A parameter, or one value in its state, from what its speakers have."""
        dim = self.holdings[name].dim
        if dim is None or not self.shaped(name, parts[0]):
            return parts[0]
        return torch.cat([part.cpu() for part in parts], dim)

    def part(self, name: str, whole: Any, position: int) -> Any:
        """What that holder has of a parameter, or of one value in its state."""
        holding = self.holdings[name]
        if holding.dim is None or not self.shaped(name, whole):
            return whole
        return whole.split(holding.sizes, holding.dim)[holding.members.index(position)]

    def shaped(self, name: str, value: object) -> bool:
        return isinstance(value, Tensor) and value.dim() == self.wholes[name].dim()

    def shed(self) -> None:
        """Free the parameters that are not held whole."""
        replica = self._replica
        for name in self._elsewhere:
            absent.release(self.wholes[name])
            if name in self.indices:
                replica.forget(self.indices[name])
        return_freed_memory()

    def restore(self, name: str, value: Tensor) -> None:
        whole, stride = self.wholes[name], self._strides[name]
        if value.stride() != stride or value.device != whole.device:
            value = torch.empty_strided(
                value.shape, stride, dtype=value.dtype, device=whole.device
            ).copy_(value)
        self._hold(name, value)

    def _hold(self, name: str, value: Tensor) -> None:
        absent.restore(self.wholes[name], value)
        if name in self.indices:
            self._replica.recall(self.indices[name])

    def follow_trainable(self) -> None:
        for name, tensor in self.tensors.items():
            tensor.requires_grad_(self.wholes[name].requires_grad)

    def state_of(self, name: str) -> State:
        return self._states[self.owners[name]].get(self.tensors[name]) or {}

    def set_state(self, name: str, state: State) -> None:
        tensor, group = self.tensors[name], self._optimizers.groups[self._groups[name]]

        def placed(key: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if key == "step" and not (group.get("capturable") or group.get("fused")):
                return value.clone()
            if value.shape == tensor.shape:  # a fused step wants the same order in memory
                return torch.empty_like(tensor, dtype=value.dtype).copy_(value)
            return value.to(tensor.device, copy=True)

        self._states[self.owners[name]][tensor] = {k: placed(k, v) for k, v in state.items()}

    def settings(self) -> Options:
        """A scheduler overwrites a rate that is a tensor, so that is copied."""
        return [
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in g.items() if k != "params"}
            for g in self._optimizers.groups
        ]

    def step(self, gradients: Mapping[str, Tensor], settings: Options | None = None) -> None:
        stepped = {self.tensors[n]: value for n, value in gradients.items() if n in self.indices}
        with self._in_place(settings):
            self._optimizers.step(stepped)

    @contextmanager
    def _in_place(self, settings: Options | None) -> Iterator[None]:
        members: list[Any] = self._optimizers.members
        groups = self._optimizers.groups
        states, before = [member.state for member in members], [dict(group) for group in groups]
        try:
            for member, state in zip(members, self._states, strict=True):
                member.state = state
            for number, group in enumerate(groups):
                group.update(settings[number] if settings else {}, params=self._lists[number])
            yield
        finally:
            for member, state in zip(members, states, strict=True):
                member.state = state
            for group, old in zip(groups, before, strict=True):
                group.update(old if settings else {"params": old["params"]})
