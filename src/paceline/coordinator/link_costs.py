"""Finds machines whose links cost a synchronous run more than their work brings.

It compares the time that steps take with the time that one machine would need alone, or the main
worker's together with those close to it. The other machines' workers are *set aside*: they leave
the run, are started again, and wait at `join` until they are tried again.

Time for a piece is rarely in proportion to its size. So where the estimate is close, a *trial*
gives those machines two whole batches, and times them.
"""

import math
from collections import defaultdict, deque
from collections.abc import Container
from statistics import fmean
from typing import NamedTuple

from paceline.coordinator.messages import Contribution, names_of
from paceline.coordinator.team import Team

SET_ASIDE = "its link costs more than its work brings"

_GAIN = 0.96  # fewer machines must take at most this fraction of the time
_PLAIN = 0.5  # a fraction that needs little evidence
_NEW_MAIN = 0.9  # the fraction that is worth moving the main worker's role to another machine
_WARM_UP = 2  # steps after a change of members, while TCP speeds up
_FEWEST, _ENOUGH, _REMEMBERED = 3, 12, 64  # steps
_SHORTEST = 1.5  # seconds of evidence
_CLOSE = 0.25  # of the longest round trip
_DOUBTFUL = 1.6  # an estimate up to so many times the step's time may be far too high
_TRIAL_AFTER, _TRIAL_STEPS = 8, 2
_THRIFT = 40  # times as long is trained as the workers' stay has cost
_JOIN_STEPS = 6  # a join takes about as long as so many steps with the link
_SOONEST = 120.0  # seconds until they are tried again


class _Work(NamedTuple):
    samples: int
    busy: float
    other: float  # seconds in the optimizer, the codec and the script


class _Step(NamedTuple):
    seconds: float
    work: dict[int, _Work]


class Verdict(NamedTuple):
    workers: list[int]
    seconds: float  # of a step with them
    without: float

    def __str__(self) -> str:
        return (
            f"a step takes {self.seconds:.2g} s with {names_of(self.workers)}, and would take "
            f"{self.without:.2g} s without"
        )


