"""Run folders, read into arrays. Reports, comparisons and benchmarks all start from here.

Every time is in seconds since training began: the first `pass` event, or `start` in an older log.
A number that the log lacks, or that was not finite, is NaN.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.coordinator.link_costs import SET_ASIDE
from paceline.errors import UsageError
from paceline.parallel.splits import as_split
from paceline.report import events as e

Array = NDArray[np.float64]
Label = Literal["live", "paced", "simulated"]

TRAINING_LOSS = "training loss"  # its name among the metrics


class Curve(NamedTuple):
    """A metric's values in order, with the time and the samples committed at each."""

    time: Array
    samples: Array
    values: Array


class Updates(NamedTuple):
    """One entry for each update. `samples` counts all that were committed up to it."""

    time: Array
    steps: Array
    samples: Array
    k: Array
    lr: Array


class Work(NamedTuple):
    """One entry for each contribution. `time` is when it was committed, or discarded."""

    update: NDArray[np.int64]  # an index into `Updates`; -1 for discarded work
    worker: NDArray[np.int64]
    time: Array
    samples: Array
    staleness: Array
    granted: Array
    fetching: Array
    busy: Array
    arrived: Array
    sent: Array
    received: Array
    tokens: Array


class Change(NamedTuple):
    """A worker has joined the run, or left it."""

    time: float
    worker: int
    kind: Literal["joined", "lost", "set aside"]
    reason: str = ""


