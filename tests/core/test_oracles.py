"""The relaxed strategies against what can be worked out on paper."""

import math
from statistics import mean

import pytest
from core.checks import buffers, one_pass, staleness
from core.harness import run

from paceline.errors import UsageError
from paceline.strategies.smooth_switch import SmoothSwitch, tabulate


def fixed(k, **options):
    return SmoothSwitch(start=k, increment=0, **options)


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"buffer": "mean"}], ids=str)
def test_a_threshold_of_one_is_async(options):
    smooth, plain = one_pass(fixed(1, **options), 40), one_pass("async", 40)
    assert smooth.log == plain.log
    assert staleness(smooth) == staleness(plain) and max(staleness(plain)) > 0


def test_a_threshold_of_n_with_waiting_is_synchronous():
    smooth = one_pass(fixed(4, buffer="mean"), 42)
    assert smooth.log == one_pass("sync:split=false", 42).log
    assert set(staleness(smooth)) == {0}


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_round_robin_async_settles_at_n_minus_one(workers):
    cluster = one_pass("async", 30, workers=workers, pace=lambda *_: 1, latency=0)
    assert staleness(cluster) == [*range(workers), *[workers - 1] * (30 - workers)]


@pytest.mark.parametrize("k", [2, 3, 6])
@pytest.mark.parametrize("wait", [True, False])
def test_mean_staleness_at_a_fixed_threshold(k, wait):
    cluster = one_pass(fixed(k, wait=wait), 360, workers=6)
    assert mean(staleness(cluster)) == pytest.approx((6 - k if wait else 6 - 1) / k, rel=0.04)


@pytest.mark.parametrize("wait", [True, False])
def test_the_threshold_never_exceeds_the_live_workers(wait):
    deaths = {1: ("computing", 3), 3: ("computing", 8)}
    cluster = one_pass(fixed(9, wait=wait), 60, deaths=deaths)
    live, thresholds = 4, set()
    for event in cluster.events:
        live -= event["event"] == "lost"
        if event["event"] == "update":
            assert event["k"] == live
            thresholds.add(live)
    assert thresholds == {4, 3, 2}


@pytest.mark.parametrize("count", ["gradients", "updates"])
@pytest.mark.parametrize(
    ("options", "closed_form"),
    [
        ({"step": 7}, lambda t: 1 + t // 7),
        ({"step": 9, "start": 2, "increment": 3}, lambda t: 2 + 3 * (t // 9)),
        ({"step": 4, "cap": 3}, lambda t: min(3, 1 + t // 4)),
        ({"step": 8, "schedule": "exponential"}, lambda t: math.floor(2 ** (t / 8))),
        ({"schedule": lambda t: 1 + math.sqrt(t)}, lambda t: 1 + math.isqrt(t)),
        ({}, lambda t: 1 + t // 10),  # the harness has a learning rate of 0.5
    ],
    ids=["step", "start and increment", "cap", "exponential", "function", "default"],
)
def test_buffers_follow_the_schedule(options, closed_form, count):
    cluster = one_pass(SmoothSwitch(count=count, **options), 100, workers=6)
    expected, t = [], 0
    while left := 100 - sum(expected):
        expected.append(min(closed_form(t), 6, left))
        t += expected[-1] if count == "gradients" else 1
    assert [len(buffer) for buffer in buffers(cluster)] == expected


def test_the_linear_schedule_is_met_on_average():
    cluster = one_pass("smooth-switch:schedule=linear,step=16,count=updates", 150, workers=6)
    sizes = [len(buffer) for buffer in buffers(cluster)][:-1]
    assert len(sizes) > 48
    for updates in range(len(sizes)):
        assert sum(sizes[:updates]) == math.floor(sum(1 + t / 16 for t in range(updates)))


def test_the_count_runs_on_from_pass_to_pass():
    cluster = run(strategy="smooth-switch:step=6", sizes=(2,) * 6, passes=3)
    assert [len(buffer) for buffer in buffers(cluster)] == [1] * 6 + [2] * 3 + [3] * 2


@pytest.mark.parametrize(("rate", "period"), [(0.01, 500), (0.03, 167), (20, 1)])
def test_the_default_period_is_five_over_the_learning_rate(rate, period):
    assert SmoothSwitch()._resolved(rate).step == period
    assert SmoothSwitch(step=3)._resolved(rate).step == 3


@pytest.mark.parametrize("rate", [None, 0.0])
def test_without_a_learning_rate_the_period_must_be_given(rate):
    with pytest.raises(UsageError, match="smooth-switch:step=500"):
        SmoothSwitch()._resolved(rate)


def test_a_function_becomes_the_counts_at_which_it_rises():
    assert tabulate(lambda t: min(4, 1 + t // 1000)) == [1000, 2000, 3000]
    assert tabulate(lambda t: 3) == [0, 0]
    assert tabulate(lambda t: 1 if t < 50 else math.exp(1000))[:2] == [50, 50]


def test_a_function_that_falls_is_refused():
    with pytest.raises(UsageError, match="never falls"):
        tabulate(lambda t: 3 if t < 10 else 1)
