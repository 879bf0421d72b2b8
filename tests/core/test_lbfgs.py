"""Sandblaster: its rounds and races, and its search against L-BFGS on plain vectors."""

import math
from statistics import mean

import numpy as np
import pytest
from core.checks import chances, check_run_state, dropped, random_deaths
from core.harness import run
from core.script import Script
from core.tensors import loss_of

from paceline.coordinator import messages as m
from paceline.coordinator.quasi_newton import LineSearchResult, Search
from paceline.coordinator.tally import DUPLICATE


def answer(script, worker, finite=True):
    script.say(-1, m.Contribution(worker, 4, 4.0, 1.0, [0], {"loss": 1.0}, finite=finite))


def lent(script, worker):
    spans = [said.grant.span for said in script.got(-1, m.Release) if said.worker == worker]
    return [span and span.batch for span in spans]


def committed(script):
    updates = [event for event in script.events if event["event"] == "update"]
    return [[(c["worker"], c["span"].batch) for c in u["contributions"]] for u in updates]


def test_a_round_is_an_epoch_and_is_judged_by_its_own_loss(monkeypatch):
    judged, rule = [], Search.rule
    monkeypatch.setattr(Search, "rule", lambda *a: judged.append(a[1:]) or rule(*a))
    races = 0
    for seed in range(12):
        judged.clear()
        cluster = run(
            seed,
            strategy="lbfgs",
            epochs=3,
            prefetch=seed % 3,
            deaths=random_deaths(seed),
            exit_status=chances(nan=0.1, half=0.1),
        )
        check_run_state(cluster)
        epochs = [{(number, batch // 7) for number, batch, _ in update} for update in cluster.log]
        assert epochs == [{(number, epoch)} for number in range(2) for epoch in range(3)]
        for version, (update, (loss, products, _)) in enumerate(
            zip(cluster.log, judged, strict=True)
        ):
            assert loss == pytest.approx(mean(map(loss_of, update)))
            assert products == [(1 + 2) * (version + 1)]
            assert {cluster.computed_on[sample] for sample in update} == {version}
        assert cluster.shards[0].rulings == cluster.shards[1].rulings
        races += len(cluster.recorded("discarded"))
    assert races > 12


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_the_first_answer_wins_and_the_second_is_waste(first, second):
    script = Script("lbfgs").join().begin([4])
    assert lent(script, 0) == lent(script, 1) == [0]
    answer(script, first)
    assert committed(script) == [[(first, 0)]]
    answer(script, second)
    assert committed(script) == [[(first, 0)]] and lent(script, second) == [0, None]
    [waste] = [event for event in script.events if event["event"] == "discarded"]
    assert (waste["worker"], waste["reason"]) == (second, DUPLICATE)


def test_a_straggler_delays_no_round():
    def pace(worker, piece, rng):
        return 1 if worker else 1000

    cluster = run(strategy="lbfgs", passes=1, epochs=3, pace=pace, latency=0)
    check_run_state(cluster)
    assert cluster.recorded("epoch")[-1]["time"] < 12 and not dropped(cluster)


def test_a_span_whose_racer_dies_is_raced_for_again_and_not_queued():
    script = Script("lbfgs", workers=3).join().begin([4])
    assert lent(script, 2) == []
    script.kill(0)
    assert lent(script, 2) == [0]
    answer(script, 2)
    assert committed(script) == [[(2, 0)]] and lent(script, 2) == [0, None]


def test_a_round_waits_for_a_spoiled_span_that_only_an_overtaken_worker_may_redo():
    script = Script("lbfgs").join().begin([4, 4])
    answer(script, 0)
    answer(script, 0, finite=False)  # racing worker 1 for its batch
    assert not committed(script)
    answer(script, 1)
    assert lent(script, 1) == [1, 1] and lent(script, 0) == [0, 1]
    answer(script, 1)
    assert committed(script) == [[(0, 0), (1, 1)]]


def test_an_exception_in_a_race_that_is_lost_costs_only_that_worker():
    script = Script("lbfgs").join().begin([4])
    answer(script, 1)
    script.say(0, m.Raised("MemoryError", False, "samples 0 to 4"))
    assert script.live == [1] and script.coordinator.outcome is None


def quadratic(w):
    scales = np.logspace(0, 2, len(w))
    return scales @ w**2 / 2, scales * w


def rosenbrock(w):
    gap, gradient = w[1:] - w[:-1] ** 2, np.zeros_like(w)
    gradient[:-1] = -400 * w[:-1] * gap - 2 * (1 - w[:-1])
    gradient[1:] += 200 * gap
    return 100 * gap @ gap + np.sum((1 - w[:-1]) ** 2), gradient


def wavy(w):
    """Concave where it starts, so that its first pairs have s.y < 0."""
    return np.sum(np.cos(w / 4)), -np.sin(w / 4) / 4


def plain(function, w, history):
    """Nocedal and Wright's algorithm 7.4 with backtracking. Yields each point that it tries."""
    yield w
    (loss, g), pairs = function(w), []
    while True:
        q, alphas = -g, []
        for s, y in reversed(pairs):
            alphas.append(s @ q / (s @ y))
            q = q - alphas[-1] * y
        if pairs:
            q = q * (pairs[-1][0] @ pairs[-1][1]) / (pairs[-1][1] @ pairs[-1][1])
        else:
            q = q / max(1, np.linalg.norm(g))
        for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
            q = q + (alpha - y @ q / (s @ y)) * s
        while True:
            yield w + q
            new_loss, new_g = function(w + q)
            if new_loss <= loss + 1e-4 * (g @ q):
                break
            q = q * np.clip(-(g @ q) / (2 * (new_loss - loss - g @ q)), 0.1, 0.5)
        if q @ (new_g - g) > 0:
            pairs = [*pairs, (q, new_g - g)][-history:]
        w, loss, g = w + q, new_loss, new_g


def sharded(function, w, history, shards, verdicts):
    """The shards' half, as `quasi_newton` describes it. Yields each point that it tries."""
    search, pairs, step, old = Search(history), [], 0 * w, None
    while True:
        yield w + step
        loss, g = function(w + step)
        basis = np.array([g] if old is None else [*pairs, step, g - old, g, old])
        gram = sum(part @ part.T for part in np.array_split(basis, shards, axis=1))
        verdict, *coefficients = search.rule(float(loss), gram.flatten().tolist())
        verdicts.append(verdict)
        if verdict == LineSearchResult.TAKE_AND_REMEMBER:
            pairs = [*pairs, step, g - old][-2 * history :]
        if verdict == LineSearchResult.START_AGAIN:
            pairs, old = [], None
        elif verdict != LineSearchResult.REFUSE:
            w, old = w + step, g
        step = coefficients @ basis


@pytest.mark.parametrize(("history", "shards"), [(1, 1), (3, 2), (10, 5)])
@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (quadratic, LineSearchResult.TAKE_AND_REMEMBER),
        (rosenbrock, LineSearchResult.REFUSE),
        (wavy, LineSearchResult.TAKE),
    ],
)
def test_the_search_tries_the_points_that_plain_lbfgs_does(function, verdict, history, shards):
    start, verdicts = np.random.default_rng(0).normal(size=8), []
    ours = sharded(function, start, history, shards, verdicts)
    for _, expected in zip(range(30), plain(function, start, history), strict=False):
        np.testing.assert_allclose(next(ours), expected, rtol=1e-6, atol=1e-6)
    assert verdict in verdicts[1:]


@pytest.mark.parametrize("function", [quadratic, rosenbrock])
def test_the_search_converges_and_then_stays(function):
    points = sharded(function, np.full(4, 0.5), 10, 2, [])
    for _ in range(300):
        point = next(points)
    assert function(point)[0] < 1e-20


@pytest.mark.parametrize("loss", [2.0, math.inf, math.nan])
def test_the_search_starts_again_if_no_step_is_short_enough(loss):
    search = Search(3)
    search.rule(1.0, [1.0])
    basis = np.array([[-1.0], [0.0], [1.0], [1.0]])
    rulings = [search.rule(loss, (basis @ basis.T).flatten().tolist()) for _ in range(8)]
    assert [ruling[0] for ruling in rulings] == [LineSearchResult.REFUSE] * 7 + [
        LineSearchResult.START_AGAIN
    ]
    assert all(0.1 <= ruling[1] <= 0.5 for ruling in rulings[:-1])


def test_a_pair_whose_length_underflows_is_not_remembered():
    search = Search(3)
    search.rule(1.0, [1.0])
    basis = np.array([[-1.0], [-1e-170], [1e-170], [2e-170]])
    assert search.rule(0.0, (basis @ basis.T).flatten().tolist())[0] == LineSearchResult.TAKE


def test_a_trial_that_lost_samples_is_refused_however_low_its_loss():
    basis = np.array([[-1.0], [-0.5], [0.5], [1.0]])
    products = (basis @ basis.T).flatten().tolist()
    for samples, verdict in (
        (100, LineSearchResult.TAKE_AND_REMEMBER),
        (90, LineSearchResult.REFUSE),
    ):
        search = Search(3)
        search.rule(1.0, [1.0], 100)
        assert search.rule(0.1, products, samples)[0] == verdict
