"""Finds machines whose links cost more than their work brings, and workers that are too slow.

It compares the time that steps take with the time that one machine would need alone, or the main
worker's together with those close to it. The other machines' workers are *set aside*: they leave
the run, are started again, and wait at `join` until they are tried again.

Time for a piece is rarely in proportion to its size. So where the estimate is close, a *trial*
gives those machines two whole batches, and times them. If batches are not cut there is no trial,
and a step here lasts until every worker has had a part in some update.
"""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable
from statistics import fmean
from typing import NamedTuple

from paceline.coordinator.exchange_time import BOUNDARY, SERVED_BOUNDARY
from paceline.coordinator.log import Staged
from paceline.coordinator.messages import Contribution, Obstacle
from paceline.coordinator.shares import smallest_share
from paceline.coordinator.team import Team

SET_ASIDE = "it costs more time than its work brings"

_GAIN = 0.96  # fewer machines must take at most this fraction of the time
_PLAIN = 0.5  # a fraction that needs little evidence
_NEW_MAIN = 0.9  # the fraction that is worth moving the main worker's role to another machine
_WARM_UP = 2  # steps after a change of members, while TCP speeds up
_SETTLING = 24  # steps, by which the shares have followed the workers' speeds
_UNEVEN = 0.25  # of a step, that better shares might save
_FEWEST, _ENOUGH, _REMEMBERED = 3, 12, 64  # steps
_SHORTEST = 1.5  # seconds of evidence
_CLOSE = 0.25  # of the longest round trip
_DOUBTFUL = 1.6  # an estimate up to so many times the step's time may be far too high
_TRIAL_AFTER, _TRIAL_STEPS = 8, 2
_THRIFT = 40  # times as long is trained as the workers' stay has cost
_JOIN_STEPS = 6  # a join takes about as long as so many steps with the link
_SOONEST = 120.0  # seconds until they are tried again

_SLOWER = 1.5  # times as long as the others would need for the whole batch
_STEPS, _SECONDS = 12, 1.5  # in a row


class Stragglers:
    """Finds workers that hold up every step although they have the smallest share there is.

    Under `run.step` such a worker is simply given nothing. If the script steps by itself, each
    worker has to run the loop's body, so this one must be set aside.
    """

    def __init__(self) -> None:
        self._streaks: dict[int, tuple[int, float]] = {}  # by worker: its steps and their seconds
        self._without = 0.0

    def observe(self, made: list[Contribution], least_rows: int) -> None:
        rows = sum([each.samples for each in made])
        least = smallest_share(rows, len(made), least_rows) if made else 0
        others = [each for each in made if each.samples > least and each.busy > 0]
        if not others and least_rows and len(made) > 1:  # batch norm may allow only an even cut
            quickest = min([each.busy for each in made])
            others = [each for each in made if each.samples and 0 < each.busy <= _SLOWER * quickest]
        if not others:  # as in a short last batch, which says nothing either way
            return
        self._without = rows / sum([each.samples / each.busy for each in others])
        streaks, self._streaks = self._streaks, {}
        for each in made:
            if each.samples <= least and each.busy > _SLOWER * self._without:
                steps, seconds = streaks.get(each.worker, (0, 0.0))
                self._streaks[each.worker] = steps + 1, seconds + each.busy

    def found(self) -> tuple[list[int], float, float]:
        """The workers, and the seconds that a step computes for with them and without."""
        sure = {w: s / n for w, (n, s) in self._streaks.items() if n >= _STEPS and s >= _SECONDS}
        return sorted(sure), max(sure.values(), default=0.0), self._without


class _TimedWork(NamedTuple):
    samples: int
    busy: float
    other: float  # seconds in the optimizer, the codec and the script


class _TimedStep(NamedTuple):
    seconds: float
    work: dict[int, _TimedWork]
    batch: int  # the largest of its pass
    fraction: float  # of its pass's samples


class Verdict(NamedTuple):
    workers: list[int]
    seconds: float  # of a step with them
    without: float
    slow: bool = False  # the workers themselves are to blame, and not their links
    obstacle: Obstacle | None = None  # why they have to stay all the same


