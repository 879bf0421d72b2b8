"""Works out when each worker computed, sent and waited.

granted      + fetching        + busy       arrived            granted again
   | sending     | computing      | sending    | waiting           |
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.report.records import Array, Change, RunRecord, Work

STATES = ("computing", "sending", "discarded")
"""A worker that is present and in none of these is waiting."""

ROWS = 25
COLUMNS = 80  # of the overview
PIECES = 20  # in a close-up, about this many for a typical worker
_MOST_SPANS = 6000  # in a close-up, over all its rows
_LARGEST_TEAM = 100_000


class Spans(NamedTuple):
    worker: NDArray[np.int64]
    start: Array
    stop: Array

    def where(self, chosen: NDArray[np.bool_]) -> "Spans":
        return Spans(self.worker[chosen], self.start[chosen], self.stop[chosen])

    def within(self, start: float, stop: float) -> "Spans":
        cut = Spans(self.worker, np.maximum(self.start, start), np.minimum(self.stop, stop))
        return cut.where(cut.stop > cut.start)

    def shares(self, edges: Array) -> Array:
        """How much of each stretch between `edges` they cover."""
        covered = _time_since(self.start, edges) - _time_since(self.stop, edges)
        return np.diff(covered) / np.diff(edges)


@dataclass(frozen=True)
class Row:
    rank: int
    name: str  # from the cluster description, or else its machine's if the run had several
    present: Spans
    overview: dict[str, Array]  # by state, its share of each column
    close_up: dict[str, Spans]


@dataclass(frozen=True)
class Timeline:
    path: Path
    workers: int
    duration: float
    window: tuple[float, float]  # of the close-up
    rows: list[Row]
    changes: list[Change]
    shares: dict[str, float]  # of all workers' time, by state and "waiting"


def timeline(run: RunRecord) -> Timeline | None:
    """None if the log does not say when work was granted and when it arrived."""
    states = _states(run)
    worked = _merge(*states.values())
    if not worked.worker.size:
        return None
    duration = max(run.duration, float(worked.stop.max()), *(c.time for c in run.changes))
    ranks = _ranks(run, worked)
    present = _presence(run, ranks, worked, duration)
    seconds = {state: float((s.stop - s.start).sum()) for state, s in states.items()}
    seconds["waiting"] = max(0, float((present.stop - present.start).sum()) - sum(seconds.values()))

    shown = _choose(ranks, run.changes)
    changes = [change for change in run.changes if change.worker in shown]
    window = _window(run, worked.where(np.isin(worked.worker, shown)), changes, duration)
    edges = np.linspace(0, duration, COLUMNS + 1)
    several = len({name for names in run.machines.values() for name in names}) > 1
    rows = []
    for rank in shown:
        own = {state: spans.where(spans.worker == rank) for state, spans in states.items()}
        overview = {state: spans.shares(edges) for state, spans in own.items()}
        close_up = {state: spans.within(*window) for state, spans in own.items()}
        life = present.where(present.worker == rank)
        machine = several and rank in run.machines and f"{'+'.join(run.machines[rank])} {rank}"
        name = str(run.machine(rank).get("name") or machine or "")
        rows.append(Row(rank, name, life, overview, close_up))
    shares = {state: value / sum(seconds.values()) for state, value in seconds.items()}
    return Timeline(run.path, len(ranks), duration, window, rows, changes, shares)


def _states(run: RunRecord) -> dict[str, Spans]:
    work, waste = run.committed, run.discarded
    began = np.minimum(work.granted + work.fetching, work.arrived)
    ended = np.minimum(began + work.busy, work.arrived)
    sending = [Spans(work.worker, work.granted, began), Spans(work.worker, ended, work.arrived)]
    if run.exchange == "allreduce":
        sending.append(_reductions(work, run.updates.time.size))
    spans = (
        Spans(work.worker, began, ended),
        _merge(*sending),
        Spans(waste.worker, waste.granted, waste.arrived),
    )
    return {state: s.within(0, np.inf) for state, s in zip(STATES, spans, strict=True)}


def _reductions(work: Work, updates: int) -> Spans:
    """From an update's last arrival until the update, once for each worker in it."""
    last = np.full(updates, np.nan)
    np.fmax.at(last, work.update, work.arrived)
    _, once = np.unique(work.worker * updates + work.update, return_index=True)
    return Spans(work.worker[once], last[work.update[once]], work.time[once])


