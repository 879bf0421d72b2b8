"""A snapshot of a run, for people to look at. Totals only: a viewer derives rates from two."""

from msgspec import Struct, field

from paceline.coordinator.exchange_time import Wire
from paceline.coordinator.limits import Limit
from paceline.coordinator.messages import Contribution, ExchangeName


class WorkerStatus(Struct, array_like=True):
    rank: int
    samples: int
    busy: float
    waited: float
    main: bool
    benched: bool
    lost: str | None
    process: tuple[str, int] | None = None  # the name of its machine, and its id there
    tokens: int = 0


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
    lr: float | None = None
    wire: Wire = field(default_factory=Wire)  # as far as the workers have measured it
    size: int = 0  # this and the next are as in `Settings`
    only_sync: bool = False


class Outcome(Struct, array_like=True):
    """How the run ended: `failure` is None if training finished."""

    failure: str | None
    recoverable: bool = False  # state was lost, and a checkpoint would bring it back
    limits: dict[int, Limit] = {}  # for the next attempt
    memory_short: bool = False  # that attempt has lower ones, and so is not in vain


class Timesheet:
    """Where the workers' time goes, from the first update on. What comes before is start-up.

    Each worker is on a lease, waits for those who are, or is outside the steps of a pass.
    Workers say what they did on their leases. The rest of a lease went to the exchange, as does
    the time in a pass when nobody has one.
    """

    def __init__(self) -> None:
        self.times = Times()
        self._began: float | None = None
        self._since = 0.0
        self._active = self._waiting = self._outside = 0  # workers

    def enter(self, now: float, workers: int, leases: int | None) -> None:
        """From now on. `leases` is None outside a pass, and in a pause."""
        if self._began is None:
            self._began = now
        times, seconds, self._since = self.times, now - self._since, now
        times.exchange += seconds * self._active
        times.waiting += seconds * self._waiting
        times.outside += seconds * self._outside
        self._outside = workers if leases is None else 0
        self._active = 0 if leases is None else min(leases, workers) or workers
        self._waiting = workers - self._active - self._outside

    def made(self, contributions: list[Contribution], workers: int) -> None:
        """In a window's round, each worker has waited for the slowest."""
        busy = [contribution.busy for contribution in contributions]
        waited = max(busy) * workers - sum(busy)
        self.times.waiting += waited
        self.times.exchange -= waited

    def report(self, made: Contribution, now: float) -> None:
        if self._began is None:
            return
        times, total = self.times, made.busy + made.computing + made.coding + made.aside
        part = min(1.0, (now - self._began) / total) if total > 0 else 0.0  # if it began before
        times.compute += part * (made.busy + made.computing - made.stalled)
        times.codec += part * made.coding
        times.aside += part * made.aside
        times.stalled += part * made.stalled
        times.exchange -= part * total
