"""Weights and optimizer state, between the lead's plain model and the group's shares.

All processes of a group call each function together.
"""

from collections.abc import Callable, Iterable

import torch

from paceline.parallel.base import LEAD
from paceline.parallel.exchange.share import ParameterShare, State
from paceline.parallel.mail import Mail

_AHEAD = 16 << 20  # bytes of the parameters whose state may be on its way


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
            parts = [mail.take(member, "weights") for member in share.speakers(name)]
            share.restore(name, share.joined(name, parts))
    mail.drain()


def scatter_state(share: ParameterShare, mail: Mail, state_of: Callable[[str], State]) -> None:
    """The lead asks for one parameter's at a time, and is never far ahead of the holders."""
    ahead = 0
    for name in share.owners:
        if mail.position == LEAD:
            state = state_of(name)
            for member in share.holdings[name].members:
                own = {key: share.part(name, value, member) for key, value in state.items()}
                mail.post(member, "state", own, "the optimizer's state")
        if name in share.tensors:
            share.set_state(name, mail.take(LEAD, "state"))
        if (ahead := ahead + share.wholes[name].nbytes) >= _AHEAD:
            ahead = 0
            report_to_lead(mail, "state taken")
    mail.drain()


def report_to_lead(mail: Mail, label: str) -> None:
    """The lead waits until all have come so far."""
    mail.post(LEAD, label, None)
    for member in range(mail.size) if mail.position == LEAD else ():
        mail.take(member, label)
