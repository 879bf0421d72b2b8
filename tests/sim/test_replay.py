"""Each strategy's simulated run, against its log replayed in plain PyTorch."""

from functools import partial

import pytest
import torch
from live import replaying
from live.replaying import CLOSE, EPOCHS, floats
from sim.simulating import CHANGING, UNEVEN, machines, simulate
from torch.utils.data import DataLoader

ROWS = [
    ("async", "scheduled"),
    ("async", "normed"),
    ("async:max_staleness=1", "scheduled"),
    ("async:look_ahead=true", "scheduled"),
    ("async:look_ahead=true", "normed"),
    ("async:look_ahead=true", "frozen_later"),
    ("smooth-switch:step=6,look_ahead=true", "scheduled"),
    ("backup", "scheduled"),
    ("backup:spare=2", "normed"),
    ("ssp:bound=1", "scheduled"),
    ("ssp:bound=0,look_ahead=true", "normed"),
    ("softsync", "scheduled"),
    ("softsync", "sparse"),
    ("softsync:n=2,look_ahead=true", "normed"),
    ("softsync:n=2,damp=false,max_staleness=1", "adagrad"),
    ("dc-asgd", "sgd"),
    ("dc-asgd:strength=3", "scheduled"),
    ("dc-asgd:adaptive=true", "normed"),
    ("dc-asgd:adaptive=true", "sparse"),
    ("dc-asgd:adaptive=true,look_ahead=true,max_staleness=3", "scheduled"),
    ("downpour", "scheduled"),
    ("downpour:fetch=2,push=3", "adagrad"),
    ("downpour:fetch=2,push=3", "normed"),
    ("downpour:fetch=3,push=2,look_ahead=true", "normed"),
    ("downpour:fetch=4,push=50", "normed"),
    ("downpour:fetch=3,push=2", "sparse"),
    ("downpour:fetch=2,push=2,max_staleness=1", "sgd"),
    ("hogwild", "scheduled"),
    ("hogwild", "restarted"),
    ("hogwild:max_staleness=2", "sparse"),
]


def trained(tmp_path, name, cluster, strategy):
    return simulate(tmp_path, partial(replaying.train, name), cluster, strategy).finished()


@pytest.mark.parametrize("cluster", [UNEVEN, CHANGING], ids=["uneven", "changing"])
@pytest.mark.parametrize(("strategy", "name"), ROWS)
def test_the_log_explains_the_weights(tmp_path, strategy, name, cluster):
    run = trained(tmp_path, name, cluster, strategy)
    replaying.assert_explained(name, run.log, [run.result], exact=True)
    assert bool(run.events("lost")) == (cluster is CHANGING)
    largest = max(c["staleness"] for c in run.contributions())
    limit = 0 if "backup" in strategy else run.events("start")[0]["options"]["max_staleness"]
    if limit is None:
        assert largest
    else:
        assert largest <= limit and run.events("discarded")


def serial(name):
    case = replaying.build(name)
    for epoch in range(EPOCHS):
        for batch in case.loader:
            case.loss(case.model, batch).backward()
            if limit := case.options.get("clip_norm"):
                torch.nn.utils.clip_grad_norm_(case.model.parameters(), limit)
            case.optimizers[0].step()
            case.optimizers[0].zero_grad()
            if "batch_scheduler" in case.options:
                case.options["batch_scheduler"].step()
        case.between(epoch, True)
    return floats(case.model)


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        ("async:look_ahead=true", "scheduled"),
        ("backup", "scheduled"),
        ("ssp", "normed"),
        ("softsync", "scheduled"),
        ("dc-asgd:adaptive=true", "scheduled"),
        ("hogwild", "normed"),
        ("downpour", "scheduled"),
        ("downpour", "adagrad"),
        # With plain SGD, the worker's copy and the server take the same steps.
        ("downpour:fetch=3,push=1", "normed_without_momentum"),
        ("downpour:fetch=4,push=4", "normed_without_momentum"),
        ("downpour:fetch=50,push=50", "normed_without_momentum"),
    ],
)
def test_one_worker_is_the_serial_optimizer_with_or_without_a_launcher(tmp_path, strategy, name):
    simulated = trained(tmp_path, name, machines(1), strategy).result
    alone = replaying.train(name, strategy=strategy)
    torch.testing.assert_close(simulated["model"], serial(name), **CLOSE)
    torch.testing.assert_close(alone, simulated, **CLOSE)


@pytest.mark.parametrize("strategy", ["softsync:n=4,damp=false", "dc-asgd:strength=0,lr_scale=1"])
def test_at_its_limit_a_strategy_is_async(tmp_path, strategy):
    own, plain = (trained(tmp_path, "scheduled", UNEVEN, s) for s in (strategy, "async:lr_scale=1"))
    torch.testing.assert_close(own.result, plain.result, **CLOSE)


@pytest.mark.parametrize(("strategy", "summed"), [("ssp:bound=0", True), ("backup:spare=0", False)])
def test_at_its_limit_a_strategy_is_synchronous(tmp_path, strategy, summed):
    run = trained(tmp_path, "sgd", UNEVEN, f"{strategy},lr_scale=1")
    case = replaying.build("sgd")
    for _ in range(EPOCHS):
        for batches in DataLoader(
            list(case.loader), 4, collate_fn=list, generator=torch.Generator()
        ):
            samples = sum(len(y) for _, y in batches)
            for batch in batches:
                (case.loss(case.model, batch) * (summed or len(batch[1]) / samples)).backward()
            case.optimizers[0].step()
            case.optimizers[0].zero_grad()
    torch.testing.assert_close(run.result["model"], floats(case.model), **CLOSE)


@pytest.mark.parametrize(
    ("strategy", "workers", "for_sgd", "for_adam"),
    [
        ("async", 2, 1, 1),
        ("async", 5, 1 / 4, 1 / 2),
        ("hogwild", 5, 1 / 4, 1 / 2),
        ("downpour:push=2", 5, 1 / 4, 1 / 2),
        ("ssp:lr_scale=0.3", 5, 0.3, 0.3),
        ("smooth-switch:start=2,increment=0", 9, 1 / 8, 1 / 2),
        ("smooth-switch:start=2,increment=0,buffer=mean", 9, 1 / 4, 1 / 2),
        ("smooth-switch:start=5", 5, 1 / 4, 1),
    ],
)
def test_the_rate_is_divided_by_the_staleness(tmp_path, strategy, workers, for_sgd, for_adam):
    run = trained(tmp_path, "sgd", machines(workers), strategy)
    assert {tuple(event["lr_scale"]) for event in run.events("update")} == {(for_sgd, for_adam)}


def test_the_rate_of_backup_rises_to_the_root_of_its_batches(tmp_path):
    updates = trained(tmp_path, "crowded", machines(5), "backup").events("update")
    assert [updates[n]["lr_scale"] for n in (0, -1)] == [[1, 1], [2, 2]]


def test_downpour_keeps_its_periods_and_flushes_at_the_end_of_an_epoch(tmp_path):
    run = trained(tmp_path, "sgd", machines(2), "downpour:fetch=2,push=3")
    assert [len(u["contributions"]) for u in run.events("update")] == [3, 3, 3, 3, 1, 1] * EPOCHS
    own = [c for c in run.contributions() if c["worker"] == 0][:7]
    assert [bool(c["received"]) for c in own] == [True, False] * 3 + [True]
    assert [bool(c["sent"]) for c in own] == [False, False, True] * 2 + [True]
