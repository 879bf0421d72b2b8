"""Requests for single parameters: the lead's side, and that of the processes which hold them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.parallel.exchange.share import ParameterShare, State
from paceline.state.frozen import digest_of

SKETCH = 64  # numbers
_CHUNK = 1 << 18  # elements

Ask = Callable[[dict[int, list[Any]]], list[Any]]
"""From each of some processes' requests to their answers."""


class GroupHolders:
    """On the lead. A parameter that is cut into shards has an answer from each holder."""

    def __init__(self, share: ParameterShare, ask: Ask) -> None:
        self._share, self._ask = share, ask

    def fetch(self, name: str) -> Tensor:
        parts = self._ask({member: ["fetch", name] for member in self._share.speakers(name)})
        return self._share.joined(name, parts)  # type: ignore[no-any-return]

    def fetch_state(self, name: str) -> State:
        """What others hold arrives in the CPU's memory, since it may not fit on the device."""
        parts = self._ask({member: ["state", name] for member in self._share.speakers(name)})
        return {key: self._share.joined(name, [part[key] for part in parts]) for key in parts[0]}

    def store(self, name: str, value: Tensor) -> None:
        share, members = self._share, self._share.holdings[name].members
        self._ask({member: ["store", name, share.part(name, value, member)] for member in members})

    def digests(self, names: list[str]) -> dict[str, str]:
        found, requests = {}, dict[int, list[Any]]()
        for name in names:
            if (holding := self._share.holdings[name]).dim is None:
                requests.setdefault(holding.members[0], ["digests"]).append(name)
            else:
                found[name] = digest_of(self.fetch(name))
        for answer in self._ask(requests):
            found |= answer
        return found

    def sketches(self) -> Tensor:
        """A row for each of the optimizers' parameters, as `sketch` makes it."""
        share = self._share
        members = {member for name in share.indices for member in share.speakers(name)}
        rows = torch.zeros(len(share.indices), SKETCH, dtype=torch.float64, device="cpu")
        for answer in self._ask({member: ["sketches"] for member in sorted(members)}):
            for name, row in answer.items():
                rows[share.indices[name]] += row
        return rows

    def multiply(self, name: str, x: Tensor, dim: int) -> Tensor:
        holding, kind = self._share.holdings[name], x.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        speakers, x = self._share.speakers(name), x.detach()
        inputs = x.split(list(holding.sizes), -1) if holding.dim == dim else [x] * len(speakers)  # type: ignore[no-untyped-call]
        requests = {m: ["multiply", name, own, dim, autocast] for m, own in zip(speakers, inputs)}  # noqa: B905
        parts = [part.to(x.device) for part in self._ask(requests)]
        return sum(parts[1:], parts[0]) if holding.dim in (None, dim) else torch.cat(parts, -1)  # type: ignore[no-any-return]

    def look_up(self, name: str, indices: Tensor) -> Tensor:
        if self._share.holdings[name].dim is not None:
            return F.embedding(indices, self.fetch(name).to(indices.device))
        return self._ask({self._share.speakers(name)[0]: ["look_up", name, indices]})[0]  # type: ignore[no-any-return]


@torch.no_grad()
def answer(share: ParameterShare, request: list[Any]) -> Any:
    """On a holder."""
    tensors = share.tensors
    match request:
        case ["fetch", name]:
            return tensors[name].detach()
        case ["state", name]:
            return share.state_of(name)
        case ["store", name, value]:
            tensors[name].copy_(value)
        case ["digests", *names]:
            return {name: digest_of(tensors[name].detach()) for name in names}
        case ["sketches"]:
            names = list(filter(share.speaks_for, share.indices))
            return {name: sketch(tensors[name], share.position) for name in names}
        case ["look_up", name, indices]:
            return F.embedding(indices.to(tensors[name].device), tensors[name])
        case ["multiply", name, x, dim, autocast]:
            weight = tensors[name] if dim else tensors[name].t()
            with torch.autocast(weight.device.type, autocast, bool(autocast), cache_enabled=False):
                return F.linear(x.to(weight.device), weight)
    return None


def sketch(tensor: Tensor, seed: int) -> Tensor:
    """Sums of its elements with random signs. Every element counts in one.

    So a sketch has about its tensor's norm, and two differ by about as much as their tensors do.
    """
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    total = torch.zeros(SKETCH, dtype=torch.float64, device=flat.device)
    generator = torch.Generator().manual_seed(seed)
    for chunk in flat.split(_CHUNK):
        rows = F.pad(chunk, (0, -len(chunk) % SKETCH)).view(-1, SKETCH).double()
        signs = torch.randint(2, (len(rows), 1), generator=generator, device="cpu") * 2 - 1
        total += (rows * signs.to(rows)).sum(0)
    return total.cpu()
