"""A share's gradients: summed among their holders, and over the pieces of a lease."""

from collections.abc import Mapping

import torch
from torch import Tensor

from paceline.errors import UsageError
from paceline.parallel.exchange.share import ParameterShare
from paceline.parallel.mail import Mail
from paceline.state.free_memory import has_room
from paceline.state.stored import in_file

Named = dict[str, Tensor]


class GradientSums:
    """`held` times `unit` is the gradient of the summed loss, as in `Gradients`."""

    def __init__(self) -> None:
        self.latest: Named = {}  # of a run
        self.piece: Named = {}
        self.held: Named = {}
        self.unit = 0.0
        self._away: set[str] = set()  # of `held`

    def make_room(self, device: torch.device) -> None:
        """Before a run. If a second gradient may not fit, the held one waits off the device."""
        here = [name for name in self.held if name not in self._away]
        if here and not has_room(sum([self.held[name].nbytes for name in here]), device):
            for name in here:
                self.held[name] = (in_file if device.type == "cpu" else Tensor.cpu)(self.held[name])
            self._away.update(here)

    def add(self, factor: float) -> None:
        _accumulate(self.piece, self.latest, factor)
        self.latest = {}

    def absorb(self, unit: float) -> None:
        self.unit = self.unit or unit
        for name in list(self.piece):  # each is freed before the next comes back
            term = self.piece.pop(name)
            if name in self._away:
                self._away.remove(name)
                self.held[name] = self.held[name].to(term.device, copy=True)
            _accumulate(self.held, {name: term}, unit / self.unit)

    def discard(self) -> None:
        self.piece = {}

    def reset(self) -> None:
        self.held, self.unit, self._away = {}, 0.0, set()


def collect(share: ParameterShare, mail: Mail) -> Named:
    """Take the gradients that a runner has left. All holders of one end with the same bits."""
    gradients = {}
    for name, tensor in share.tensors.items():
        gradient, tensor.grad = tensor.grad, None
        if gradient is not None and name in share.indices:
            if gradient.is_sparse:
                raise UsageError(f"{name} has a sparse gradient, and parallel= needs dense ones.")
            gradients[name] = gradient.detach()
    # Two holders swap. More take turns to sum a parameter for the others.
    summers: dict[str, tuple[int, ...]] = {}
    for name, number in share.indices.items():
        holding = share.holdings[name]
        members = holding.members
        if name in share.tensors and members[1:] and holding.dim is None and not holding.mirrored:
            summers[name] = members if len(members) == 2 else (members[number % len(members)],)
    if summers:
        _sum(gradients, summers, share, mail)
    return gradients


def _sum(
    gradients: Named, summers: Mapping[str, tuple[int, ...]], share: ParameterShare, mail: Mail
) -> None:
    me, holders = mail.position, {name: share.holdings[name].members for name in summers}
    group = sorted({member for members in holders.values() for member in members})
    for member in group:
        terms = {n: gradients[n] for n in summers if member in summers[n] and n in gradients}
        mail.post(member, "terms", terms)
    totals: Named = {}
    for member in group:
        for name, term in mail.take(member, "terms").items():
            if name not in totals:
                totals[name] = torch.zeros_like(share.tensors[name])
            totals[name].add_(term.to(totals[name].device))
    gradients.update(totals)
    others = sorted({m for members in holders.values() if members[2:] for m in members} - {me})
    for member in others:
        mail.post(member, "sums", {n: totals[n] for n in totals if _owed(holders[n], member)})
    for member in others:
        for name, total in mail.take(member, "sums").items():
            gradients[name] = torch.empty_like(share.tensors[name]).copy_(total)
    mail.drain()


def _owed(holders: tuple[int, ...], member: int) -> bool:
    return len(holders) > 2 and member in holders


def _accumulate(totals: Named, terms: Named, factor: float) -> None:
    for name, term in terms.items():
        if name in totals:
            totals[name].add_(term, alpha=factor)
        else:
            totals[name] = term if factor == 1 else term * factor
