"""Which route a run has."""

from collections.abc import Mapping

from paceline.coordinator.messages import Hello
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.routes.allreduce import AllreduceRoute
from paceline.coordinator.routes.base import Route
from paceline.coordinator.routes.gossip import GossipRoute
from paceline.coordinator.routes.server import ServerRoute
from paceline.coordinator.routes.shared import SharedRoute
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.team import Team
from paceline.strategies.base import Policy


def route_for(
    team: Team,
    server_set: ServerSet,
    out: Outbox,
    hellos: Mapping[int, Hello],
    policy: Policy,
    strategy: str,
) -> Route:
    settings = hellos[team.elect()].settings
    if server_set.shards:  # whatever the exchange, if it is simulated
        return ServerRoute(team, out, server_set, policy.measured)
    if settings.exchange == "local":
        return Route(team, out)
    if settings.exchange == "gossip":
        return GossipRoute(team, out)
    sites = {worker: hellos[worker].site for worker in team.live}
    if settings.exchange == "shared":
        return SharedRoute(team, out, sites, strategy)
    overlap = settings.options["overlap"] is not False and not settings.parallel
    return AllreduceRoute(team, out, sites, overlap, coded=settings.codec is not None)
