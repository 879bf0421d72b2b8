"""The books of a run, opened from what its first processes have said of themselves."""

from collections.abc import Mapping

from paceline.coordinator.books import Books
from paceline.coordinator.fleet import Fleet
from paceline.coordinator.interludes import Interludes
from paceline.coordinator.log import Log
from paceline.coordinator.loss_scale import LossScale
from paceline.coordinator.meeting import require_alike
from paceline.coordinator.messages import Hello, server_address
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.routes.choice import route_for
from paceline.coordinator.team import Team
from paceline.strategies import STRATEGIES


def found(
    hellos: Mapping[int, Hello], team: Team, fleet: Fleet, interludes: Interludes, out: Outbox
) -> Books:
    require_alike({address: hello.traits for address, hello in hellos.items()})
    first = hellos[team.elect()]
    settings = first.settings
    strategy = STRATEGIES[settings.strategy](**settings.options)
    policy = strategy._policy()
    scale = LossScale(settings.scaler) if settings.scaler else None
    fleet.seat()
    route = route_for(team, fleet, out, hellos, policy, str(strategy))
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
        servers=fleet.shards,
        replicas=fleet.replicas,
        hosts=[numbers[hellos[w].site.machine] if w in hellos else None for w in team.members],
        server_host=numbers[server.site.machine] if server else None,
    )
    log = Log(policy.averaged)
    return Books(team, policy, log, route, scale, out, interludes, first, str(strategy))
