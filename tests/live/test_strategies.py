"""Whatever order a relaxed run took, replaying its log in plain PyTorch gives its weights."""

import copy

import pytest
import torch
from live import cases
from live.launching import launch
from live.speeds import report_seconds_a_row
from live.test_loop import CLOSE, learn, problem, sgd_step
from torch.utils.data import DataLoader

import paceline

BATCH = 7  # and so the last batch is smaller


def rising(t):
    return 1 + (t >= 10) + (t >= 25)


def relaxed(own_function=False):
    model, optimizer, loader = problem(count=200)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    strategy = paceline.SmoothSwitch(schedule=rising) if own_function else "sync"
    with paceline.join(
        model, optimizer, strategy=strategy, batch_scheduler=schedule, clip_norm=1.0
    ) as run:
        for batch in run.batches(DataLoader(loader.dataset, BATCH), epochs=2):
            learn(run, batch)
    return model.state_dict()


def replay(updates, summed):
    model, optimizer, loader = problem(count=200)
    batches = [*DataLoader(loader.dataset, BATCH)] * 2
    versions = [copy.deepcopy(model)]
    for update in updates:
        contributions = update["contributions"]
        samples = sum(contribution["samples"] for contribution in contributions)
        for contribution in contributions:
            read = versions[-1 - contribution["staleness"]]
            loss = cases.classification_loss(read, batches[contribution["span"][0]])
            loss = loss if summed else loss * contribution["samples"] / samples
            gradients = torch.autograd.grad(loss, list(read.parameters()))
            for p, gradient in zip(model.parameters(), gradients, strict=True):
                p.grad = gradient if p.grad is None else p.grad + gradient
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        (group,) = optimizer.param_groups
        group["lr"] = (rate := group["lr"]) * update.get("lr_scale", [1])[0]
        optimizer.step()
        optimizer.zero_grad()
        group["lr"] = rate * 0.97 ** len(contributions)
        versions.append(copy.deepcopy(model))
    return model.state_dict()


@pytest.mark.parametrize(
    ("strategy", "servers", "hosts", "summed"),
    [
        ("async", 1, "aaa", False),
        ("async", 3, "abb", False),
        ("smooth-switch:step=10", 2, "aab", True),
        ("smooth-switch:step=8,schedule=linear,wait=false,buffer=mean", 2, "aab", False),
        ("smooth-switch:step=8,schedule=exponential,wait=false,count=updates", 1, "aaa", True),
        (None, 1, "aaa", True),
    ],
)
def test_the_log_explains_the_weights(tmp_path, strategy, servers, hosts, summed):
    flags = ["--servers", servers, *(["--strategy", strategy] if strategy else [])]
    run = launch(tmp_path, relaxed, 3, *flags, hosts=hosts, own_function=not strategy).finished()
    updates = run.events("update")
    assert any(c["staleness"] for update in updates for c in update["contributions"])
    thresholds = [update["k"] for update in updates]
    assert (thresholds[0], max(thresholds)) == (1, 1 if strategy == "async" else 3)
    if strategy:
        assert "takes the place of the script's sync" in run.stderr
    for weights in run.results.values():
        torch.testing.assert_close(weights, replay(updates, summed), **CLOSE)


def unsplit():
    model, optimizer, loader = problem(count=100)
    with paceline.join(model, optimizer, strategy=paceline.Sync(split=False)) as run:
        for batch in run.batches(DataLoader(loader.dataset, 8)):
            assert len(batch[0]) in (8, 4)
            learn(run, batch)
    return model.state_dict()


def test_without_splitting_an_update_takes_a_batch_from_each_worker(tmp_path):
    run = launch(tmp_path, unsplit, 3, hosts="aab").finished()
    model, optimizer, loader = problem(count=100)
    for batch in DataLoader(loader.dataset, 24):
        sgd_step(model, optimizer, batch)
    torch.testing.assert_close(run.results[0], model.state_dict(), **CLOSE)


def paced():
    """Worker 2 is hopeless, and worker 1 four times slower."""
    model, optimizer, loader = problem(count=48 * 40)
    with paceline.join(model, optimizer) as run:
        report_seconds_a_row(run, 1, 4, 50)
        for batch in run.batches(DataLoader(loader.dataset, 48)):
            learn(run, batch)
    return model.state_dict()


def test_work_follows_speed_and_the_result_does_not(tmp_path):
    run = launch(tmp_path, paced, 3).finished()
    pieces = {c["worker"]: c["samples"] for c in run.events("update")[21]["contributions"]}
    assert pieces.keys() == {0, 1}
    assert pieces[0] >= 2 * pieces[1]
    assert "worker 2 is too slow to help" in run.stderr
    model, optimizer, loader = problem(count=48 * 40)
    for batch in DataLoader(loader.dataset, 48):
        sgd_step(model, optimizer, batch)
    torch.testing.assert_close(run.results[2], model.state_dict(), **CLOSE)
