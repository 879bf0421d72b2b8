"""`adaptive`: its arithmetic against an oracle, and what it is for."""

from functools import partial

import pytest
import torch
from live import adaptive_rule, replaying
from live.replaying import CLOSE
from sim.simulating import CHANGING, ERRATIC, machines, simulate
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.optim.rule import inner
from paceline.worker import leases


@pytest.mark.parametrize("workers", [1, 3, 13])
@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        ("adaptive", "crowded"),
        ("adaptive", "scheduled"),
        ("adaptive", "sparse"),
        ("adaptive", "adagrad"),
        ("adaptive:look_ahead=false", "crowded"),
    ],
)
def test_the_log_explains_the_weights(tmp_path, strategy, name, workers):
    cluster = machines(workers, **ERRATIC)
    run = simulate(tmp_path, partial(replaying.train, name), cluster, strategy).finished()
    expected, ks = adaptive_rule.replay(name, run.log)
    torch.testing.assert_close(run.result["model"], expected, **CLOSE)
    if name == "crowded" and workers > 1:
        assert len(set(ks)) > 2


@pytest.mark.parametrize("name", ["crowded", "scheduled"])
def test_a_worker_may_round_otherwise_than_its_server(tmp_path, monkeypatch, name):
    monkeypatch.setattr(leases, "inner", lambda *vectors: inner(*vectors) * (1 + 1e-15))
    run = simulate(tmp_path, partial(replaying.train, name), machines(2, **ERRATIC), "adaptive")
    expected, _ = adaptive_rule.replay(name, run.finished().log)
    torch.testing.assert_close(run.result["model"], expected, **CLOSE)


def test_without_a_launcher_it_is_one_simulated_worker(tmp_path):
    run = simulate(tmp_path, partial(replaying.train, "scheduled"), machines(1), "adaptive")
    alone = replaying.train("scheduled", strategy="adaptive")
    torch.testing.assert_close(alone, run.finished().result, **CLOSE)


def quadratic(rate, start, batches=1500, scale=1.0, silent=0, faint=0.0):
    """The loss is (w - x)^2 / 2 for x of mean 0. The first `silent` batches count `faint`ly."""
    model = torch.nn.Linear(1, 20, bias=False).double()
    torch.nn.init.constant_(model.weight, start)
    x = torch.randn(batches, 20, 1, dtype=torch.float64)
    weights = torch.where(torch.arange(batches) < silent, faint, 1.0)
    loader = DataLoader(TensorDataset(x - x.mean(0), weights))
    with paceline.join(model, torch.optim.SGD(model.parameters(), rate / scale)) as run:
        for target, counts in run.batches(loader):
            loss = scale * counts * (model.weight - target).square().sum() / 2
            loss.backward()
            run.step(loss)
    return float(model.weight.detach().square().mean().sqrt())


def thresholds(tmp_path, cluster, strategy="adaptive", **problem):
    run = simulate(tmp_path, partial(quadratic, **problem), cluster, strategy).finished()
    return [update["k"] for update in run.events("update")], run.result


def test_k_stays_low_on_a_slope_and_rises_in_noise(tmp_path):
    cluster = machines(24, **ERRATIC)
    slope, _ = thresholds(tmp_path, cluster, rate=1e-4, start=100.0)
    noise, _ = thresholds(tmp_path, cluster, rate=0.3, start=0.0)
    assert set(slope) == {3}
    assert noise[0] == 3 and 4 <= noise[-1] <= 24


def test_it_converges_at_a_rate_at_which_async_diverges(tmp_path):
    cluster, problem = machines(24, **ERRATIC), {"rate": 0.2, "start": 5.0}
    assert thresholds(tmp_path, cluster, **problem)[1] < 1
    assert thresholds(tmp_path, cluster, "async:lr_scale=1", **problem)[1] > 100
    assert thresholds(tmp_path, cluster, "async", **problem)[1] < 1


def test_the_scale_of_the_loss_does_not_matter(tmp_path):
    problem = {"rate": 0.2, "start": 5.0, "batches": 300}
    (ks, far), (scaled_ks, scaled_far) = (
        thresholds(tmp_path, machines(16, **ERRATIC), scale=scale, **problem) for scale in (1, 1e-6)
    )
    assert ks == scaled_ks and far == pytest.approx(scaled_far, rel=1e-6)


@pytest.mark.parametrize("faint", [0.0, 1e-3])
def test_small_gradients_at_first_do_not_shorten_the_later_ones_for_good(tmp_path, faint):
    problem = {"rate": 0.1, "start": 5.0, "batches": 250, "silent": 50, "faint": faint}
    assert thresholds(tmp_path, machines(4), **problem)[1] < 1


def test_k_follows_deaths_and_joins(tmp_path):
    run = simulate(tmp_path, partial(replaying.train, "normed"), CHANGING, "adaptive").finished()
    assert run.events("lost") and run.events("joined")
    assert [event["samples"] for event in run.events("epoch")] == [94, 94]
    doomed = machines(40, die=2.5).workers[:39] + machines(1).workers
    ks, _ = thresholds(tmp_path, type(CHANGING)(doomed), rate=0.1, start=1.0, batches=120)
    assert ks[0] == 5 and ks[-1] == 1
