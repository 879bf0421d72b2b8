"""A process that holds a share of the model for its group's lead, and runs no loop."""

import os
from collections.abc import Callable

from paceline.coordinator.messages import Raised
from paceline.errors import RunFailed, UsageError, headline
from paceline.net.loop import background
from paceline.parallel.base import LEAD
from paceline.parallel.exchange.member import GroupMember
from paceline.parallel.exchange.ties import Ties

_LAST_WAIT = 5.0  # seconds


def follow(member: GroupMember, ties: Ties, on_work: Callable[[], None]) -> None:
    """Returns when the lead has left the run in good order."""
    mail = ties.mail
    ties.lose = _exit_soon
    try:
        while orders := mail.take(LEAD, "orders"):
            on_work()
            for order in orders:
                member.obey(*order)
            del orders, order
    except Exception as error:
        if isinstance(error, RunFailed):
            raise
        if mail.failure or ties.ended.is_set():  # torch may have wrapped the error
            raise RunFailed(f"the worker's group has broken up: {error}") from None
        text = headline(error)
        ties.links[LEAD].send(Raised(text, isinstance(error, UsageError), None))
        ties.lose = lambda reason: None
        ties.ended.wait(_LAST_WAIT)  # the coordinator should hear the cause before the consequence
        raise
    finally:
        ties.ended.set()
        mail.close()
        ties.close()


def _exit_soon(reason: str) -> None:
    """A follower that is computing would not notice that its lead has gone."""
    background().later(_LAST_WAIT, lambda: os._exit(1))
