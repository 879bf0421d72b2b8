"""Under the simulator a script computes what it would by itself, and keeps the same promises."""

import itertools
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from live import cases, replaying
from live.replaying import CLOSE, checksum, floats
from live.test_loop import learn, problem, sgd_step
from sim.simulating import CHANGING, ERRATIC, UNEVEN, cluster, machines, simulate
from torch import nn
from torch.utils.data import DataLoader

import paceline

DEVIATING = ["async:look_ahead=true", "downpour:fetch=3,push=2", "lbfgs", "diloco:steps=4"]
DEVIATING += ["easgd:steps=2", "gossip"]
FAMILIES = ["sync", "softsync", "backup", "ssp:bound=1", "hogwild", *DEVIATING]


@pytest.mark.parametrize(
    "name",
    [
        "momentum",
        "adamw",
        "branches",
        "sparse",
        "loader_processes",
        "own_optimizer",
        "edits",
        "lars",
    ],
)
def test_sync_is_one_process_though_the_main_worker_dies(tmp_path, name):
    described = cluster({"die": 0.9}, ERRATIC, {"speed": 0.5}, {"join": 1.5})
    run = simulate(tmp_path, partial(cases.train, name), described).finished()
    assert run.events("lost") and run.events("joined")
    cases.assert_matches_plain({0: run.result}, name)


def with_dropout():
    """Nothing here is seeded."""
    model = nn.Sequential(nn.Linear(8, 6), nn.Dropout(), nn.Linear(6, 3)).double()
    data, initial, orders = cases.points(40), floats(model), []

    class Noted(torch.utils.data.RandomSampler):
        def __iter__(self):
            orders.append([*super().__iter__()])
            yield from orders[-1]

    with paceline.join(model, torch.optim.SGD(model.parameters(), 0.1, 0.5)) as run:
        for _ in run.epochs(3):
            for batch in run.batches(DataLoader(data, 4, sampler=Noted(data))):
                learn(run, batch)
    return {"initial": initial, "orders": orders, "final": floats(model)}


@pytest.mark.parametrize("strategy", ["sync", "downpour:push=2"])
def test_a_seed_decides_everything(tmp_path, strategy):
    one, same, other = (simulate(tmp_path, with_dropout, UNEVEN, strategy, s) for s in (1, 1, 2))
    assert one.finished().log == same.log and one.lines[:-1] == same.lines[:-1]
    torch.testing.assert_close(one.result, same.result, rtol=0, atol=0)
    assert one.seconds != other.seconds and one.result["orders"] != other.result["orders"]


def test_strategies_start_from_the_same_weights_and_see_the_same_order(tmp_path):
    first, *others = (simulate(tmp_path, with_dropout, CHANGING, s).result for s in FAMILIES)
    assert len({tuple(order) for order in first["orders"]}) == 3
    for other in others:
        assert other["orders"] == first["orders"]
        torch.testing.assert_close(other["initial"], first["initial"], rtol=0, atol=0)


def test_sync_averages_batch_statistics_by_weight(tmp_path):
    run = simulate(tmp_path, partial(replaying.train, "normed"), machines(2), "sync:balance=false")
    case, updates = replaying.build("normed"), iter(run.finished().events("update"))
    for epoch in range(replaying.EPOCHS):
        for x, y in case.loader:
            before, means = {k: v.clone() for k, v in case.model.named_buffers()}, Counter()
            for _, start, stop in [c["span"] for c in next(updates)["contributions"]]:
                case.model.load_state_dict(before, strict=False)
                share = (stop - start) / len(y)
                (case.loss(case.model, (x[start:stop], y[start:stop])) * share).backward()
                for name, buffer in case.model.named_buffers():
                    means[name] = means[name] + share * buffer
            case.model.load_state_dict(means, strict=False)
            case.optimizers[0].step()
            case.optimizers[0].zero_grad()
        case.between(epoch, True)
    torch.testing.assert_close(run.result["model"], floats(case.model), **CLOSE)


