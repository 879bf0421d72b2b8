"""The run state of a run, opened from what its first processes have said of themselves."""

from collections.abc import Mapping

from paceline.coordinator.barrier import require_alike
from paceline.coordinator.log import Log
from paceline.coordinator.loss_scale import LossScale
from paceline.coordinator.messages import Hello, server_address
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.routes.choice import route_for
from paceline.coordinator.run_state import RunState
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.team import Team
from paceline.strategies import STRATEGIES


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