class LinkCosts:
    def __init__(self, team: Team) -> None:
        self.aside: dict[int, float] = {}  # by worker, when it is to be tried again
        self.postponed: Verdict | None = None  # until the next pass begins
        self.until_pause = False  # or only until a pause, which it then asks for
        self.explained: set[Obstacle] = set()  # to the user
        self.stragglers = Stragglers()
        # Workers average in the background. They report in bursts, and after a change of members
        # they first exchange all that is left, so a few steps say nothing.
        self.patient = False
        self._team = team
        self._least_rows = 0
        self._round_trips: dict[int, float] = {}  # to the coordinator
        self._endings: dict[int, tuple[float, float]] = {}  # how long the last two have taken
        self._steps: deque[_TimedStep] = deque(maxlen=_REMEMBERED)
        self._members: list[int] = []
        self._seen = 0  # steps with those
        self._batch, self._samples = 0, 1  # of the present pass
        self._last: float | None = None  # when the last step ended
        self._open = _TimedStep(0.0, {}, 0, 0.0)  # the updates that are not yet a step
        self._room: dict[int, float] = {}  # the largest piece that each worker has memory for
        self._tried: set[int] | None = None  # the workers of the trial
        self._tried_batch = 0  # and the size of its batches
        self._trial: list[float] = []  # the seconds that each of its steps would have taken
        self._unplanned = 0  # of its steps

    @property
    def due_at_pause(self) -> Verdict | None:
        return self.postponed if self.until_pause else None

    def opened(self, batch: int, samples: int, least_rows: int = 0) -> None:
        """A pass begins or goes on. `batch` is its largest, or 0 if batches are not cut."""
        self._least_rows = least_rows
        self._batch, self._samples, self._last = batch, samples or 1, None

    def ended(self, worker: int, now: float) -> None:
        """It has heard that the pass is over, which from servers takes a copy of the weights."""
        if self._last is not None:
            self._endings[worker] = self._endings.get(worker, (0.0, 0.0))[1], now - self._last

    def takers(self) -> set[int] | None:
        """For each whole batch that is about to be cut: the workers to cut it among, in a trial."""
        if not self._unplanned or list(self._team.live) != self._members:
            return None
        if self._batch != self._tried_batch:
            return None
        self._unplanned -= 1
        return self._tried

    def observe(self, now: float, update: list[Staged], served: bool = False) -> None:
        """If it is `served`, a worker would have its own exchange with the servers in any case."""
        began = min(each.lease.granted for each in update) if self._last is None else self._last
        self._last, contributions = now, [each.contribution for each in update]
        if (members := list(self._team.live)) != self._members:
            self._members, self._seen = members, 0
            self._tried, self._trial, self._unplanned = None, [], 0
            self._steps.clear()
            self._open = _TimedStep(0.0, {}, 0, 0.0)
            self.stragglers = Stragglers()
            self.postponed = None
        self._round_trips |= {each.worker: each.round_trip for each in contributions}
        self._room |= {each.worker: each.room for each in contributions if each.room}
        self.stragglers.observe(contributions, self._least_rows)
        if not any(self._round_trips.values()):
            self._seen += 1
            return
        seconds, work = self._open.seconds + now - began, self._open.work
        for staged, each in zip(update, contributions, strict=True):
            busy, other = each.busy, each.computing + each.coding + each.aside
            if not self._batch:  # all of it comes again with each batch that a worker takes over
                busy, other = max(busy + other, served * (staged.arrived - staged.lease.granted)), 0
            own = work.get(each.worker, _TimedWork(0, 0.0, 0.0))
            work[each.worker] = _TimedWork(
                own.samples + each.samples, own.busy + busy, own.other + other
            )
        size = sum([own.samples for own in work.values()])
        step = self._open = _TimedStep(seconds, work, self._batch, size / self._samples)
        if not (self._batch or len(work) == len(members) or size >= self._samples):
            return
        self._open, self._seen = _TimedStep(0.0, {}, 0, 0.0), self._seen + 1
        whole = size == self._batch == self._tried_batch
        if self._tried and work.keys() <= self._tried and whole and len(self._trial) < _TRIAL_STEPS:
            self._trial.append(max(own.busy + own.other for own in work.values()))
        elif self._seen > (_SETTLING if self.patient or _is_uneven(step) else _WARM_UP):
            self._steps.append(step)

    def verdict(self, served: bool = False) -> Verdict | None:
        """The workers that the run is faster without, if it is sure that there are any.

        It names some that have to stay only if there are none that may go.
        """
        live, count = list(self._team.live), len(self._steps)
        if count < (_REMEMBERED if self.patient else _FEWEST) or live != self._members:
            return None
        # Steps may take turns at being long and short, and one long step may be a mere hiccup.
        steps = sorted(self._steps, key=lambda step: step.seconds)[:-1]
        trips, fraction = (
            SERVED_BOUNDARY if served else BOUNDARY,
            fmean(s.fraction for s in steps),
        )

        def boundary(workers: Iterable[int]) -> float:
            """A step's part of the seconds that they spend on their links between two passes."""
            trip = max(self._round_trips.get(worker, 0.0) for worker in workers)
            ending = max(min(self._endings.get(worker, (0.0,))) for worker in workers) * served
            return fraction * ((trips - 1) * trip + max(trip, ending))

        seconds = fmean(step.seconds for step in steps) + boundary(live)
        exchange = fmean(map(_exchange, steps))
        costly = exchange + boundary(live) > 2 * (1 - _GAIN) * seconds
        main, largest = self._team.state_source(), max(step.batch for step in self._steps)
        options = []
        for kept, part in self._options(steps, served):
            waiting = part * exchange + boundary(kept)
            without = fmean(_estimate(step, kept) for step in steps) + waiting
            options.append((without, kept, waiting, self.obstacle(kept, largest)))
        options.sort(key=lambda each: each[0] / (1 if main in each[1] else _NEW_MAIN))
        free = [each for each in options if not each[3]]
        # A trial says nothing about batches of another size.
        batch = steps[0].batch if len({step.batch for step in steps}) == 1 else 0
        for without, kept, waiting, obstacle in free[:1] + [each for each in options if each[3]]:
            tried = self._tried if batch == self._tried_batch else None
            if kept == tried and len(self._trial) == _TRIAL_STEPS:
                without = min(without, min(self._trial) + waiting)
            doubtful = costly and _GAIN * seconds <= without < _DOUBTFUL * seconds
            if doubtful and batch and tried is None and count >= _TRIAL_AFTER and not obstacle:
                self._tried, self._tried_batch = kept, batch
                self._trial, self._unplanned = [], _TRIAL_STEPS
            if seconds * count < _SHORTEST and count < _REMEMBERED:
                return None
            gain = _GAIN if main in kept else _NEW_MAIN
            if without < (gain if count >= _ENOUGH else _PLAIN) * seconds:
                workers = [worker for worker in live if worker not in kept]
                return Verdict(workers, seconds, without, obstacle=obstacle)
        return None

    def too_slow(self) -> Verdict | None:
        """The same for workers that must each take a share, however slow they are."""
        workers, seconds, without = self.stragglers.found()
        kept = {worker for worker in self._team.live if worker not in workers}
        if not (workers and kept):
            return None
        return Verdict(workers, seconds, without, True, self.obstacle(kept))

    def obstacle(self, kept: set[int], batch: int | None = None) -> Obstacle | None:
        """What would keep those workers from going on alone."""
        for worker, obstacle in self._team.pinned.items():
            if worker in self._team.live and worker not in kept:
                return obstacle
        if self._team.limits.known and self._team.limits.batch:
            return "memory"
        room = min(self._room.get(worker, math.inf) for worker in kept)
        return "memory" if room * len(kept) < (self._batch if batch is None else batch) else None

    def _options(self, steps: list[_TimedStep], served: bool) -> list[tuple[set[int], float]]:
        """Sets of workers that might go on alone, and their part of the exchange's time.

        With servers the main worker's machine is always among them.
        """
        team, home = self._team, self._team.hosts[self._team.state_source()]
        distances = {team.hosts[w]: self._round_trips.get(w, 0.0) for w in team.live}
        close = {host for host, far in distances.items() if far <= _CLOSE * max(distances.values())}
        rates: defaultdict[str, float] = defaultdict(float)
        for worker, own in steps[len(steps) // 2].work.items():
            rates[team.hosts[worker]] += own.samples / max(own.busy, 1e-6)
        choices = [({home}, 0.0), *[(close, _CLOSE)] * (home in close)]
        if not served:
            pinned = [team.hosts[worker] for worker in team.pinned if worker in team.live]
            choices += [({host}, 0.0) for host in (max(rates, key=rates.__getitem__), *pinned[:1])]
        options = [({w for w in team.live if team.hosts[w] in hosts}, p) for hosts, p in choices]
        return [(kept, part) for kept, part in options if 0 < len(kept) < len(team.live)]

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


def _estimate(step: _TimedStep, kept: Container[int]) -> float:
    """The seconds that those workers would compute for, if time were in proportion to samples."""
    own = [work for worker, work in step.work.items() if worker in kept and work.busy > 0]
    if not (rate := sum([work.samples / work.busy for work in own])):
        return math.inf
    return sum([work.samples for work in step.work.values()]) / rate + max(w.other for w in own)


def _exchange(step: _TimedStep) -> float:
    return max(0.0, step.seconds - max(work.busy + work.other for work in step.work.values()))


def _is_uneven(step: _TimedStep) -> bool:
    """Whether it was long because of its shares, which says nothing about the links."""
    work = [own for own in step.work.values() if own.samples and own.busy]
    if not (step.batch and work):
        return False
    even = sum(own.samples for own in work) / sum(own.samples / own.busy for own in work)
    return max(own.busy for own in work) - even > _UNEVEN * step.seconds
