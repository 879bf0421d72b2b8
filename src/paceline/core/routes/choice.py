"""Which route a run has."""

from collections.abc import Mapping

from paceline.core.fleet import Fleet
from paceline.core.messages import Hello
from paceline.core.outbox import Outbox
from paceline.core.policies.base import Policy
from paceline.core.routes.allreduce import AllreduceRoute
from paceline.core.routes.base import Route
from paceline.core.routes.gossip import GossipRoute
from paceline.core.routes.server import ServerRoute
from paceline.core.routes.shared import SharedRoute
from paceline.core.team import Team


def route_for(
    team: Team,
    fleet: Fleet,
    out: Outbox,
    hellos: Mapping[int, Hello],
    policy: Policy,
    strategy: str,
) -> Route:
    settings = hellos[team.elect()].settings
    if fleet.shards:  # whatever the exchange, if it is simulated
        return ServerRoute(team, out, fleet, policy.measured)
    if settings.exchange == "local":
        return Route(team, out)
    if settings.exchange == "gossip":
        return GossipRoute(team, out)
    sites = {worker: hellos[worker].site for worker in team.live}
    if settings.exchange == "shared":
        return SharedRoute(team, out, sites, strategy)
    overlap = settings.options["overlap"] is not False and not settings.parallel
    return AllreduceRoute(team, out, sites, overlap, coded=settings.codec is not None)
