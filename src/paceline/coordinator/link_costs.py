"""Finds machines whose links cost a synchronous run more than their work brings.

It compares the time that steps take with the time that the main worker's machine would need alone,
or together with the machines close to it. The other machines' workers are *set aside*: they leave
the run, are started again, and wait at `join` until they are tried again.
"""

from collections import deque
from collections.abc import Container
from statistics import median
from typing import NamedTuple

from paceline.coordinator.messages import Contribution
from paceline.coordinator.team import Team

SET_ASIDE = "its link costs more than its work brings"

_GAIN = 0.96  # fewer machines must take at most this fraction of the time
_PLAIN = 0.5  # a fraction that needs little evidence
_WARM_UP = 2  # steps after a change of members, while TCP speeds up
_FEWEST, _ENOUGH, _REMEMBERED = 3, 12, 64  # steps
_SHORTEST = 1.5  # seconds of evidence
_CLOSE = 0.25  # of the longest round trip
_THRIFT = 40  # times as long is trained as a trial has cost
_JOIN_STEPS = 6  # a join takes about as long as so many steps with the link
_SOONEST = 120.0  # seconds until the next trial


class _Step(NamedTuple):
    seconds: float
    work: dict[int, tuple[int, float, float]]  # by worker: samples, their seconds, other seconds


class Verdict(NamedTuple):
    workers: list[int]
    seconds: float  # of a step with them
    without: float


class LinkCosts:
    def __init__(self, team: Team) -> None:
        self.aside: dict[int, float] = {}  # by worker, when it is to be tried again
        self._team = team
        self._round_trips: dict[int, float] = {}  # to the coordinator
        self._steps: deque[_Step] = deque(maxlen=_REMEMBERED)
        self._members: list[int] = []
        self._seen = 0  # steps with those
        self._last: float | None = None  # when the last step ended

    def interrupt(self) -> None:
        """The time until the next update is not that of a step."""
        self._last = None

    def observe(self, now: float, contributions: list[Contribution]) -> None:
        last, self._last = self._last, now
        if (members := list(self._team.live)) != self._members:
            self._members, self._seen = members, 0
            self._steps.clear()
        self._seen += 1
        self._round_trips |= {each.worker: each.round_trip for each in contributions}
        if last is not None and self._seen > _WARM_UP and any(self._round_trips.values()):
            work = {
                c.worker: (c.samples, c.busy, c.computing + c.coding + c.aside)
                for c in contributions
            }
            self._steps.append(_Step(now - last, work))

    def verdict(self) -> Verdict | None:
        """The workers that the run is faster without, if it is sure that there are any."""
        team, steps = self._team, self._steps
        if len(steps) < _FEWEST or list(team.live) != self._members:
            return None
        seconds, home = median(step.seconds for step in steps), team.hosts[team.state_source()]
        if seconds * len(steps) < _SHORTEST and len(steps) < _REMEMBERED:
            return None
        distances = {team.hosts[w]: self._round_trips.get(w, 0.0) for w in team.live}
        farthest = max(distances.values())
        close = {host: far for host, far in distances.items() if far <= _CLOSE * farthest}
        options = [({home}, 0.0)]  # machines, and the part of the exchange that they would keep
        if home in close and len(close) > 1 and farthest:
            options.append((set(close), _CLOSE))
        best = Verdict([], seconds, seconds)
        for hosts, exchange in options:
            kept = {worker for worker in team.live if team.hosts[worker] in hosts}
            without = median(_predict(step, kept, exchange) for step in steps)
            if without < best.without:
                best = Verdict([w for w in team.live if w not in kept], seconds, without)
        bar = _GAIN if len(steps) >= _ENOUGH else _PLAIN
        return best if best.workers and best.without < bar * seconds else None

    def set_aside(self, verdict: Verdict, now: float) -> float:
        """Returns the seconds until they are tried again."""
        lost = self._seen * (verdict.seconds - verdict.without) + _JOIN_STEPS * verdict.seconds
        delay = max(_SOONEST, _THRIFT * lost)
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


def _predict(step: _Step, kept: Container[int], exchange: float) -> float:
    """A larger share costs less for each sample, so this errs towards keeping machines."""
    own = [work for worker, work in step.work.items() if worker in kept and work[1] > 0]
    if not (rate := sum([samples / busy for samples, busy, _ in own])):
        return step.seconds
    size = sum([samples for samples, _, _ in step.work.values()])
    spent = max(busy + other for _, busy, other in step.work.values())
    return size / rate + max(other for *_, other in own) + exchange * max(0.0, step.seconds - spent)
