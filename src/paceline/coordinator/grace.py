"""Finds workers that are *late*: they have held the others up for longer than a short grace.

A worker that is frozen or cut off sends no heartbeats. One that hangs, or has become very slow,
still does. So when no batch has been committed for a while, each worker gets one `RollCall` after
another, which it answers between two batches and whenever it waits for the others.

A long batch is no fault if the main worker has one too, as when the script validates or saves. And
since the main worker may do that alone, it is only late after several long batches in a row.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from paceline.coordinator.messages import Contribution, Stuck
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import STUCK
from paceline.coordinator.rounds import Present, RollCall
from paceline.coordinator.team import LATE, Team

LAST_WORKERS_GRACE = 5
"""Times as long may the last worker be stuck, since no other could take its work."""

_FROZEN, _SLOW = "without a heartbeat", "in its script"

_SHORTEST = 3.0  # seconds of grace, which are three heartbeats
_SPARE_STEPS, _ROUND_TRIPS = 4, 8  # that the grace has too
_IN_SCRIPT = 2  # times the grace, for a worker that may only be busy
_STILL = 1.0  # seconds without a commit, before the first roll call
_WARM_UP = 3  # batches of a window, in which loaders start and models compile
_REMEMBERED = 64  # steps
_EXCUSED = 4  # times as long as the main worker, for one that has as large a share
_MOST_AT_ONCE = 0.3  # of the main worker's grace, that one long batch uses up
_FORGOTTEN = 600.0  # seconds after which it no longer counts that a worker was late
_REST = 60.0  # seconds before a slow worker may return, for each earlier time that it was late
_DEAF = 1.0  # seconds between two ticks, which show that the coordinator itself has stood still


@dataclass
class _OpenCall:
    asked: float
    excused: float = 0.0  # the longest that the main worker has meanwhile taken to answer


class Grace:
    def __init__(self, team: Team, out: Outbox) -> None:
        self._team, self._out = team, out
        self._steps: deque[float] = deque(maxlen=_REMEMBERED)  # the slowest worker's seconds
        self._rows: dict[int, int] = {}  # of each worker's last share
        self._round_trips: dict[int, float] = {}
        self._lag = 0  # as in `Stepped`
        self._batches = 0  # that the open window has committed
        self._committed = self._ticked = self._listening = 0.0  # when
        self._calls: dict[int, _OpenCall] = {}  # that have no answer yet
        self._debts: dict[int, tuple[int, float]] = {}  # as of a version, seconds beyond the usual
        self._late_at: defaultdict[int, list[float]] = defaultdict(list)

    def opened(self) -> None:
        """A window begins."""
        self._batches = 0
        self._calls, self._debts = {}, {}

    def observe(self, made: list[Contribution], lag: int) -> None:
        """A batch has been committed."""
        self._batches, self._committed, self._lag = self._batches + 1, self._out.now, lag
        for each in made:
            self._rows[each.worker], self._round_trips[each.worker] = each.samples, each.round_trip
        self._steps.append(max(e.busy + e.computing + e.coding + e.aside for e in made))

    def hear(self, worker: int, answer: Present) -> None:
        if call := self._calls.pop(worker, None):
            version, debt = self._debts.get(worker, (0, 0.0))
            debt *= answer.version <= version + 1  # or it has had quick batches in between
            self._debts[worker] = answer.version, max(0.0, debt + self._excess(worker, call))

    def late(self, silence: Callable[[int], float], calls: bool) -> dict[int, str]:
        """At each tick during a pass. Returns the workers that are late, and why.

        Args:
            silence: gives the seconds since a worker was last heard.
            calls: whether all workers are in a window's loop, and so can answer a roll call.
        """
        now, main, late = self._out.now, self._team.state_source(), {}
        if now - self._ticked > _DEAF:
            self._listening, self._calls = now, {}
        self._ticked = now
        if not self._steps:
            return {}
        if calls and self._batches >= _WARM_UP:
            self._call_the_roll()
        else:
            self._calls = {}
        for worker in self._team.live:
            grace, silent = self._grace(worker), min(silence(worker), now - self._listening)
            # A call that holds Python's global lock stops the heartbeats, and to save may be one.
            if silent > grace * (_IN_SCRIPT if worker == main else 1) and (calls or worker != main):
                late[worker] = f"{LATE} {silent:.0f} s {_FROZEN}"
            elif call := self._calls.get(worker):
                owed = self._debts.get(worker, (0, 0.0))[1] + self._excess(worker, call)
                if owed > _IN_SCRIPT * grace:
                    late[worker] = f"{LATE} {owed:.0f} s {_SLOW}"
        return late

    def drop(self, worker: int, reason: str) -> float:
        """It gets more grace from now on. Returns the seconds before it may return."""
        earlier = self._times_late(worker)
        self._late_at[worker].append(self._out.now)
        return _REST * earlier if reason.endswith(_SLOW) else 0.0

    def _call_the_roll(self) -> None:
        now, live, main = self._out.now, self._team.live, self._team.state_source()
        ages = {w: now - self._calls[w].asked if w in self._calls else 0.0 for w in live}
        least = min(ages.values())
        in_debt = any(debt for worker, (_, debt) in self._debts.items() if worker in live)
        for worker in live:
            if call := self._calls.get(worker):
                call.excused = max(call.excused, least if worker == main else ages[main])
            elif in_debt or now - self._committed > _STILL:
                self._calls[worker] = _OpenCall(now)
                self._out.send(worker, RollCall())

    def _excess(self, worker: int, call: _OpenCall) -> float:
        """The seconds by which it has taken longer to answer than it may."""
        slower = max(self._rows.values()) / max(1, self._rows.get(worker, 0))
        usual = 2 * (median(self._steps) + self._round_trips.get(worker, 0.0))
        excess = self._out.now - call.asked - usual - _EXCUSED * slower * call.excused
        if worker == self._team.state_source():
            return min(excess, _MOST_AT_ONCE * _IN_SCRIPT * self._grace(worker))
        return excess

    def _grace(self, worker: int) -> float:
        steps = (self._lag + _SPARE_STEPS) * median(self._steps)
        link = _ROUND_TRIPS * self._round_trips.get(worker, 0.0)
        return (_SHORTEST + steps + link) * (1 + self._times_late(worker))

    def _times_late(self, worker: int) -> int:
        return sum(self._out.now - when < _FORGOTTEN for when in self._late_at.get(worker, ()))


def judge_stuck(worker: int, stuck: Stuck, team: Team, out: Outbox) -> dict[int, str]:
    """Its own watchdog has spoken. Returns the worker and why, if it is to leave now."""
    out.remark(f"worker {worker} seems to be stuck here:\n{stuck.stack}", once=True)
    reason = f"{STUCK} {stuck.seconds:.0f} s. If it was slow, raise --timeout"
    if team.is_late(worker) and stuck.overdue >= 1:  # it has left, and will not end by itself
        team.members[worker].lost = reason
        out.record("lost", worker=worker, reason=reason)
    elif stuck.overdue >= (1 if len(team.live) > 1 else LAST_WORKERS_GRACE):
        return {worker: reason}
    return {}
