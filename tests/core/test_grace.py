"""Which workers are late, in runs on a virtual clock."""

import math

import pytest

from paceline.coordinator.grace import Grace
from paceline.coordinator.messages import Contribution
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import Present
from paceline.coordinator.team import Team

INSTANT, TICK, DELAY = 0.01, 20, 2  # seconds, instants and batches


def first_late(extra=None, frozen=None, step=0.05, rows=(8, 8, 8), deaf=(0, 0), times_late=0):
    """Returns the late workers, and for how long the run has been behind. None if none ever are.

    `extra(worker, batch)` is added to the seconds of that batch. `frozen` has the seconds between
    which a worker sends nothing, and `deaf` those between which the coordinator stands still. A
    worker waits before a batch that would put it more than DELAY ahead of another.
    """
    team, out = Team(len(rows)), Outbox()
    grace, frozen = Grace(team, out), frozen or {}
    for _ in range(times_late):
        grace.drop(1, "")
    done, left = dict.fromkeys(team.live, 0), dict.fromkeys(team.live)
    heard, called, committed = dict.fromkeys(team.live, 0.0), set(), 0

    def seconds(worker, batch):
        return step + (extra(worker, batch) if extra else 0.0)

    for instant in range(round((100 + 40 * step) / INSTANT)):
        out.now = now = instant * INSTANT
        listening = not deaf[0] <= now < deaf[1]
        for worker in team.live:
            start, stop = frozen.get(worker, (0, 0))
            if start <= now < stop:
                continue
            if listening and instant % 100 == 0:
                heard[worker] = now
            if left[worker] is None:
                if worker in called and listening:
                    called.remove(worker)
                    grace.hear(worker, Present(done[worker]))
                if done[worker] <= min(done.values()) + DELAY:
                    left[worker] = seconds(worker, done[worker])
            if left[worker] is not None:
                left[worker] -= INSTANT
                if left[worker] < INSTANT / 2:
                    done[worker], left[worker] = done[worker] + 1, None
        while listening and committed < min(done.values()):
            busy = {worker: seconds(worker, committed) for worker in team.live}
            made = [Contribution(w, rows[w], 1.0, 1.0, [], {}, busy=busy[w]) for w in busy]
            grace.observe(made, 2 * DELAY)
            committed += 1
        if listening and instant % TICK == 0:
            if late := grace.late(lambda worker, now=now: now - heard[worker], True):
                return sorted(late), now - min(done.values()) * step
            called |= {worker for worker, _ in out.take_messages()}
    return None


def once(workers, seconds, at=20):
    return lambda worker, batch: seconds * (worker in workers and batch == at)


def from_then_on(workers, seconds):
    return lambda worker, batch: seconds * (worker in workers and batch >= 100)


@pytest.mark.parametrize(
    ("late", "within", "options"),
    [
        ([1], 4, {"frozen": {1: (5, math.inf)}}),
        ([0], 8, {"frozen": {0: (5, math.inf)}}),
        ([2], 9, {"extra": once([2], 1000)}),
        ([1, 2], 9, {"extra": once([1, 2], 1000), "rows": (8,) * 4}),
        ([1], 13, {"extra": from_then_on([1], 1.5)}),
        ([0], 13, {"extra": from_then_on([0], 1.5)}),
        ([1], 22, {"frozen": {1: (30, math.inf)}, "step": 2}),
    ],
)
def test_one_that_is_frozen_hangs_or_has_become_very_slow_is_late(late, within, options):
    workers, behind = first_late(**options)
    assert workers == late and 2 < behind < within


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step": 8},
        {"frozen": {1: (5, 7)}},
        {"frozen": {1: (30, 40)}, "step": 2},
        {"frozen": {1: (5, 10)}, "times_late": 1},
        {"deaf": (5, 25)},
        {"extra": once([1], 5)},
        {"extra": once([1], 60, at=0)},  # it compiles
        {"extra": once([0], 60)},  # the main worker validates
        {"extra": lambda worker, batch: 5 * (worker == 0 and batch % 3 == 2)},
        {"extra": lambda worker, batch: 20 * (worker == 0 and batch in (20, 21))},
        {"extra": lambda worker, batch: (batch == 20) * (10, 10, 80)[worker], "rows": (16, 16, 2)},
        {"extra": from_then_on([0, 1, 2], 4)},  # the machines are loaded
        {"extra": from_then_on([1], 0.1)},  # which the shares can follow
    ],
)
def test_nobody_is_late_in_a_healthy_run(options):
    assert first_late(**options) is None


def test_a_slow_worker_waits_only_if_it_has_been_late_before():
    out = Outbox()
    grace, slow = Grace(Team(2), out), "for 7 s in its script"
    assert [grace.drop(1, slow) for _ in range(3)] == [0, 60, 120]
    assert grace.drop(1, "for 3 s without a heartbeat") == 0
    out.now = 3600
    assert grace.drop(1, slow) == 0
