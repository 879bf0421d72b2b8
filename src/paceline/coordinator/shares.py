"""How a batch is cut among workers of unequal speed.

A batch is a fixed number of *units*, so that pieces come in few sizes and compiled models and
allocators see few shapes. Each worker holds some units. The plan changes only when another would
be faster by more than the noise in the measurements can explain.
"""

import heapq
import math
from collections import deque
from collections.abc import Mapping, Sequence

_UNITS_PER_WORKER = 8
_SMALLEST_PIECE = 2  # batch norm cannot train on one sample
_WINDOW = 12  # rounds remembered
_EVIDENCE = 8  # rounds needed before a plan is judged
_REVIEW_EVERY = 4
_GAIN = 0.93  # a new plan must take at most this fraction of the old one's time
_GAIN_BACK = 0.97  # the same for a more even plan
_CAUTION = 1.5  # standard errors by which each measurement is doubted
_PROBE_COST = 0.04  # the fraction of time that may go to retrying a benched worker
_PROBE_EVERY = 16  # rounds, at the least

Cuts = dict[int, tuple[int, int]]


class Shares:
    def __init__(self, adaptive: bool) -> None:
        self.benched: set[int] = set()
        self.least_rows = 0
        """In a share, unless an even cut of the largest batch has fewer. It is 1 only for rows
        that are too costly to go in pairs, such as whole micro-batches."""
        self._least = 1, _SMALLEST_PIECE  # units and rows, under this plan
        self._adaptive = adaptive
        self._units: dict[int, int] = {}
        self._working: list[int] = []  # those that hold any
        self._planned_for: tuple[object, ...] = ()
        self._needed: list[int] = []
        self._timings: dict[int, deque[float]] = {}  # seconds a sample, under this plan
        self._costs: dict[int, tuple[float, float]] = {}  # mean and doubt, last known
        self._probe_at: dict[int, int] = {}
        self._round = self._largest = 0
        self._all_equal = adaptive  # so far, the shares of each batch have been
        self._cuts: dict[int, Cuts] = {}  # by batch size

    def observe(self, worker: int, samples: int, seconds: float) -> None:
        if not (self._adaptive and samples and seconds > 0):
            return
        if self._units.get(worker):
            self._timings.setdefault(worker, deque(maxlen=_WINDOW)).append(seconds / samples)
        elif worker in self._units:
            self._costs[worker] = (seconds / samples, 0.0)
            self._schedule_probes([worker])

    def next_round(self, size: int, largest: int, live: list[int], needed: list[int]) -> Cuts:
        """Cut a batch of `size`. Workers that are `needed` get a piece however slow they are."""
        self._round, self._largest = self._round + 1, largest
        total = _units_in(largest, len(live), self.least_rows)
        self._least = _least_share(largest, len(live), self.least_rows)
        if self._planned_for != (total, live, self._least):
            self._planned_for, self._needed = (total, live, self._least), needed
            self._adopt(_allot(total, self._known_costs(live), needed, self._least[0]))
        elif needed != self._needed:
            self._needed = needed
            self._cuts.clear()
            if not all(self._units[worker] for worker in needed):
                self._adopt(_allot(total, self._known_costs(live), needed, self._least[0]))
        elif self._adaptive and len(live) > 1 and self._round % _review_period(total, live) == 0:
            self._review(total)
            for worker, due in self._probe_at.items():
                if due <= self._round:
                    self._probe_at[worker] = self._round + _PROBE_EVERY * len(self._probe_at)
                    return _cut(size, self._probing(worker), needed, *self._least)
        return self._uneven_once(self.cut(size)) if needed == live else self.cut(size)

    def _uneven_once(self, cuts: Cuts) -> Cuts:
        """Move one row in the first batch on which all workers run the body. Two sizes let them
        tell a loss that is divided by `len(x)` from one that is divided by a constant."""
        if not self._all_equal or len(cuts) < 2 or self.least_rows == 1:
            return cuts
        self._all_equal = False
        (first, (start, edge)), (second, (_, stop)), *_ = cuts.items()
        if len({b - a for a, b in cuts.values()}) > 1 or stop - edge <= _SMALLEST_PIECE:
            return cuts
        return cuts | {first: (start, edge + 1), second: (edge + 1, stop)}

    def cut(self, size: int) -> Cuts:
        """Each worker's positions in a batch of `size`, under the present plan."""
        if size not in self._cuts:
            cuts, full = (
                _cut(n, self._units, self._needed, *self._least) for n in (size, self._largest)
            )
            if _most_rows(cuts) > _most_rows(full):  # for which its worker may lack the memory
                cuts = _cut(size, self._units, self._needed, *_least_share(0, 1, self.least_rows))
            self._cuts[size] = cuts
        return self._cuts[size]

    def cut_among(self, workers: set[int], size: int) -> Cuts:
        """The same, if only these workers were there."""
        units = {worker: held for worker, held in self._units.items() if worker in workers and held}
        needed = [worker for worker in self._needed if worker in units]
        return _cut(size, units or dict.fromkeys(sorted(workers), 1), needed, *self._least)

    def _probing(self, worker: int) -> dict[int, int]:
        """The plan with a unit moved to an idle worker, from whoever can best spare one."""
        if (least := self._least[0]) > 1:
            costs = {other: 1 / held if held else math.inf for other, held in self._units.items()}
            return _allot(sum(self._units.values()), costs, [*self._working, worker], least)
        spare = {other: held - (other in self._needed) for other, held in self._units.items()}
        richest = max(spare, key=spare.__getitem__)
        if not spare[richest]:
            return self._units
        return self._units | {worker: 1, richest: self._units[richest] - 1}

    def _known_costs(self, live: list[int]) -> dict[int, float]:
        """Measured costs if some worker is clearly slower, else equal ones."""
        if not all(worker in self._costs for worker in live):
            return dict.fromkeys(live, 1.0)
        costs = {worker: self._costs[worker][0] for worker in live}
        alike = max(costs.values()) < 1.25 * min(costs.values())
        return dict.fromkeys(live, 1.0) if alike else costs

    def _review(self, total: int) -> None:
        for worker, units in self._units.items():
            if units:
                if len(self._timings.get(worker, ())) < _EVIDENCE:
                    return
                self._costs[worker] = _estimate(self._timings[worker])
        costs = {worker: self._costs[worker] for worker in self._units if worker in self._costs}
        better = dict.fromkeys(self._units, 0)
        means = {worker: cost for worker, (cost, _) in costs.items()}
        better |= _allot(total, means, self._needed, self._least[0])
        gain = _GAIN
        if _unevenness(better) < _unevenness(self._units):
            # A plan that a passing disturbance has brought in must not need as much to go again.
            costs, gain = {worker: (cost, 0.0) for worker, (cost, _) in costs.items()}, _GAIN_BACK
        now = max(self._units[worker] * (cost - doubt) for worker, (cost, doubt) in costs.items())
        then = max(better[worker] * (cost + doubt) for worker, (cost, doubt) in costs.items())
        if then < gain * now:
            self._adopt(better)

    def _adopt(self, units: dict[int, int]) -> None:
        self._units = units
        self._cuts.clear()
        self._timings.clear()
        self._probe_at.clear()
        idle = [worker for worker, held in units.items() if not held]
        self.benched = {worker for worker in idle if worker in self._costs}
        self._working = [worker for worker, held in units.items() if held]
        self._schedule_probes(idle)

    def _schedule_probes(self, workers: list[int]) -> None:
        usual = max(self._units[w] * self._costs.get(w, (0.0,))[0] for w in self._working)
        for worker in workers:
            seconds = self._least[0] * self._costs.get(worker, (0.0,))[0]
            delay = seconds / usual - 1 if usual else 0.0
            self._probe_at[worker] = self._round + max(_PROBE_EVERY, math.ceil(delay / _PROBE_COST))


