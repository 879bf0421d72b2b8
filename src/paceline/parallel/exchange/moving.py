"""Weights and optimizer state, between the lead's plain model and the group's shares.

All processes of a group call each function together.
"""

from collections.abc import Iterable
from typing import Any

import torch

from paceline.parallel.base import LEAD
from paceline.parallel.exchange.share import ParameterShare, State
from paceline.parallel.mail import Mail
from paceline.state.optimizers import Optimizers


@torch.no_grad()
def scatter_weights(share: ParameterShare, mail: Mail, names: Iterable[str]) -> None:
    for name in names:
        for member in share.holdings[name].members if mail.position == LEAD else ():
            mail.post(member, "weights", share.part(name, share.wholes[name], member))
        if (
            name in share.tensors
            and (value := mail.take(LEAD, "weights")) is not share.tensors[name]
        ):
            share.tensors[name].copy_(value)
    mail.drain()


def gather_weights(share: ParameterShare, mail: Mail) -> None:
    for name, holding in share.holdings.items():
        if holding.dim is None and holding.members[0] == LEAD:
            continue
        if name in share.tensors and share.speaks_for(name):
            mail.post(LEAD, "weights", share.tensors[name].detach())
        if mail.position == LEAD:
            share.restore(name, _joined(share, name, _parts(share, mail, name, "weights")))
    mail.drain()


def scatter_state(share: ParameterShare, mail: Mail, optimizers: Optimizers) -> None:
    """The lead's optimizers give theirs up, a parameter at a time."""
    for name, owner in share.owners.items():
        if mail.position == LEAD:
            state = optimizers.members[owner].state.pop(share.wholes[name], {})
            for member in share.holdings[name].members:
                own = {key: share.part(name, value, member) for key, value in state.items()}
                mail.post(member, "state", own, "the optimizer's state")
        if name in share.tensors:
            share.set_state(name, mail.take(LEAD, "state"))
    mail.drain()


def gather_state(share: ParameterShare, mail: Mail, optimizers: Optimizers) -> None:
    """What others hold arrives in the CPU's memory, since it may not fit on the device."""
    for name, owner in share.owners.items():
        if name in share.tensors and share.speaks_for(name):
            mail.post(LEAD, "state", share.state_of(name), "the optimizer's state")
        if mail.position == LEAD:
            parts: list[State] = _parts(share, mail, name, "state")
            if state := {key: _joined(share, name, [p[key] for p in parts]) for key in parts[0]}:
                optimizers.members[owner].state[share.wholes[name]] = state
    mail.drain()


def _parts(share: ParameterShare, mail: Mail, name: str, label: str) -> list[Any]:
    holding = share.holdings[name]
    senders = holding.members[:1] if holding.dim is None else holding.members
    return [mail.take(member, label) for member in senders]


def _joined(share: ParameterShare, name: str, parts: list[Any]) -> Any:
    dim = share.holdings[name].dim
    if dim is None or not share.shaped(name, parts[0]):
        return parts[0]
    return torch.cat([part.cpu() for part in parts], dim)
