"""The route through parameter servers. Every server gets the same messages in the same order.

Whatever servers report counts once all the live ones have, and then once for each shard. So any
replica of a shard has all that the log refers to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.coordinator.messages import (
    Contribution,
    Fold,
    Gone,
    Grant,
    Measure,
    Message,
    Norm,
    Peek,
    Release,
    Ruling,
    Term,
)
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.routes.base import Route
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.team import Team


@dataclass
class _Roll:
    """The reports on one thing so far."""

    missing: set[int]  # servers
    reports: dict[int, Any]  # by shard


class ServerRoute(Route):
    durable = True

    def __init__(
        self,
        team: Team,
        out: Outbox,
        server_set: ServerSet,
        judge: Callable[[list[float]], list[float] | None],
    ) -> None:
        """`judge` takes the sum of the shards' measures, and gives a ruling if one is awaited."""
        super().__init__(team, out)
        self._server_set = server_set
        self._judge = judge
        self._rolls: dict[tuple[str, int], _Roll] = {}  # by kind, and worker or version

    def receive(self, sender: int, message: Message) -> Contribution | None:
        if isinstance(message, Contribution) and message.worker in self._team.live:
            if sender >= 0:  # an inner step, which comes straight from its worker
                return message
            return self._enter(("staged", message.worker), sender, message)
        if isinstance(message, Norm):
            self._enter(("norm", message.version), sender, message)
        elif isinstance(message, Measure):
            self._enter(("measure", message.version), sender, message)
        elif isinstance(message, Peek):
            self._broadcast(Peek(sender, self._team.members[sender].life))
        return None

    def fold(self, term: Term) -> None:
        self._broadcast(Fold(term))

    def grant(self, worker: int, grant: Grant, lag: float) -> None:
        self._broadcast(Release(worker, grant, lag, self._team.members[worker].life))

    def lose(self, worker: int) -> None:
        self._rolls.pop(("staged", worker), None)
        self._broadcast(Gone(worker, ""))
        self._server_set.lose_worker(worker)

    def lose_server(self, server: int) -> list[Contribution]:
        whole = []
        for key, roll in list(self._rolls.items()):
            roll.missing.discard(server)
            if not roll.missing and (contribution := self._conclude(key)):
                whole.append(contribution)
        return whole

    def _enter(self, key: tuple[str, int], server: int, report: Message) -> Contribution | None:
        server_set = self._server_set
        if (roll := self._rolls.get(key)) is None:
            roll = self._rolls[key] = _Roll(set(server_set.live), {})
        roll.missing.discard(server)
        shard = server_set.server_infos[server].shard
        if shard not in roll.reports or server in server_set.seniors:
            roll.reports[shard] = report
        return None if roll.missing else self._conclude(key)

    def _conclude(self, key: tuple[str, int]) -> Contribution | None:
        reports = self._rolls.pop(key).reports
        first, *others = parts = [reports[shard] for shard in sorted(reports)]
        if isinstance(first, Contribution):
            for other in others:
                first.present += other.present
                first.sent += other.sent
                first.received += other.received
            return first
        if isinstance(first, Norm):
            self._broadcast(Norm(first.version, sum(part.squared for part in parts)))
        else:
            columns = zip(*[part.values for part in parts], strict=True)
            if (ruling := self._judge([*map(sum, columns)])) is not None:
                self._broadcast(Ruling(first.version, ruling))
        return None

    def _broadcast(self, message: Message) -> None:
        for server in self._server_set.live:
            self._out.send(server, message)
