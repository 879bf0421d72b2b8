"""Work follows speed, and nothing else moves it."""

import random
from itertools import pairwise

import pytest
from core.harness import run

from paceline.coordinator.link_costs import Stragglers
from paceline.coordinator.messages import Contribution
from paceline.coordinator.shares import Shares


def play(shares, costs, rounds, size=256, noise=0.0, seed=0, needed=None, overhead=0.0):
    """The pieces and the duration of each round, for workers with these seconds a sample."""
    rng = random.Random(seed)
    plans, durations = [], []
    for _ in range(rounds):
        cuts = shares.next_round(
            size, size, list(range(len(costs))), [] if needed is None else [needed]
        )
        pieces = {worker: stop - start for worker, (start, stop) in cuts.items()}
        seconds = {
            worker: (overhead + samples * costs[worker]) * max(0.1, rng.gauss(1, noise))
            for worker, samples in pieces.items()
        }
        for worker, samples in pieces.items():
            shares.observe(worker, samples, seconds[worker])
        plans.append(pieces)
        durations.append(max(seconds.values()))
    return plans, durations


def changes(plans):
    return sum(before != after for before, after in pairwise(plans))


@pytest.mark.parametrize("warm_up", [0, 50, 101])
def test_shares_follow_a_slowdown_and_a_recovery(warm_up):
    shares = Shares(adaptive=True)
    play(shares, [1, 1, 1, 1], warm_up)
    _, balanced = play(shares, [1, 1, 4, 1], 76)
    _, equal = play(Shares(adaptive=False), [1, 1, 4, 1], 76)
    assert sum(equal[36:]) / sum(balanced[36:]) >= 2.9
    plans, _ = play(shares, [1, 1, 1, 1], 36)
    assert plans[-1] == dict.fromkeys(range(4), 64)


def test_shares_follow_speed_through_noise():
    for seed in range(20):
        _, balanced = play(Shares(adaptive=True), [1, 1, 4, 1], 136, noise=0.1, seed=seed)
        _, equal = play(Shares(adaptive=False), [1, 1, 4, 1], 136, noise=0.1, seed=seed)
        assert sum(equal[36:]) / sum(balanced[36:]) >= 2.6, seed


@pytest.mark.parametrize("cost", [20, 100])
def test_a_hopeless_worker_is_benched_cheaply_and_comes_back(cost):
    shares = Shares(adaptive=True)
    _, durations = play(shares, [1, cost, 1, 1], 1024)
    assert shares.benched == {1}
    assert sum(durations[24:]) / 1000 < 1.05 * 88  # 88 is what the other three need
    plans, _ = play(shares, [1, 1, 1, 1], 3 * cost)
    assert not shares.benched and plans[-1] == dict.fromkeys(range(4), 64)


def test_a_worker_that_is_needed_always_has_a_piece():
    shares = Shares(adaptive=True)
    play(shares, [100, 1, 1, 1], 24)
    assert shares.benched == {0}
    plans, _ = play(shares, [100, 1, 1, 1], 100, needed=0)
    assert all(0 in pieces for pieces in plans)
    assert 0 in shares.cut(5)


def test_a_worker_that_is_needed_has_a_piece_of_a_tiny_batch():
    plans, _ = play(Shares(adaptive=True), [1, 1, 1, 1], 100, size=4, needed=0)
    assert all(0 in pieces for pieces in plans)


@pytest.mark.parametrize("workers", [2, 4, 16])
@pytest.mark.parametrize("noise", [0.1, 0.2, 0.3])
def test_noise_does_not_make_equal_workers_oscillate(workers, noise):
    moves = [
        changes(play(Shares(adaptive=True), [1] * workers, 500, noise=noise, seed=seed)[0])
        for seed in range(4)
    ]
    assert sum(moves) <= 4, moves


def test_one_long_pause_is_not_a_speed():
    shares = Shares(adaptive=True)
    plans = [play(shares, [1, 500 if turn == 20 else 1], 1)[0][0] for turn in range(60)]
    assert changes(plans) == 0


def test_a_fixed_cost_for_each_piece_does_not_make_shares_swing():
    plans, durations = play(Shares(adaptive=True), [1, 1, 3, 1], 300, overhead=100)
    assert changes(plans[60:]) == 0 and durations[-1] < 0.7 * durations[0]