def capped(cuts: Cuts, caps: Mapping[int, int]) -> Cuts:
    """Rows beyond a worker's cap go to those with room, in proportion to their shares."""
    shares = dict.fromkeys(caps, 0) | {worker: b - a for worker, (a, b) in cuts.items()}
    rows = {worker: min(share, caps[worker]) for worker, share in shares.items()}
    while excess := sum(shares.values()) - sum(rows.values()):
        takers = {worker: shares[worker] or 1 for worker in rows if rows[worker] < caps[worker]}
        for worker, more in _allot(excess, {w: 1 / n for w, n in takers.items()}, ()).items():
            rows[worker] = min(rows[worker] + more, caps[worker])
    return _cut(sum(rows.values()), rows, (), 1, 1)


def smallest_share(size: int, workers: int, least_rows: int) -> int:
    """The most rows that a worker has who holds the fewest units."""
    units = _units_in(size, workers, least_rows)
    return math.ceil(size * _least_share(size, workers, least_rows)[0] / units)


def _least_share(size: int, workers: int, least_rows: int) -> tuple[int, int]:
    """In units and in rows."""
    if least_rows == 1:
        return 1, 1
    if (rows := min(least_rows, size // workers)) <= _SMALLEST_PIECE:
        return 1, _SMALLEST_PIECE
    return math.ceil(rows * _units_in(size, workers, least_rows) / size), rows


def _review_period(units: int, live: list[int]) -> int:
    """A review looks at every worker, so it is rarer where most of them can have no unit."""
    return _REVIEW_EVERY * max(1, len(live) // (4 * units))


def _units_in(size: int, workers: int, least_rows: int) -> int:
    if least_rows == 1:
        return max(1, min(size, 2 * _UNITS_PER_WORKER * workers))
    most = max(1, size // _SMALLEST_PIECE)
    return most if most < workers else workers * min(_UNITS_PER_WORKER, most // workers)


def _most_rows(cuts: Cuts) -> int:
    return max([stop - start for start, stop in cuts.values()], default=0)


def _unevenness(units: Mapping[int, int]) -> int:
    return sum(held * held for held in units.values())


def _estimate(timings: deque[float]) -> tuple[float, float]:
    """Mean and doubt, without the slowest round: a recompilation or a pause is not a speed."""
    values = sorted(timings)[:-1]
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return mean, _CAUTION * math.sqrt(variance / len(values))


def _allot(
    total: int, costs: Mapping[int, float], needed: Sequence[int], least: int = 1
) -> dict[int, int]:
    """Give each unit to whoever would finish it first, which minimises the slowest one's time.

    Those who would get fewer than the `least` get that many or none, whichever is quicker.
    """
    first = set([worker for worker in needed if worker in costs][:total])
    units = {worker: least * (worker in first) for worker in costs}
    heap = [((units[worker] + 1) * cost, worker) for worker, cost in costs.items()]
    heapq.heapify(heap)
    for _ in range(total - sum(units.values())):
        worker = heap[0][1]
        units[worker] += 1
        heapq.heapreplace(heap, ((units[worker] + 1) * costs[worker], worker))
    teams = [[worker for worker, held in units.items() if held >= n] for n in (1, least)]
    if teams[0] == teams[1]:
        return units
    plans = [_allot(total, {w: costs[w] for w in team}, team, least) for team in teams if team]
    best = min(plans, key=lambda plan: max([held * costs[w] for w, held in plan.items()]))
    return dict.fromkeys(costs, 0) | best


def _cut(size: int, units: Mapping[int, int], needed: Sequence[int], least: int, rows: int) -> Cuts:
    """If the `least` units would be fewer than so many `rows`, fewer workers get a piece."""
    total = sum(units.values())
    if size * least < total * rows:
        total = max(1, size // rows)
        units = _allot(total, {worker: 1 / held for worker, held in units.items() if held}, needed)
    cuts: Cuts = {}
    start = counted = 0
    for worker, held in units.items():
        if held:
            counted += held
            stop = size * counted // total
            cuts[worker], start = (start, stop), stop
    return cuts