class LinkCosts:
    def __init__(self, team: Team) -> None:
        self.aside: dict[int, float] = {}  # by worker, when it is to be tried again
        self.postponed: Verdict | None = None  # until the next pass begins
        self._team = team
        self._round_trips: dict[int, float] = {}  # to the coordinator
        self._steps: deque[_Step] = deque(maxlen=_REMEMBERED)
        self._members: list[int] = []
        self._largest = 0  # batch
        self._seen = 0  # steps with those
        self._last: float | None = None  # when the last step ended
        self._room: dict[int, float] = {}  # the largest piece that each worker has memory for
        self._tried: set[int] | None = None  # the workers of the trial
        self._trial: list[float] = []  # the seconds that each of its steps would have taken
        self._unplanned = 0  # of its steps

    def interrupt(self) -> None:
        """The time until the next update is not that of a step."""
        self._last = None

    def takers(self) -> set[int] | None:
        """For each whole batch that is about to be cut: the workers to cut it among, in a trial."""
        if not self._unplanned or list(self._team.live) != self._members:
            return None
        self._unplanned -= 1
        return self._tried

    def observe(self, now: float, contributions: list[Contribution]) -> None:
        last, self._last = self._last, now
        if (members := list(self._team.live)) != self._members:
            self._members, self._seen = members, 0
            self._tried, self._trial, self._unplanned = None, [], 0
            self._steps.clear()
            self.postponed = None
        self._seen += 1
        self._round_trips |= {each.worker: each.round_trip for each in contributions}
        self._room |= {each.worker: each.room for each in contributions if each.room}
        if not any(self._round_trips.values()):
            return
        work = {
            each.worker: _Work(each.samples, each.busy, each.computing + each.coding + each.aside)
            for each in contributions
        }
        size = sum([own.samples for own in work.values()])
        whole, self._largest = size >= self._largest, max(size, self._largest)
        if self._tried and work.keys() <= self._tried and whole and len(self._trial) < _TRIAL_STEPS:
            self._trial.append(max(own.busy + own.other for own in work.values()))
        elif last is not None and self._seen > _WARM_UP:
            self._steps.append(_Step(now - last, work))

    def verdict(self, served: bool = False) -> Verdict | None:
        """The workers that the run is faster without, if it is sure that there are any.

        If it is `served`, no machine but the main worker's could do without its link.
        """
        live, count = list(self._team.live), len(self._steps)
        if count < _FEWEST or live != self._members:
            return None
        # Steps may take turns at being long and short, and one long step may be a mere hiccup.
        steps = sorted(self._steps, key=lambda step: step.seconds)[:-1]
        seconds = fmean(step.seconds for step in steps)
        estimates = [
            (fmean(_estimate(step, kept) + part * _exchange(step) for step in steps), kept, part)
            for kept, part in self._options(steps, served)
        ]
        if not estimates:
            return None
        main = self._team.state_source()
        without, kept, part = min(
            estimates, key=lambda e: e[0] / (1 if main in e[1] else _NEW_MAIN)
        )
        exchange = fmean(map(_exchange, steps))
        if kept == self._tried and len(self._trial) == _TRIAL_STEPS:
            without = min(without, min(self._trial) + part * exchange)
        costly = exchange > 2 * (1 - _GAIN) * seconds
        doubtful = costly and _GAIN * seconds <= without < _DOUBTFUL * seconds
        if doubtful and self._tried is None and count >= _TRIAL_AFTER:
            self._tried, self._unplanned = kept, _TRIAL_STEPS
        if seconds * count < _SHORTEST and count < _REMEMBERED:
            return None
        gain = _GAIN if main in kept else _NEW_MAIN
        if without >= (gain if count >= _ENOUGH else _PLAIN) * seconds:
            return None
        return Verdict([worker for worker in live if worker not in kept], seconds, without)

    def _options(self, steps: list[_Step], served: bool) -> list[tuple[set[int], float]]:
        """Sets of workers that have memory for a batch, and their part of the exchange's time."""
        team, home = self._team, self._team.hosts[self._team.state_source()]
        distances = {team.hosts[w]: self._round_trips.get(w, 0.0) for w in team.live}
        close = {host for host, far in distances.items() if far <= _CLOSE * max(distances.values())}
        rates: defaultdict[str, float] = defaultdict(float)
        for worker, own in steps[len(steps) // 2].work.items():
            rates[team.hosts[worker]] += own.samples / max(own.busy, 1e-6)
        choices = [({home}, 0.0), *[(close, _CLOSE)] * (home in close)]
        choices += [] if served else [({max(rates, key=rates.__getitem__)}, 0.0)]
        options = []
        for hosts, part in choices:
            kept = {worker for worker in team.live if team.hosts[worker] in hosts}
            if not 0 < len(kept) < len(team.live):
                continue
            room = min(self._room.get(worker, math.inf) for worker in kept)
            if room * len(kept) >= self._largest:
                options.append((kept, part))
        return options

    def set_aside(self, verdict: Verdict, now: float) -> float:
        """Returns the seconds until they are tried again."""
        lost = self._seen * (verdict.seconds - verdict.without) + _JOIN_STEPS * verdict.seconds
        delay = max(_SOONEST, _THRIFT * lost)
        self.postponed = None
        self.aside |= dict.fromkeys(verdict.workers, now + delay)
        return delay

    def due(self, now: float) -> list[int]:
        """The workers whose wait has ended."""
        due = [worker for worker, when in self.aside.items() if when <= now]
        for worker in due:
            del self.aside[worker]
        return due

    def reconsider(self) -> None:
        """A worker has been lost, so those that wait may be of use after all."""
        self.aside = dict.fromkeys(self.aside, 0.0)


def _estimate(step: _Step, kept: Container[int]) -> float:
    """The seconds that those workers would compute for, if time were in proportion to samples."""
    own = [work for worker, work in step.work.items() if worker in kept and work.busy > 0]
    if not (rate := sum([work.samples / work.busy for work in own])):
        return math.inf
    return sum([work.samples for work in step.work.values()]) / rate + max(w.other for w in own)


def _exchange(step: _Step) -> float:
    return max(0.0, step.seconds - max(work.busy + work.other for work in step.work.values()))