def _ranks(run: RunRecord, worked: Spans) -> list[int]:
    """Workers that were never given anything count too, unless they have yet to join."""
    ranks = {*np.unique(worked.worker).tolist(), *(change.worker for change in run.changes)}
    team = run.settings.get("workers")
    if isinstance(team, int) and team <= _LARGEST_TEAM:
        team //= run.group_size
        ranks.update(rank for rank in range(team) if not run.machine(rank).get("join"))
    return sorted(ranks)


def _presence(run: RunRecord, ranks: list[int], worked: Spans, duration: float) -> Spans:
    """When each worker was in the run, and the log knows what it did.

    A piece that never arrived is not in the log. So a worker that was lost is present until its
    last arrival, and so is one that may have been at work when the log ends.
    """
    history = defaultdict(list)
    for change in run.changes:
        history[change.worker].append(change)
    cut_short = not run.finished or run.limit is not None
    order = np.argsort(worked.worker, kind="stable")
    bounds = np.searchsorted(worked.worker[order], np.add(ranks, [[0], [1]]))
    lives = []
    for rank, first, last in zip(ranks, *bounds, strict=True):
        starts, stops = worked.start[order[first:last]], worked.stop[order[first:last]]
        changes = history[rank]
        since = None if changes and changes[0].kind == "joined" else 0.0
        for change in changes:
            if change.kind == "joined":
                since = max(change.time, 0.0)
            elif since is not None:
                lives.append((rank, since, stops[stops <= change.time].max(initial=since)))
                since = None
        if since is not None:
            known = stops.max(initial=since)
            at_work = cut_short and duration - known < 2 * (stops - starts).max(initial=0)
            lives.append((rank, since, known if at_work else duration))
    workers, start, stop = np.array(lives, float).reshape(-1, 3).T
    return Spans(workers.astype(np.int64), start, stop)


def _choose(ranks: list[int], changes: list[Change]) -> list[int]:
    """Some that died or joined, and others at even distances."""
    if len(ranks) <= ROWS:
        return ranks
    changed = list(dict.fromkeys(change.worker for change in changes))[: ROWS // 3]
    others = [rank for rank in ranks if rank not in changed]
    picks = np.linspace(0, len(others) - 1, ROWS - len(changed)).round().astype(int)
    return sorted(changed + [others[pick] for pick in picks])


def _window(
    run: RunRecord, shown: Spans, changes: list[Change], duration: float
) -> tuple[float, float]:
    """A stretch in which single pieces can be seen: at the first change, or in the middle."""
    lengths = np.concatenate([w.arrived - w.granted for w in (run.committed, run.discarded)])
    lengths = lengths[lengths > 0]
    width = _round_up(PIECES * float(np.median(lengths))) if lengths.size else duration
    centre = next((change.time for change in changes if change.time > 0), duration / 2)
    if duration < 1.5 * width:
        width = duration
    for _ in range(20):
        start = max(0.0, min(round(10 * centre / width - 5) * width / 10, duration - width))
        if shown.within(start, start + width).worker.size <= _MOST_SPANS:
            break
        width /= 2
    return start, start + width


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(f * power for f in (1, 2, 5, 10) if f * power >= value * (1 - 1e-9))


def _merge(*spans: Spans) -> Spans:
    workers, starts, stops = map(np.concatenate, zip(*spans, strict=True))
    return Spans(workers, starts, stops)


def _time_since(moments: Array, edges: Array) -> Array:
    """For each edge, the summed time since each moment before it."""
    moments = np.sort(moments)
    count = np.searchsorted(moments, edges)
    return count * edges - np.append(0.0, np.cumsum(moments))[count]