def test_pieces_come_in_few_sizes():
    shares, rng, sizes = Shares(adaptive=True), random.Random(0), set()
    for seed in range(30):
        costs = [rng.choice([1, 1.5, 2, 5]) for _ in range(4)]
        plans, _ = play(shares, costs, 30, noise=0.1, seed=seed)
        sizes.update(size for pieces in plans for size in pieces.values())
    assert len(sizes) > 4 and all(size % 8 == 0 for size in sizes)


@pytest.mark.parametrize("costs", [[1], [1, 1, 1], [1, 3, 50, 1, 2], [1] * 9], ids=str)
def test_pieces_tile_the_batch_and_are_never_one_sample(costs):
    for largest in (2, 3, 7, 10, 33, 100):
        shares = Shares(adaptive=True)
        plans, _ = play(shares, costs, 60, size=largest)
        assert all(sum(p.values()) == largest and min(p.values()) >= 2 for p in plans)
        for size in range(1, largest + 1):
            starts, stops = zip(*shares.cut(size).values(), strict=True)
            assert (*starts, size) == (0, *stops)
            assert all(stop - start >= min(2, size) for start, stop in shares.cut(size).values())


@pytest.mark.parametrize("needed", [None, 1])
@pytest.mark.parametrize("costs", [[1, 30], [1, 3, 50, 1, 2], [1, 5, 5], [1] * 9], ids=str)
def test_batch_norm_keeps_its_rows_unless_an_even_cut_has_fewer(costs, needed):
    for largest in (12, 33, 64, 100, 256):
        shares, least = Shares(adaptive=True), max(2, min(16, largest // len(costs)))
        shares.least_rows = 16
        plans, durations = play(shares, costs, 300, size=largest, needed=needed)
        assert all(sum(p.values()) == largest and min(p.values()) >= least for p in plans)
        assert len(plans[0]) == min(len(costs), largest // 2)
        assert sorted(durations)[150] <= durations[0]
        for size in range(1, largest + 1):
            starts, stops = zip(*shares.cut(size).values(), strict=True)
            assert (*starts, size) == (0, *stops)
            rows = [b - a for a, b in shares.cut(size).values()]
            most = max(b - a for a, b in shares.cut(largest).values())
            assert max(rows) <= max(3, most + 1)  # or a short batch could run out of memory
            assert min(rows) >= min(least, size) or size > most


def test_a_slow_worker_gets_the_least_share_or_none_whichever_is_quicker():
    for cost, expected in (7.5, {0: 112, 1: 16}), (10, {0: 128}):
        shares = Shares(adaptive=True)
        shares.least_rows = 16
        play(shares, [1, cost], 60, size=128)
        sizes = {worker: stop - start for worker, (start, stop) in shares.cut(128).items()}
        assert sizes == expected


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_a_run_with_a_slow_worker_is_about_three_times_as_fast_as_with_equal_shares(strategy):
    def last_rounds(strategy):
        def pace(worker, piece, rng):
            return piece.span.size * (4 if worker == 1 else 1)

        cluster = run(strategy=strategy, sizes=(64,) * 36, passes=1, pace=pace, latency=0)
        updates = cluster.recorded("update")
        return updates[-1]["time"] - updates[-11]["time"]

    equal = strategy + ("," if ":" in strategy else ":") + "balance=false"
    assert last_rounds(equal) / last_rounds(strategy) >= 2.9


@pytest.mark.parametrize("victims", [(0,), (0, 2)], ids=str)
def test_a_benched_worker_still_applies_the_log_and_steps_in_for_the_dead(victims):
    cluster = run(
        workers=3,
        sizes=(48,) * 30,
        passes=1,
        pace=lambda worker, piece, rng: piece.span.size * (100 if worker == 1 else 1),
        deaths=dict.fromkeys(victims, ("computing", 20)),
    )
    assert cluster.died.keys() == set(victims)
    assert 1 not in [c["worker"] for c in cluster.recorded("update")[17]["contributions"]]
    assert [len(update) for update in cluster.workers[1].log] == [48] * 30


@pytest.mark.parametrize("shares", [(16, 16), (48, 16)], ids=str)
def test_a_worker_that_is_too_slow_for_batch_norms_least_share_is_found(shares):
    for cost, expected in (0.02, [1]), (0.002, []):
        stragglers = Stragglers()
        made = [
            Contribution(worker, rows, rows, rows, [], {}, busy=rows * seconds)
            for worker, (rows, seconds) in enumerate(zip(shares, [0.001, cost], strict=True))
        ]
        for _ in range(100):
            stragglers.observe(made, least_rows=16)
        assert stragglers.found()[0] == expected
