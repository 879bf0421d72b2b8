"""What a strategy and its policy must provide."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from paceline.coordinator import spec
from paceline.coordinator.ledger import Lease, Ledger
from paceline.coordinator.link_costs import LinkCosts
from paceline.coordinator.log import Log
from paceline.coordinator.messages import Contribution, ExchangeName, Grant, RateScale, Span
from paceline.coordinator.team import Team


@dataclass
class Scene:
    """What a policy may look at. It changes nothing here but the ledger's queue."""

    team: Team
    ledger: Ledger
    log: Log
    prefetch: int
    epoch_ends: list[int]
    kept: Mapping[int, Sized]  # by worker, the batches that it has answered and is yet to push
    link_costs: LinkCosts
    spmd: bool = False  # every worker runs the loop's body in every round
    least_rows: int = 0  # as in `Plan`
    # As in `Grant`:
    main: int | None = None
    must_meet: bool = False


class Policy(ABC):
    """Decides when to update, and who may go on with what. It lives as long as the run."""

    averaged = True
    """Whether an update takes the weighted mean of its contributions, or their sum."""

    lockstep = False
    """Whether a buffer is a round, which is committed whole or not at all."""

    balances = False
    """Whether a machine that slows the run may be set aside."""

    drops_late = False
    """Whether, if it `balances`, the others go on without a worker that is late."""

    cuts = False
    """Whether it cuts each batch among the workers."""

    duplicates = False
    """Whether it may lend a span that is out with another worker."""

    flush_fetches = False
    """Whether weights come with a lease of no data."""

    own_steps = False
    """Whether the optimizer steps for each batch, on its worker, and not for each update."""

    max_staleness: int | None = None
    """A staler contribution is thrown away, and its samples are queued again."""

    @abstractmethod
    def offer(self, worker: int, scene: Scene) -> Span | None:
        """Take an idle worker's next span from the ledger, or return None to make it wait."""

    @abstractmethod
    def due(self, scene: Scene) -> bool:
        """Whether to commit the buffer, which is not empty.

        A buffer that nothing more can join is committed whatever the answer, so no policy can
        deadlock by asking for too much.
        """

    @abstractmethod
    def threshold(self, scene: Scene) -> int:
        """K: how many contributions an update takes at present."""

    def ahead(self, worker: int, scene: Scene) -> list[Span]:
        """The spans that the worker is likely to get next."""
        return scene.ledger.reservations(worker)

    def plan(self, batch: int, scene: Scene) -> dict[int, Span]:
        """Each worker's one span in the round that begins at `batch`, if that can be told ahead."""
        return {}

    def benched(self) -> set[int]:
        """Workers that are given nothing because they would slow the others."""
        return set()

    def terms(self, worker: int) -> tuple[bool, bool]:
        """For the span just offered: whether weights come with it, and its gradient is kept."""
        return True, False

    def brief(self, grant: Grant, scene: Scene) -> None:  # noqa: B027
        """Add to a grant what the worker's half of the update rule must know."""

    def factor(self, contribution: Contribution, staleness: int) -> float:
        """Multiplies the gradient of a contribution that is about to join the buffer."""
        return 1.0

    def lr_scale(self, scene: Scene) -> RateScale | None:
        """For the update that is about to be committed. None leaves the script's rate as it is."""
        return None

    def wakes(self) -> bool:
        """Whether the last update may have freed a worker that was waiting."""
        return True

    def opened(self, scene: Scene) -> None:  # noqa: B027
        """A pass begins, or goes on after a pause."""

    def regrouped(self, scene: Scene) -> None:  # noqa: B027
        """A worker has joined, been lost, or come to the end of its local data."""

    def contributed(self, lease: Lease, contribution: Contribution) -> None:  # noqa: B027
        """A finite contribution has joined the buffer."""

    def updated(self) -> None:  # noqa: B027
        """The buffer has been committed."""

    def peer(self, worker: int, scene: Scene) -> int | None:
        """Whom the worker behind the update that is being committed is to average with."""
        return None

    def wants_measure(self) -> bool:
        """Whether the servers are to report after the update that is about to be committed."""
        return False

    def measured(self, values: list[float]) -> list[float] | None:
        """Take what the servers' update rule has measured. Return a ruling if it awaits one."""
        return None

    def state(self) -> dict[str, Any]:
        """What it has learnt, for a checkpoint. It is asked with no work under way."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from the `state` of the same strategy, which may have had other options."""

    def notes(self) -> dict[str, float]:
        """Further fields for the event of the update that has just been committed."""
        return {}

    def summary(self) -> str | None:
        """What the user should read when the run ends."""
        return None


@dataclass(frozen=True)
class Strategy(ABC):
    """The options of one strategy. `str()` gives its spec string."""

    name: ClassVar[str]
    use: ClassVar[str]
    """When to choose it."""

    _needs_server: ClassVar[bool] = False
    """Whether even a lone worker's update is more than a step of its own optimizer."""

    _lockstep: ClassVar[bool] = False
    """Whether its policy is `lockstep`, for those who have no policy at hand."""

    _probes: ClassVar[bool] = False
    """Whether each contribution carries inner products, and is weighed on arrival for good."""

    _steps_locally: ClassVar[bool] = False
    """Whether a worker steps its own copy of the weights between fetches."""

    _own_optimizer: ClassVar[bool] = False
    """Whether it does so with the script's optimizer, whose state then never leaves it."""

    _advisable: ClassVar[bool] = True
    """Whether it learns about as well as `sync` at its defaults. The planner advises no other."""

    def __post_init__(self) -> None:
        spec.check_fields(self.name, self)
        self._exchanges()  # which refuses options that contradict each other

    def __str__(self) -> str:
        return spec.render(self.name, self)

    @property
    def _cuts(self) -> bool:
        """Whether its policy `cuts`."""
        return False

    @property
    def _balances(self) -> bool:
        """Whether its policy `balances`, even if the policy does not say so itself."""
        return False

    @property
    def _looks_ahead(self) -> bool:
        return False

    @property
    def _deviates(self) -> bool:
        """Whether workers compute on other weights than the committed ones."""
        return self._looks_ahead or self._steps_locally

    def _options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _resolved(self, learning_rate: float | None) -> Self:
        """The same strategy as plain data, with defaults that depend on the script filled in."""
        return self

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        """Those that it can run on, the best first."""
        return ("server",)

    @abstractmethod
    def _policy(self) -> Policy: ...


STRATEGIES: dict[str, type[Strategy]] = {}
"""By name. `paceline.strategies` enters the built-in ones, and a script may add its own."""
