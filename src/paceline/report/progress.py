"""Rates and estimates, from the totals in a row of statuses."""

import math
from collections import deque
from dataclasses import dataclass

from paceline.coordinator.link_costs import SET_ASIDE
from paceline.coordinator.status import Status, WorkerStatus

_WINDOW = 5.0  # seconds over which rates are taken


@dataclass(frozen=True)
class WorkerRow:
    rank: int
    state: str
    share: float | None  # of recent samples
    rate: float
    waiting: float | None  # as a fraction of its time
    process: tuple[str, int] | None = None  # the name of its machine, and its id there
    token_rate: float = 0.0


class Progress:
    def __init__(self) -> None:
        self._recent: deque[Status] = deque()
        self._first: Status | None = None  # of a run that has begun to train
        self._origin: Status | None = None  # since which the fraction has only grown
        self.latest: Status | None = None

    def add(self, status: Status) -> None:
        before, self.latest = self.latest, status
        if before and status.time < before.time:  # the run has gone back to a checkpoint
            before = self._first = None
            self._recent.clear()
        if not status.steps:
            self._recent.clear()
        elif self._first is None:
            self._first = before or status
        if not (status.steps and before and _continues(before, status)):
            self._origin = status
        self._recent.append(status)
        # Keep enough to span a few steps, however slow they are.
        while len(self._recent) > 2 and (
            status.time - self._recent[1].time >= _WINDOW
            and status.steps - self._recent[1].steps >= 4
        ):
            self._recent.popleft()

    @property
    def landmarks(self) -> list[Status]:
        """A few statuses, from which another would derive much the same."""
        marks = [self._first, self._origin, *list(self._recent)[:1], self.latest]
        by_time = {status.time: status for status in marks if status}
        return [by_time[time] for time in sorted(by_time)]

    @property
    def seconds(self) -> float:
        """Spent training."""
        return self.latest.time - self._first.time if self.latest and self._first else 0.0

    @property
    def fraction(self) -> float | None:
        return _fraction(self.latest) if self.latest else None

    @property
    def eta(self) -> float | None:
        """Seconds until the run ends or, if its length is unknown, until this epoch does."""
        if not (self._origin and self.latest and self.fraction):
            return None
        done = self.fraction - (_fraction(self._origin) or 0.0)
        seconds = self.latest.time - self._origin.time
        return seconds * (1 - self.fraction) / done if done > 0 else None

    @property
    def staleness(self) -> float:
        old, new = self._recent[0], self._recent[-1]
        return (new.staleness - old.staleness) / max(1, new.contributions - old.contributions)

    def workers(self) -> list[WorkerRow]:
        old, new = self._recent[0], self._recent[-1]
        earlier = {worker.rank: worker for worker in old.workers}
        pairs = [
            (earlier.get(w.rank) or WorkerStatus(w.rank, 0, 0, 0, False, False, None), w)
            for w in new.workers
        ]
        total = sum(now.samples - then.samples for then, now in pairs)
        rows = []
        for then, now in pairs:
            samples, waited = now.samples - then.samples, now.waited - then.waited
            time = waited + now.busy - then.busy
            seconds = new.time - old.time if new.time > old.time else math.inf
            rate, tokens = samples / seconds, (now.tokens - then.tokens) / seconds
            share, waiting = samples / total if total else None, waited / time if time else None
            rows.append(WorkerRow(now.rank, _state(now), share, rate, waiting, now.process, tokens))
        return rows

    def facts(self) -> list[str]:
        """The run in a few short phrases."""
        status = self.latest
        if status is None or status.epoch is None:
            return ["starting"]
        span = "" if status.last_epoch is None else f" of {status.first_epoch}..{status.last_epoch}"
        facts = [f"epoch {status.epoch}{span}", f"step {status.steps:,}"]
        facts += metrics(status)
        if status.lr is not None:
            facts.append(f"lr {status.lr:.3g}")
        rows = self.workers()
        facts.append(f"{sum(row.rate for row in rows):,.0f} samples/s")
        if any(worker.tokens for worker in status.workers):
            facts.append(f"{sum(row.token_rate for row in rows):,.0f} tokens/s")
        if status.k is not None:
            facts.append(f"K {status.k}")
        return [*facts, f"staleness {self.staleness:.1f}"]


def metrics(status: Status) -> list[str]:
    return [f"{name} {value:.4g}" for name, value in (status.metrics | status.evaluation).items()]


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


def _fraction(status: Status) -> float | None:
    if status.epoch is None:
        return None
    if status.last_epoch is None:
        return status.fraction
    done, last = (abs(epoch - status.first_epoch) for epoch in (status.epoch, status.last_epoch))
    return min(1.0, (done + (status.fraction or 0.0)) / (last + 1))


def _continues(before: Status, status: Status) -> bool:
    """Whether their fractions are of the same whole."""
    then, now = _fraction(before), _fraction(status)
    if then is None or now is None or now < then or before.last_epoch != status.last_epoch:
        return False
    return status.last_epoch is not None or before.epoch == status.epoch


def _state(worker: WorkerStatus) -> str:
    if worker.lost:
        return f"{'waits' if worker.lost == SET_ASIDE else 'lost'}: {worker.lost}"
    states = ["main"] * worker.main + ["too slow to help, so given nothing"] * worker.benched
    return ", ".join(states)
