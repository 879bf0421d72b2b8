"""What the coordinator keeps from one pass to the next."""

from dataclasses import dataclass, field

from paceline.coordinator.agreement import Draws
from paceline.coordinator.ledger import Ledger
from paceline.coordinator.link_costs import LinkCosts
from paceline.coordinator.log import Log
from paceline.coordinator.loss_scale import LossScale
from paceline.coordinator.messages import Hello, Plan
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pause_control import PauseControl
from paceline.coordinator.pauses import Cursor
from paceline.coordinator.routes.base import Route
from paceline.coordinator.tally import Tally
from paceline.coordinator.team import Team
from paceline.coordinator.timesheet import Timesheet
from paceline.strategies.base import Policy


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
    contributions: int = 0  # committed
    staleness: int = 0  # summed over those
    largest_staleness: int = 0
    lag: float = 0.0  # the mean staleness of about the last contribution of each worker
    too_stale: int = 0  # contributions that were thrown away
    window_length: int = 3  # the fewest rounds that workers are to have in hand
    timesheet: Timesheet = field(default_factory=Timesheet)
    draws: Draws = field(default_factory=Draws)

    def count(self, staleness: int) -> None:
        """A contribution has been committed."""
        self.contributions += 1
        self.staleness += staleness
        self.largest_staleness = max(self.largest_staleness, staleness)
        self.lag += (staleness - self.lag) / len(self.team.live)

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
