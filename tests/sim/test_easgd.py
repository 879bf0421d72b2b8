"""Elastic averaging, simulated and without a launcher, against plain PyTorch."""

import copy

import pytest
import torch
from live import local_models, replaying
from live.replaying import CLOSE, floats
from live.test_loop import learn, problem, sgd_step
from sim.simulating import CHANGING, UNEVEN, cluster, machines, simulate
from sim.test_replay import trained
from torch.nn.utils import parameters_to_vector

import paceline


@pytest.mark.parametrize("described", [UNEVEN, CHANGING], ids=["uneven", "changing"])
@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        ("easgd:steps=2", "adamw"),
        ("easgd:steps=1", "sparse"),
        ("easgd:steps=3,momentum=0.9", "sgd"),
        ("easgd:steps=2,beta=0.5", "frozen_later"),
        ("easgd:mode=sync,steps=1", "scheduled"),
        ("easgd:mode=sync,steps=2,momentum=0.5", "normed_without_momentum"),
        ("easgd:mode=lock-free,steps=2", "restarted"),
    ],
)
def test_the_log_explains_the_centre(tmp_path, strategy, name, described):
    run = trained(tmp_path, name, described, strategy)
    local_models.assert_explained(name, run.log, [run.result], exact=True)
    assert bool(run.events("lost")) == (described is CHANGING)


def test_sync_is_the_papers_formula_whatever_the_speeds(tmp_path):
    """Two workers, a meeting at every step, and nothing taken from the log."""
    case, alpha = replaying.build("sgd"), 0.9 / 2
    models = [copy.deepcopy(case.model) for _ in range(2)]
    for _ in range(replaying.EPOCHS):
        batches = list(case.loader)
        for pair in zip(batches[::2], batches[1::2], strict=True):
            for model, batch in zip(models, pair, strict=True):
                model.zero_grad()
                case.loss(model, batch).backward()
            for z, *xs in zip(*[m.parameters() for m in (case.model, *models)], strict=True):
                moves = [alpha * (x.data - z.data) for x in xs]
                for x, move in zip(xs, moves, strict=True):
                    x.data -= 0.1 * x.grad + move
                z.data += sum(moves)
    for described in (machines(2), cluster({}, {"compute": 3.0})):
        run = trained(tmp_path, "sgd", described, "easgd:mode=sync,steps=1,lr_scale=1")
        torch.testing.assert_close(run.result["model"], floats(case.model), **CLOSE)


def watched(live_epochs):
    """Each worker's weights at its last piece. After `live_epochs` all gradients are zero."""
    model, optimizer, loader = problem()
    batches, seen = list(loader), {}

    def own(rank):
        return batches[rank::2]

    with paceline.join(model, optimizer) as run:
        sums = []
        for epoch in run.epochs(5):
            first = {}
            for x, y in run.batches(own, local=True):
                seen[run.rank] = parameters_to_vector(model.parameters()).detach()
                first.setdefault(run.rank, seen[run.rank])
                if epoch < live_epochs:
                    learn(run, (x, y))
                else:
                    (loss := 0 * model(x).sum()).backward()
                    run.step(loss)
            sums.append((sum(first.values()), parameters_to_vector(model.parameters()).detach()))
            if epoch + 1 == live_epochs:
                optimizer.state.clear()
    return sums, seen


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_without_gradients_the_sum_of_centre_and_workers_is_conserved(tmp_path, mode):
    described = cluster({}, {"compute": 1.7})
    run = simulate(tmp_path, lambda: watched(1), described, f"easgd:mode={mode},steps=2")
    workers, centres = zip(*run.finished().result[0], strict=True)
    assert not torch.allclose(centres[0], centres[1])
    for epoch in range(2, 5):
        total = workers[epoch] + centres[epoch - 1]
        torch.testing.assert_close(total, workers[1] + centres[0], **CLOSE)


def test_without_a_spring_workers_are_independent_runs(tmp_path):
    run = simulate(tmp_path, lambda: watched(5), machines(2), "easgd:beta=0,steps=2").finished()
    for rank, weights in run.result[1].items():
        model, optimizer, loader = problem()
        for batch in (list(loader)[rank::2] * 5)[:-1]:
            sgd_step(model, optimizer, batch)
        torch.testing.assert_close(weights, parameters_to_vector(model.parameters()), **CLOSE)


def test_lock_free_without_overlapping_writes_is_async(tmp_path):
    described = cluster({}, {"compute": 1.7}, {"compute": 0.6})
    own, plain = (
        trained(tmp_path, "normed", described, f"easgd:mode={mode},steps=2").result
        for mode in ("lock-free", "async")
    )
    torch.testing.assert_close(own, plain, **CLOSE)


@pytest.mark.parametrize("mode", ["async", "sync", "lock-free"])
def test_without_a_launcher_it_is_a_cluster_of_one(tmp_path, mode):
    strategy = paceline.EASGD(mode=mode, steps=3)
    run = trained(tmp_path, "normed", machines(1), str(strategy))
    local_models.assert_explained("normed", run.log, [run.result], exact=True)
    torch.testing.assert_close(replaying.train("normed", strategy=strategy), run.result, **CLOSE)


def test_alpha_follows_the_number_of_live_workers(tmp_path):
    run = trained(tmp_path, "sgd", cluster({}, {}, {"die": 2.5}), "easgd:steps=1")
    assert {c["alpha"] for c in run.contributions()} == {0.9 / 3, 0.9 / 2}
