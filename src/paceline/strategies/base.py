"""What a strategy and its policy must provide."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from paceline.coordinator import spec
from paceline.coordinator.ledger import Lease, Ledger, LocalLedger
from paceline.coordinator.link_costs import LinkCosts
from paceline.coordinator.log import Log
from paceline.coordinator.messages import Contribution, ExchangeName, Grant, RateScale, Span
from paceline.coordinator.team import Team
from paceline.errors import UsageError

Via = Literal["allreduce", "server"]
Algorithm = Literal["ring", "halving-doubling", "butterfly", "binary-blocks"]

_LARGEST_SCALE = 3.0  # with 8 workers, 4.5 was already worse, and 8 far worse than 1
_WARM_UP = 32  # committed batches for each one in the mean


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


@dataclass(frozen=True, kw_only=True)
class Balanced(Strategy):
    """A strategy that can do without any of its workers.

    Args:
        balance: whether a machine whose link costs more than its work brings is set aside.
    """

    balance: bool = True


@dataclass(frozen=True, kw_only=True)
class Rescaled(Balanced):
    """A strategy that does not learn well at the rate that suits one process."""

    _advisable = False

    lr_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr_scale is not None and not 0 < self.lr_scale < math.inf:
            raise UsageError(
                f"{self.name}:lr_scale is {self.lr_scale}, but must be finite and above 0. "
                "For the script's own rate, use 1."
            )


@dataclass(frozen=True, kw_only=True)
class Relaxed(Balanced):
    """A strategy that admits stale gradients.

    Args:
        max_staleness: a staler gradient is thrown away, and its batch is computed again. By
            default none is.
        look_ahead: workers compute on the weights that momentum will have reached by the time
            their gradients are applied. Not under hogwild.
    """

    max_staleness: int | None = None
    look_ahead: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, max_staleness=0)

    @property
    def _looks_ahead(self) -> bool:
        return self.look_ahead


def exchanges_for(
    via: Via | None, algorithm: Algorithm | None, default: tuple[ExchangeName, ...]
) -> tuple[ExchangeName, ...]:
    """For a strategy that has those two options."""
    if algorithm and via == "server":
        raise UsageError("algorithm= chooses an allreduce. Leave it out, or via=server.")
    return (via or "allreduce",) if via or algorithm else default


def scale_for_a_mean(batches: int, scene: Scene) -> float:
    """A mean over so many batches takes that many times fewer steps, each with less noise.

    So it needs a higher rate, as a larger batch would. A script with local data was written for
    such a batch already. The warm-up follows the committed batches, so that all workers of a round
    have one rate, and a resumed run goes on with it.
    """
    if isinstance(scene.ledger, LocalLedger) or batches <= 1:
        return 1.0
    warmed = min(1.0, scene.log.steps / (_WARM_UP * batches))
    return 1 + (min(math.sqrt(batches), _LARGEST_SCALE) - 1) * warmed


def next_whole_batch(worker: int, scene: Scene, stop: float = math.inf) -> Span | None:
    """Hand out the batches before `stop` in order, keeping `scene.prefetch` more reserved."""
    ledger = scene.ledger
    span = (
        ledger.reclaim(worker, alone=len(scene.team.live) == 1)
        or ledger.claim(worker)
        or (ledger.next_batch < stop and ledger.draw(worker))
        or ledger.steal()
    )
    if scene.prefetch:
        for _ in range(scene.prefetch - len(ledger.reservations(worker))):
            if ledger.next_batch < stop and (later := ledger.draw(worker)):
                ledger.reserve(worker, later)
    return span
