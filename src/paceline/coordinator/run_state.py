"""What the coordinator keeps from one pass to the next, and how it begins."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.coordinator.agreement import Draws
from paceline.coordinator.barrier import require_alike
from paceline.coordinator.grace import Grace
from paceline.coordinator.ledger import Ledger
from paceline.coordinator.link_costs import LinkCosts
from paceline.coordinator.link_log import LinkLog
from paceline.coordinator.log import Log, Staged
from paceline.coordinator.loss_scale import LossScale
from paceline.coordinator.messages import Hello, Plan, server_address
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.pauses import Cursor
from paceline.coordinator.policy import STRATEGIES, Policy
from paceline.coordinator.routes.allreduce import AllreduceRoute, OuterRoute
from paceline.coordinator.routes.base import Route
from paceline.coordinator.routes.gossip import GossipRoute
from paceline.coordinator.routes.server import ServerRoute
from paceline.coordinator.routes.shared import SharedRoute
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.status import Timesheet
from paceline.coordinator.tally import Tally
from paceline.coordinator.team import Team


@dataclass
class RunState:
    team: Team
    policy: Policy
    log: Log
    route: Route
    loss_scale: LossScale | None
    out: Outbox
    pause_control: PauseControl
    founder: Hello
    spec: str  # of the strategy
    link_costs: LinkCosts
    grace: Grace
    contributions: int = 0  # committed
    staleness: int = 0  # summed over those
    largest_staleness: int = 0
    lag: float = 0.0  # the mean staleness of about the last contribution of each worker
    too_stale: int = 0  # contributions that were thrown away
    window_length: int = 3  # the fewest rounds that workers are to have in hand
    window_lag: int = 0  # as in `Stepped`
    timesheet: Timesheet = field(default_factory=Timesheet)
    link_log: LinkLog = field(default_factory=LinkLog)
    draws: Draws = field(default_factory=Draws)

    def count(self, staleness: int) -> None:
        """A contribution has been committed."""
        self.contributions += 1
        self.staleness += staleness
        self.largest_staleness = max(self.largest_staleness, staleness)
        self.lag += (staleness - self.lag) / len(self.team.live)

    def record_waste(self, staged: Staged, reason: str) -> None:
        if self.out.detailed:
            self.out.record("discarded", reason=reason, **staged.record(self.log.version))

    def cursor(self, plan: Plan, ledger: Ledger, tally: Tally) -> Cursor:
        return Cursor(
            version=self.log.version,
            steps=self.log.steps,
            place=plan.place,
            epoch=plan.epoch,
            batches=ledger.next_batch,
            taken=dict(ledger.taken),
            tally=tally.state(),
            strategy=self.founder.settings.strategy,
            policy=self.policy.state(),
            loss_scale=self.loss_scale.state() if self.loss_scale else None,
            limits=dict(self.team.limits.known),
        )

    def restore(self, cursor: Cursor) -> None:
        self.log.version, self.log.steps = cursor.version, cursor.steps
        if cursor.strategy == self.founder.settings.strategy:
            self.policy.restore(cursor.policy)
        if self.loss_scale and cursor.loss_scale:
            self.loss_scale.restore(cursor.loss_scale)

    def summary(self) -> str:
        """What became of the strategy's bounds."""
        facts = [self.policy.summary()]
        if self.largest_staleness:
            mean = self.staleness / self.contributions
            facts.append(
                f"staleness was {mean:.1f} on average, and {self.largest_staleness} at most"
            )
        if self.too_stale:
            facts.append(f"gradients that came too late to be used: {self.too_stale:,}")
        return "; ".join(filter(None, facts))


def found(
    hellos: Mapping[int, Hello],
    team: Team,
    server_set: ServerSet,
    pause_control: PauseControl,
    out: Outbox,
) -> RunState:
    require_alike({address: hello.traits for address, hello in hellos.items()})
    first = hellos[team.choose_first_main()]
    settings = first.settings
    strategy = STRATEGIES[settings.strategy](**settings.options)
    policy = strategy._policy()
    policy.balances |= strategy._balances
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
        machines=[machine_of(hellos.get(worker)) for worker in team.members],
        server_host=numbers[server.site.machine] if server else None,
    )
    log = Log(policy.averaged)
    costs, grace = pause_control.link_costs, Grace(team, out)
    return RunState(
        team, policy, log, route, scale, out, pause_control, first, str(strategy), costs, grace
    )


def machine_of(hello: Hello | None) -> str | None:
    """Its name, for people."""
    return hello.process[0] if hello and hello.process else None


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
    overlap = settings.options.get("overlap") is not False and not settings.parallel
    served = settings.options.get("via") == "server"
    return AllreduceRoute(team, out, sites, overlap, settings.codec is not None, served)