@dataclass(frozen=True, eq=False)
class RunRecord:
    """A run that has neither `finished` nor a `failure` is still going, or was killed outright."""

    path: Path
    settings: dict[str, Any]
    strategy: str | None  # as the run resolved it, even if the script chose it
    exchange: str | None
    parallel: str | None
    codec: str | None
    hosts: tuple[int | None, ...]  # of the founders, as numbers
    server_host: int | None
    machines: dict[int, list[str]]  # by worker, the names of all that it has run on
    finished: bool
    failure: str | None
    evaluations: dict[str, Curve]  # what `evaluate=` returned
    training_loss: Curve  # each update's weighted mean
    updates: Updates
    committed: Work
    discarded: Work
    changes: list[Change]
    stages: list[e.StagesEvent]  # a few steps of a split model
    links: list[e.LinkEvent]

    @property
    def label(self) -> Label:
        if self.settings.get("simulated"):
            return "simulated"
        return "paced" if self.settings.get("cluster") else "live"

    @property
    def seed(self) -> int | None:
        return self.settings.get("seed")

    @property
    def limit(self) -> float | None:
        """The seconds that the run was allowed, if it was limited."""
        return self.settings.get("duration")

    @property
    def duration(self) -> float:
        """Seconds until the last update."""
        return float(self.updates.time[-1]) if self.updates.time.size else 0.0

    @property
    def samples(self) -> int:
        return int(self.committed.samples.sum())

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.duration if self.duration > 0 else math.nan

    @property
    def tokens_per_second(self) -> float:
        tokens = float(self.committed.tokens.sum())
        return tokens / self.duration if tokens and self.duration > 0 else math.nan

    @property
    def mean_staleness(self) -> float:
        """Over committed contributions."""
        staleness = self.committed.staleness
        return float(staleness.mean()) if staleness.size else math.nan

    @property
    def bytes_moved(self) -> float:
        """Of tensors, sent and received by all workers, discarded work included."""
        return float(sum((w.sent + w.received).sum() for w in (self.committed, self.discarded)))

    @property
    def group_size(self) -> int:
        """The processes of a worker. The settings count processes, and the events workers."""
        try:
            return split._processes if (split := as_split(self.parallel)) else 1
        except UsageError:  # a later version's
            return 1

    def machine(self, rank: int) -> dict[str, Any]:
        """What the cluster description, if there is one, says of a worker, or of its lead."""
        try:
            return dict(self.settings["cluster"]["workers"][rank * self.group_size])
        except (LookupError, TypeError, ValueError):
            return {}


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The run folders at or below each path, each once. Folders named `.*` are not entered."""
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not os.path.exists(path):
            raise UsageError(f"there is no folder {path}.")
        if not path.is_dir():
            raise UsageError(f"{path} is a file. Name a run's folder, as given to --out.")
        runs = list(_walk(path, set()))
        if not runs:
            raise UsageError(
                f"{path} holds no run: no folder in it has both {e.SETTINGS} and {e.EVENTS}. "
                "A run is kept only if it was started with --out."
            )
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def read_run(path: str | os.PathLike[str]) -> RunRecord:
    """Raises `UsageError` if the folder is no run, is damaged or is in a newer format."""
    folder = Path(path)
    if not _is_run(folder):
        raise UsageError(f"{folder} is not a run: it needs both {e.SETTINGS} and {e.EVENTS}.")
    settings = e.read_settings(folder)
    kinds: dict[type, list[Any]] = {kind: [] for kind in e.Known.__args__}
    for event in e.read_events(folder):
        kinds[type(event)].append(event)
        if isinstance(event, e.Resumed):  # what came after its checkpoint has been done again
            kinds[e.EndEvent].clear()
            for kind in (e.UpdateEvent, e.Evaluation):
                kinds[kind] = [each for each in kinds[kind] if each.steps <= event.steps]
    start = next(iter(kinds[e.StartEvent]), e.StartEvent(time=0.0))
    origin = next(iter(kinds[e.PassEvent]), start).time
    end = next(reversed(kinds[e.EndEvent]), None)

    commits: list[e.UpdateEvent] = kinds[e.UpdateEvent]
    contributions = [each for update in commits for each in update.contributions]
    index = np.repeat(np.arange(len(commits)), [len(update.contributions) for update in commits])
    time = _column(commits, "time") - origin
    committed = _work(contributions, index, time[index], origin)
    samples = np.cumsum(np.bincount(index, committed.samples, len(commits)), dtype=float)
    lr = np.full(len(commits), np.nan)
    np.fmax.at(lr, index, _column(contributions, "lr"))
    updates = Updates(time, _column(commits, "steps"), samples, _column(commits, "k"), lr)
    waste = kinds[e.Discarded]
    changes = [Change(event.time - origin, event.worker, "joined") for event in kinds[e.Joined]]
    changes += [
        Change(
            x.time - origin, x.worker, "set aside" if x.reason == SET_ASIDE else "lost", x.reason
        )
        for x in kinds[e.Lost]
    ]
    return RunRecord(
        path=folder,
        settings=settings,
        strategy=start.strategy or settings.get("strategy"),
        exchange=start.exchange,
        parallel=start.parallel,
        codec=start.codec,
        hosts=start.hosts,
        server_host=start.server_host,
        machines=_machines(kinds[e.StartEvent], kinds[e.Joined]),
        finished=bool(end and end.finished),
        failure=(end.reason or "no reason is given") if end and not end.finished else None,
        evaluations=_evaluations(kinds[e.Evaluation], updates, origin),
        training_loss=_training_loss(contributions, index, updates),
        updates=updates,
        committed=committed,
        discarded=_work(waste, np.full(len(waste), -1), _column(waste, "time") - origin, origin),
        changes=sorted(changes),
        stages=kinds[e.StagesEvent],
        links=kinds[e.LinkEvent],
    )


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / e.SETTINGS) and os.path.isfile(folder / e.EVENTS)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # a link has led back here
        return
    seen.add(folder.resolve())
    if _is_run(folder):
        yield folder
        return
    try:
        inside = [x for x in folder.iterdir() if not x.name.startswith(".") and x.is_dir()]
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from None
    for child in sorted(inside, key=_numbers_in_order):
        yield from _walk(child, seen)


def _numbers_in_order(path: Path) -> tuple[str, int, str]:
    """So that seed-2 comes before seed-10."""
    return path.name.rstrip("0123456789"), len(path.name), path.name


def _column(items: Sequence[object], name: str) -> Array:
    return np.fromiter(map(attrgetter(name), items), float, len(items))  # None becomes NaN


def _work(
    contributions: Sequence[e.LoggedContribution],
    update: NDArray[np.int64],
    time: Array,
    origin: float,
) -> Work:
    return Work(
        update=update,
        worker=_column(contributions, "worker").astype(np.int64),
        time=time,
        samples=_column(contributions, "samples"),
        staleness=_column(contributions, "staleness"),
        granted=_column(contributions, "granted") - origin,
        fetching=_column(contributions, "fetching"),
        busy=_column(contributions, "busy"),
        arrived=_column(contributions, "arrived") - origin,
        sent=_column(contributions, "sent"),
        received=_column(contributions, "received"),
        tokens=_column(contributions, "tokens"),
    )


def _machines(starts: list[e.StartEvent], joins: list[e.Joined]) -> dict[int, list[str]]:
    places = [(x.time, rank, name) for x in starts for rank, name in enumerate(x.machines)]
    places += [(x.time, x.worker, x.machine) for x in joins]
    machines: dict[int, list[str]] = {}
    for _, rank, name in sorted(places, key=lambda place: place[:2]):
        if name and name not in machines.setdefault(rank, []):
            machines[rank].append(name)
    return machines


def _evaluations(events: list[e.Evaluation], updates: Updates, origin: float) -> dict[str, Curve]:
    curves = {}
    samples = np.concatenate([[0.0], updates.samples])
    for name in dict.fromkeys(name for event in events for name in event.metrics):
        having = [event for event in events if name in event.metrics]
        curves[name] = Curve(
            time=np.maximum(_column(having, "time") - origin, 0.0),
            samples=samples[np.searchsorted(updates.steps, _column(having, "steps"), "right")],
            values=np.array([event.metrics[name] for event in having], dtype=float),
        )
    return curves


def _training_loss(
    contributions: list[e.LoggedContribution], index: NDArray[np.int64], updates: Updates
) -> Curve:
    """Leaves out the updates for which the script gave no loss."""
    sums = np.array([each.sums.get("loss", 0.0) for each in contributions], dtype=float)
    weights = np.array([each.weight if "loss" in each.sums else 0 for each in contributions], float)
    total = np.bincount(index, sums, updates.time.size)
    weight = np.bincount(index, weights, updates.time.size)
    known = weight > 0
    return Curve(updates.time[known], updates.samples[known], total[known] / weight[known])