@pytest.mark.parametrize(
    "strategy",
    ["sync", "softsync", "dc-asgd", "downpour:push=2", "lbfgs", "diloco:steps=2", "easgd"],
)
def test_a_scaler_changes_nothing_until_it_overflows(tmp_path, strategy):
    def train(scaled, overflow_at=None):
        model, optimizer, loader = problem()
        scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2, enabled=scaled)
        with paceline.join(model, optimizer, scaler=scaler) as run:
            for number, batch in enumerate(run.batches(loader, epochs=3)):
                loss = run.backward(*batch, loss_fn=F.cross_entropy)
                if number == overflow_at:
                    model[0].bias.grad.fill_(torch.inf)
                run.step(loss)
        return floats(model)

    plain, scaled, spoiled = (
        simulate(tmp_path, partial(train, *arguments), UNEVEN, strategy).finished()
        for arguments in [(False,), (True,), (True, 1)]
    )
    torch.testing.assert_close(scaled.result, plain.result, **CLOSE)
    assert all(value.isfinite().all() for value in spoiled.result.values())
    assert any("loss scale overflow" in event["dropped"] for event in spoiled.events("epoch"))


@pytest.mark.parametrize("strategy", FAMILIES)
def test_break_leaves_the_committed_model_and_stop_ends_the_run(tmp_path, strategy):
    def train():
        model, optimizer, loader = problem(count=320)
        left = []
        with paceline.join(model, optimizer, evaluate=lambda m: {"sum": checksum(m)}) as run:
            for epoch in run.epochs(9):
                for number, batch in enumerate(run.batches(loader)):
                    learn(run, batch)
                    if epoch == 2 and number == 10:
                        left.append(checksum(model))
                        break
                    if epoch == 3 and number == 10:
                        run.stop()
                if epoch == 2:  # before any call on the run
                    left.append(checksum(model))
                    model[0].bias.data.fill_(0.25)
                    assert run.is_main and (model[0].bias == 0.25).all()
        return epoch, left

    run = simulate(tmp_path, train, UNEVEN, strategy, evaluate_every=1e-4).finished()
    epoch, (inside, outside) = run.result
    assert epoch == 3 and [bool(e["dropped"]) for e in run.events("epoch")] == [0, 0, 1, 1]
    assert (inside != outside) == (strategy in DEVIATING)
    if strategy == "lbfgs":
        assert outside in [e["metrics"]["sum"] for e in run.events("evaluation")]


@pytest.mark.parametrize("strategy", DEVIATING)
def test_every_is_refused_where_it_would_change_the_gradient(tmp_path, strategy):
    def train(place):
        model, optimizer, loader = problem()
        with paceline.join(model, optimizer) as run:
            for batch in run.batches(loader, epochs=4):
                place == "before" and run.every(1)
                loss = run.backward(*batch, loss_fn=F.cross_entropy)
                place == "between" and run.every(1)
                run.step(loss)
        return floats(model)

    before, between, never = (
        simulate(tmp_path, partial(train, place), machines(2), strategy)
        for place in ("before", "between", None)
    )
    before.failed_with("Call run.every after run.step")
    torch.testing.assert_close(between.finished().result, never.result, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", FAMILIES)
def test_each_worker_gets_its_own_local_data(tmp_path, strategy):
    def train(factory=True):
        model, optimizer, loader = problem()
        batches, owners = list(loader), Counter()
        data = (lambda rank: [(*b, rank) for b in batches[: 2 * rank]]) if factory else batches
        with paceline.join(model, optimizer) as run:
            for *batch, owner in run.batches(data, local=True, epochs=2):
                owners[owner, run.rank] += 1
                learn(run, batch)
        return owners, floats(model)

    owners, weights = simulate(tmp_path, train, machines(3), strategy).finished().result
    assert owners == {(1, 1): 4, (2, 2): 8}
    if strategy == "sync":
        model, optimizer, loader = problem()
        batches = list(loader)
        for pair in itertools.zip_longest(batches[:2] * 2, batches[:4] * 2):
            sgd_step(model, optimizer, [*map(torch.cat, zip(*filter(None, pair), strict=True))])
        torch.testing.assert_close(weights, floats(model), **CLOSE)
        simulate(tmp_path, partial(train, False), machines(3)).failed_with("Pass a function")


def test_loader_processes_load_each_sample_once(tmp_path):
    loads = torch.zeros(80).share_memory_()

    class Counted(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            loads[index] += 1
            return super().__getitem__(index)

    def train():
        model, optimizer, loader = problem()
        loader = DataLoader(Counted(*loader.dataset.tensors), 4, num_workers=1)
        with paceline.join(model, optimizer) as run:
            for batch in run.batches(loader):
                learn(run, batch)

    simulate(tmp_path, train, machines(4), "async").finished()
    assert (loads == 1).all()
