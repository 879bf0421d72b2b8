"""A snapshot of a run, for people to look at. Totals only: a viewer derives rates from two."""

from msgspec import Struct, field

from paceline.coordinator.messages import ExchangeName


class WorkerStatus(Struct, array_like=True):
    rank: int
    samples: int
    busy: float
    waited: float
    main: bool
    benched: bool
    lost: str | None
    process: tuple[str, int] | None = None  # the name of its machine, and its id there


class Times(Struct, array_like=True):
    """Seconds of all workers together."""

    compute: float = 0.0  # the script's pieces, and the optimizer where workers step it
    stalled: float = 0.0  # the processes of a split model, on one another
    exchange: float = 0.0  # links, copies, servers and the coordinator
    codec: float = 0.0
    waiting: float = 0.0  # for workers that hold a lease
    aside: float = 0.0  # the script's code between two pieces
    outside: float = 0.0  # between passes, and in pauses


class Status(Struct, array_like=True):
    time: float
    strategy: str
    workers: list[WorkerStatus]
    epoch: int | None = None
    last_epoch: int | None = None
    fraction: float | None = None  # of this epoch
    steps: int = 0
    k: int | None = None
    staleness: int = 0
    contributions: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    evaluation: dict[str, float] = field(default_factory=dict)
    waiting: str | None = None
    codec: str = ""
    parallel: str = ""
    exchange: ExchangeName = "local"
    linked: bool = False  # there are several hosts, or links that stand for that
    times: Times = field(default_factory=Times)
    first_epoch: int = 0


class Outcome(Struct, array_like=True):
    """How the run ended: `failure` is None if training finished."""

    failure: str | None
    recoverable: bool = False  # state was lost, and a checkpoint would bring it back
