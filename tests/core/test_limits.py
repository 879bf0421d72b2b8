"""What the coordinator makes of workers that run out of memory."""

import itertools
import random

import pytest

from paceline.coordinator.limits import Limit, Limits
from paceline.coordinator.messages import Shortage
from paceline.coordinator.shares import Shares, capped
from paceline.errors import RunFailed


def search(room, size):
    """Deal out one batch until it fits. Returns the shares, or None if the run has given up."""
    limits, shares, live = Limits(), Shares(adaptive=False), list(room)
    for _ in range(12 * len(room)):
        try:
            cuts = capped(shares.next_round(size, size, live, live), limits.caps(live, size))
        except RunFailed as error:
            assert "does not fit in memory" in str(error) and "accumulate" in str(error)
            return None
        edges = [0, *itertools.chain(*cuts.values()), size]
        assert edges[::2] == edges[1::2]
        rows = {worker: stop - start for worker, (start, stop) in cuts.items()}
        if not (full := [worker for worker in rows if rows[worker] > room[worker]]):
            return rows
        for worker in full:
            limits.lower(worker, Shortage(rows[worker], 0, "sample", False), "", 0)
    raise AssertionError(f"{room} and {size} take too many restarts")


def test_a_batch_is_given_up_only_if_no_cut_of_it_fits():
    rng, fits = random.Random(0), []
    for _ in range(300):
        room = {worker: rng.randint(1, 200) for worker in range(rng.randint(1, 6))}
        size = max(2 * len(room), round(sum(room.values()) * rng.uniform(0.5, 1.2)))
        fits.append(search(room, size) is not None)
        assert fits[-1] == (size <= sum(room.values())), (room, size)
    assert 50 < sum(fits) < 250


def test_a_worker_goes_back_to_what_it_has_held_unless_that_is_under_half():
    limits = Limits()
    for worker, (held, rows) in enumerate([(32, 32), (10, 20), (40, 20), (0, 20)]):
        limits.lower(worker, Shortage(40, held, "sample", False), "", 0)
        assert limits.rows_of(worker) == rows


def test_a_limit_that_does_not_help_ends_the_run():
    limits = Limits()
    limits.lower(0, Shortage(8, 0, "sample", False), "", 0)
    with pytest.raises(RunFailed, match="again, despite its limit: Boom"):
        limits.lower(0, Shortage(8, 0, "sample", False), "Boom", 0)


def test_a_checkpoints_limits_give_way_to_a_larger_device_or_batch():
    limits = Limits()
    limits.begin({worker: Limit(4, 5, 100) for worker in range(3)}, {}, 1.0)
    limits.meet(0, 200)
    limits.meet(1, 100)
    assert [limits.rows_of(worker) for worker in range(3)] == [None, 4, 4]
    assert limits.caps([1, 2], 8) == {1: 4, 2: 4}
    assert limits.caps([1, 2], 9) == {1: 9, 2: 9}


def test_the_run_waits_for_a_workers_memory_but_not_for_ever():
    limits = Limits()
    limits.begin({}, {}, timeout=1.0)
    limits.batch = 24
    limits.lose(3, "its connection closed", 0.0, 5)
    assert not limits.awaited([0, 1, 2], 1.0)
    limits.lose(2, limits.lower(2, Shortage(8, 6, "sample", False), "", 0), 2.0, 5)
    assert limits.awaited([0, 1], 3.0) == [2]
    assert not limits.awaited([0, 1], 23.0)


def test_care_for_the_survivors_has_no_end_if_the_kernel_may_have_killed_the_worker():
    limits = Limits()
    limits.lose(1, "its connection closed", 0.0, 5)
    limits.learn_cause(1, "it vanished with its machine")
    assert limits.caution().since == 5
    limits.learn_cause(1, "it was killed by signal 9 (Killed)")
    assert limits.caution().since is None
    limits.admit(1)
    assert limits.caution() is None
