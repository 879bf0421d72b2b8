"""The options and rules that several strategies share."""

import math
from dataclasses import dataclass
from typing import Literal

from paceline.coordinator import spec
from paceline.coordinator.ledger import LocalLedger
from paceline.coordinator.messages import ExchangeName, Span
from paceline.coordinator.policy import Scene, Strategy
from paceline.errors import UsageError

Via = Literal["allreduce", "server"]
Algorithm = Literal["ring", "halving-doubling", "butterfly", "binary-blocks"]

_LARGEST_SCALE = 3.0  # with 8 workers, 4.5 was already worse, and 8 far worse than 1
_WARM_UP = 32  # committed batches for each one in the mean


@dataclass(frozen=True, kw_only=True)
class Balanced(Strategy):
    """A strategy that can do without any of its workers.

    Args:
        balance: whether a machine whose link costs more than its work brings is set aside.
    """

    balance: bool = True

    @property
    def _balances(self) -> bool:
        return self.balance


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
