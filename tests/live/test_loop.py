"""What the calls on `Run` promise, with several workers."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from live import cases
from live.launching import address, launch
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.worker.data import order

# strategy, hosts
EXCHANGES = [("sync", "aaa"), ("sync", "aab"), ("sync:via=server", "aab")]
on_each_exchange = pytest.mark.parametrize(("strategy", "hosts"), EXCHANGES, ids=str)
CLOSE = {"rtol": 1e-9, "atol": 1e-11}


def sgd_step(model, optimizer, batch):
    cases.classification_loss(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def problem(count=80, width=16):
    torch.manual_seed(0)
    model = cases.mlp(width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, cases.shuffled(cases.points(count))


def learn(run, batch):
    run.step(run.backward(*batch, loss_fn=F.cross_entropy))


def breaking():
    model, optimizer, loader = problem(width=600)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    epochs = []
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(range(3, 10)):
            for batch in run.batches(loader):
                learn(run, batch)
                if run.steps == 2 or (run.steps == 5 and run.rank == 1):
                    break
                if run.steps == 12 and run.is_main:
                    run.stop()
            schedule.step()
            if run.rank == 0:
                model[0].bias.data.add_(1.0)
                optimizer.state[model[0].bias]["momentum_buffer"].zero_()
            epochs.append((epoch, run.steps))
    return {"model": model.state_dict(), "epochs": epochs}


@on_each_exchange
def test_break_ends_the_epoch_and_stop_the_run_for_all(tmp_path, strategy, hosts):
    strategy += f"{',' if ':' in strategy else ':'}balance=false"
    run = launch(tmp_path, breaking, 3, "--strategy", strategy, hosts=hosts).finished()
    model, optimizer, loader = problem(width=600)
    for count in (2, 3, 5, 2):
        for batch in itertools.islice(loader, count):
            sgd_step(model, optimizer, batch)
        optimizer.param_groups[0]["lr"] *= 0.5
        model[0].bias.data.add_(1.0)
        optimizer.state[model[0].bias]["momentum_buffer"].zero_()
    assert len(run.results) == 3
    for result in run.results.values():
        assert result["epochs"] == [(3, 2), (4, 5), (5, 10), (6, 12)]
        torch.testing.assert_close(result["model"], model.state_dict(), **CLOSE)
    assert run.events("epoch")[0]["dropped"] == {"epoch ended early": 48}


def streaming():
    order._MOST_SAMPLES = 160  # two epochs to a pass
    model, optimizer, loader = problem()
    snapshots, sevens = {}, []

    def evaluate(committed):
        assert not committed.training and not torch.is_grad_enabled()
        return {"norm": committed[0].weight.norm(), "noise": torch.rand(())}

    with paceline.join(model, optimizer, evaluate=evaluate) as run:
        batches = run.batches(loader, epochs=5)
        for batch in batches:
            learn(run, batch)
            if run.every(4):
                snapshots[run.steps] = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
                kept = copy.deepcopy(model.state_dict())  # as when validating an average
                model.load_state_dict({key: value * 0 for key, value in kept.items()})
                model.load_state_dict(kept)
            if run.every(7):
                sevens.append(run.steps)
    return {"length": len(batches), "snapshots": snapshots, "sevens": sevens, "main": run.is_main}


@on_each_exchange
def test_every_and_evaluate_see_the_committed_state(tmp_path, strategy, hosts):
    run = launch(tmp_path, streaming, 3, "--strategy", strategy, hosts=hosts).finished()
    model, optimizer, loader = problem()
    states = {0: copy.deepcopy([model.state_dict()])}
    for step, batch in enumerate((batch for _ in range(5) for batch in loader), 1):
        sgd_step(model, optimizer, batch)
        states[step] = copy.deepcopy([model.state_dict(), optimizer.state_dict()])

    main, *others = run.results.values()
    assert (main["length"], main["sevens"], main["main"]) == (25, [7, 14, 21], True)
    assert list(main["snapshots"]) == [4, 8, 12, 16, 20, 24]
    for step, (weights, state) in main["snapshots"].items():
        torch.testing.assert_close(weights, states[step][0], **CLOSE)
        torch.testing.assert_close(state["state"], states[step][1]["state"], **CLOSE)
    assert not any(other["snapshots"] or other["sevens"] or other["main"] for other in others)
    assert [event["epoch"] for event in run.events("epoch")] == [0, 1, 2, 3, 4]
    norms = {event["steps"]: event["metrics"]["norm"] for event in run.events("evaluation")}
    assert {0, 25} <= norms.keys()
    assert norms == pytest.approx({s: float(states[s][0]["0.weight"].norm()) for s in norms})


def normalised():
    torch.manual_seed(0)
    x = torch.randn(600, 4) * 3 + 5
    y = (x[:, 0] > x[:, 1]).long()
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    model.register_buffer("mask", torch.full((3,), -torch.inf))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(
            cases.shuffled([*zip(x, y, strict=True)], batch_size=60), epochs=16
        ):
            learn(run, batch)
    accuracy = (model.eval()(x).argmax(1) == y).float().mean()
    return {"model": model.state_dict(), "accuracy": float(accuracy)}


@pytest.mark.parametrize(
    ("strategy", "hosts"),
    [*EXCHANGES, ("smooth-switch:step=20,wait=false,lr_scale=1", "aab")],
    ids=str,
)
def test_batch_norm_evaluates_properly_after_the_block(tmp_path, strategy, hosts):
    run = launch(tmp_path, normalised, 3, "--strategy", strategy, hosts=hosts).finished()
    first = run.results[0]["model"]
    torch.testing.assert_close(first["0.running_mean"], torch.full((4,), 5.0), rtol=0.12, atol=0)
    torch.testing.assert_close(first["0.running_var"], torch.full((4,), 9.0), rtol=0.25, atol=0)
    assert first["mask"].isneginf().all()
    if strategy.startswith("sync"):
        assert first["0.num_batches_tracked"] == 160
    for result in run.results.values():
        assert result["accuracy"] > 0.95
        torch.testing.assert_close(result["model"], first, rtol=0, atol=0)


def own_batches(rank):
    generator = torch.Generator().manual_seed(rank)
    for _ in range((10, 7, 0)[rank]):
        size = 4 + 2 * rank
        x = torch.randn(size, 8, generator=generator, dtype=torch.float64)
        yield x, torch.randint(3, (size,), generator=generator)


def with_local_data():
    model, optimizer, _ = problem()
    seen = 0
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(2):
            for batch in run.batches(own_batches, local=True):
                learn(run, batch)
                seen += 1
    return {"model": model.state_dict(), "seen": seen, "steps": run.steps}


@pytest.mark.parametrize(("strategy", "hosts"), [*EXCHANGES, ("async", "aaa")], ids=str)
def test_workers_with_10_7_and_0_local_batches_finish(tmp_path, strategy, hosts):
    run = launch(tmp_path, with_local_data, 3, "--strategy", strategy, hosts=hosts).finished()
    assert [(r["seen"], r["steps"]) for r in run.results.values()] == [(20, 34), (14, 34), (0, 34)]
    expected = run.results[0]["model"]
    if strategy != "async":
        model, optimizer, _ = problem()
        for pair in [*itertools.zip_longest(own_batches(0), own_batches(1))] * 2:
            sgd_step(model, optimizer, [*map(torch.cat, zip(*filter(None, pair), strict=True))])
        expected = model.state_dict()
    for result in run.results.values():
        torch.testing.assert_close(result["model"], expected, **CLOSE)


def differing_starts():
    model, optimizer, loader = problem()
    stream = torch.get_rng_state()
    best = {"score": 0}
    if address() == 0:  # as if only the main worker had found a checkpoint
        sgd_step(model, optimizer, loader.dataset[:5])
        optimizer.param_groups[0]["lr"] = 0.05
    else:
        torch.manual_seed(100 + address())
        nn.init.normal_(model[0].weight)
    with paceline.join(model, optimizer, keep={"best": best}) as run:
        for batch in run.batches(loader):
            draws = [torch.rand(()).item(), float(np.random.rand()), random.random()]
            learn(run, batch)
        if run.is_main:
            best["score"] = 7
    return {"model": model.state_dict(), "draws": draws, "best": best, "stream": stream}


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_all_start_from_the_main_workers_state_with_streams_of_their_own(tmp_path, strategy):
    run = launch(tmp_path, differing_starts, 2, "--strategy", strategy).finished()
    model, optimizer, loader = problem()
    sgd_step(model, optimizer, loader.dataset[:5])
    optimizer.param_groups[0]["lr"] = 0.05
    for batch in loader:
        sgd_step(model, optimizer, batch)
    first, second = run.results.values()
    assert not set(first["draws"]) & set(second["draws"])
    assert second["best"] == {"score": 7}
    torch.testing.assert_close(second["model"], model.state_dict(), **CLOSE)


def skipping():
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer) as run:
        for x, y in run.batches(DataLoader(loader.dataset, batch_size=16)):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            if not (x == loader.dataset[40][0]).all(1).any():
                run.step(loss)
    return model.state_dict()


def test_a_piece_left_without_a_step_is_dropped_and_reported(tmp_path):
    run = launch(tmp_path, skipping, 2, "--strategy", "sync:balance=false", hosts="ab").finished()
    model, optimizer, loader = problem()
    for start, stop in [(0, 16), (16, 32), (32, 40), (48, 64), (64, 80)]:
        sgd_step(model, optimizer, loader.dataset[start:stop])
    torch.testing.assert_close(run.results[1], model.state_dict(), **CLOSE)
    assert run.events("epoch")[0]["dropped"] == {"left without run.step": 8}
    assert "8 samples were dropped" in run.stderr
