"""The run state of a run, opened from what its first processes have said of themselves."""

from collections.abc import Mapping

from paceline.coordinator.barrier import require_alike
from paceline.coordinator.log import Log
from paceline.coordinator.loss_scale import LossScale
from paceline.coordinator.messages import Hello, server_address
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.routes.allreduce import AllreduceRoute
from paceline.coordinator.routes.base import Route
from paceline.coordinator.routes.gossip import GossipRoute
from paceline.coordinator.routes.outer import OuterRoute
from paceline.coordinator.routes.server import ServerRoute
from paceline.coordinator.routes.shared import SharedRoute
from paceline.coordinator.run_state import RunState
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.team import Team
from paceline.strategies import STRATEGIES
from paceline.strategies.base import Balanced, Policy


def found(
    hellos: Mapping[int, Hello],
    team: Team,
    server_set: ServerSet,
    pause_control: PauseControl,
    out: Outbox,
) -> RunState:
    require_alike({address: hello.traits for address, hello in hellos.items()})
    first = hellos[team.elect()]
    settings = first.settings
    strategy = STRATEGIES[settings.strategy](**settings.options)
    policy = strategy._policy()
    policy.balances |= isinstance(strategy, Balanced) and strategy.balance
    scale = LossScale(settings.scaler) if settings.scaler else None
    server_set.server_info()
    route = route_for(team, server_set, out, hellos, policy, str(strategy))
    machines = dict.fromkeys(hello.site.machine for hello in hellos.values())
    numbers = {machine: number for number, machine in enumerate(machines)}
    server = hellos.get(server_address(0))
    out.record(
        "start",
        strategy=str(strategy),
        options=settings.options,
        exchange=settings.exchange,
        codec=settings.codec,
        parallel=settings.parallel,
        clip_norm=settings.clip_norm,
        workers=len(team.members),
        servers=server_set.shards,
        replicas=server_set.replicas,
        hosts=[numbers[hellos[w].site.machine] if w in hellos else None for w in team.members],
        server_host=numbers[server.site.machine] if server else None,
    )
    log = Log(policy.averaged)
    costs = pause_control.link_costs
    return RunState(
        team, policy, log, route, scale, out, pause_control, first, str(strategy), costs
    )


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
    if policy.own_steps:
        return OuterRoute(team, out, sites, overlap=False, coded=settings.codec is not None)
    overlap = settings.options["overlap"] is not False and not settings.parallel
    return AllreduceRoute(team, out, sites, overlap, coded=settings.codec is not None)
