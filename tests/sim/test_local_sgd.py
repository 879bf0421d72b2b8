"""Local SGD and DiLoCo, simulated and without a launcher, against plain PyTorch."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from live import cases, local_models, replaying
from live.replaying import CLOSE
from live.test_loop import learn, problem
from sim.simulating import CHANGING, UNEVEN, cluster, machines, simulate
from sim.test_replay import serial, trained

import paceline


@pytest.mark.parametrize("described", [UNEVEN, CHANGING], ids=["uneven", "changing"])
@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        ("local-sgd:steps=2", "scheduled"),
        ("local-sgd:steps=2", "sparse"),
        ("local-sgd:steps=3,balance=false", "normed"),
        ("local-sgd:steps=2", "restarted"),
        ("diloco:steps=2", "adamw"),
        ("diloco:steps=2", "normed"),
        ("diloco:steps=2,via=allreduce", "normed"),
        ("diloco:steps=1,outer_lr=0.4,outer_momentum=0.5", "frozen_later"),
        ("diloco:steps=2,balance=false", "adagrad"),
    ],
)
def test_the_log_explains_the_weights(tmp_path, strategy, name, described):
    run = trained(tmp_path, name, described, strategy)
    local_models.assert_explained(name, run.log, [run.result], exact=True)
    assert bool(run.events("lost")) == (described is CHANGING)


@pytest.mark.parametrize("name", ["momentum", "adamw", "branches", "sparse", "edits", "lars"])
def test_one_worker_is_the_plain_loop_down_to_the_optimizers_state(name):
    """The schedule, too, moves with each inner step."""
    cases.assert_matches_plain({0: cases.train(name, strategy="local-sgd:steps=3")}, name)


def test_with_one_step_and_plain_sgd_it_is_synchronous(tmp_path):
    own, plain = (
        trained(tmp_path, "sgd", UNEVEN, s).result["model"]
        for s in ("local-sgd:steps=1,lr_scale=1", "sync:split=false")
    )
    torch.testing.assert_close(own, plain, **CLOSE)


def test_a_scale_is_a_higher_rate_that_the_script_does_not_see():
    def final(rate, strategy):
        case = replaying.build("adamw")
        (optimizer,) = case.optimizers
        for group in optimizer.param_groups:
            group["lr"] = rate
        with paceline.join(case.model, optimizer, strategy=strategy, **case.options) as run:
            for batch in run.batches(case.loader):
                run.step(run.backward(*batch, loss_fn=F.cross_entropy))
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate * 0.97 ** len(case.loader))
        return replaying.floats(case.model)

    torch.testing.assert_close(final(0.01, "local-sgd:lr_scale=3"), final(0.03, "sync"), **CLOSE)


@pytest.mark.parametrize(
    ("strategy", "workers", "local", "largest"),
    [("local-sgd:steps=8", 4, False, 2), ("gossip", 10, False, 3), ("easgd", 2, True, 1)],
)
def test_the_rate_warms_up_to_the_root_of_the_workers(tmp_path, strategy, workers, local, largest):
    def train():
        model, optimizer, loader = problem(count=64)
        batches = list(loader) * (10 * workers)
        source = (lambda rank: batches[rank::workers]) if local else batches
        with paceline.join(model, optimizer) as run:
            for batch in run.batches(source, local=local, check_data=False):
                learn(run, batch)

    run = simulate(tmp_path, train, machines(workers), strategy).finished()
    scales = [record["lr_scale"] for record in run.contributions()]
    assert (scales[0], scales[-1], max(scales)) == (1, largest, largest)
    if strategy.startswith("local-sgd"):  # a quarter of the warm-up in each round
        assert scales == [1 + number // 32 / 4 for number in range(160)]


def test_an_outer_rate_of_one_without_momentum_is_plain_averaging(tmp_path):
    outer = paceline.DiLoCo(steps=3, outer_lr=1, outer_momentum=0)
    own, plain = (trained(tmp_path, "adamw", UNEVEN, s) for s in (str(outer), "local-sgd:steps=3"))
    torch.testing.assert_close(own.result, plain.result, **CLOSE)
    torch.testing.assert_close(
        replaying.train("adamw", strategy=outer)["model"], serial("adamw"), **CLOSE
    )


@pytest.mark.parametrize(("balance", "steps", "seconds"), [(True, [8, 2], 8), (False, [5, 5], 20)])
def test_a_slow_worker_takes_fewer_steps(tmp_path, balance, steps, seconds):
    described = cluster({}, {"compute": 4.0})
    run = trained(tmp_path, "sgd", described, f"local-sgd:steps=5,balance={balance}")
    first = run.events("update")[0]
    assert Counter(c["worker"] for c in first["contributions"]) == dict(enumerate(steps))
    assert first["time"] == seconds
    for way in ("sent", "received"):
        assert sum(bool(c[way]) for c in first["contributions"]) == 2


def test_the_schedule_counts_every_workers_steps_and_never_goes_back(tmp_path):
    run = trained(tmp_path, "scheduled", machines(2), "local-sgd:steps=4")
    positions = [c["scheduled"] for c in run.contributions()]
    assert sorted(positions) == [0, 0, *range(1, 7), 8, 8, *range(9, 13)] + [
        14 + p for p in (0, 0, *range(1, 7), 8, 8, *range(9, 13))
    ]

    def ending(described):
        def train():
            cases.train("momentum")  # its OneCycleLR raises if it is stepped too often

        return simulate(tmp_path, train, described, "local-sgd:steps=2").finished()

    assert ending(cluster({}, {"die": 1.5})).events("lost")


def test_the_loss_scale_grows_with_the_inner_steps():
    model, optimizer, loader = problem(count=128)
    scaler = torch.amp.GradScaler("cpu", 1.0, growth_interval=2)
    with paceline.join(model, optimizer, scaler=scaler, strategy="local-sgd:steps=4") as run:
        for batch in run.batches(loader):
            run.step(run.backward(*batch, loss_fn=F.cross_entropy))
    assert scaler.get_scale() == 2.0 ** (len(loader) // 2)


def test_rounds_that_an_epoch_or_a_break_cuts_short_are_remarked_on(tmp_path):
    run = trained(tmp_path, "sgd", machines(2), "diloco")
    assert len(run.events("update")) == replaying.EPOCHS
    assert any("no round had more than 7 of its 32 steps" in line for line in run.lines)

    def train(epochs, last):
        model, optimizer, loader = problem(count=64)
        with paceline.join(model, optimizer) as run:
            for number, batch in enumerate(run.batches(loader, epochs=epochs)):
                learn(run, batch)
                if number == last:
                    break

    streamed, left = (
        simulate(tmp_path, partial(train, 6, last), machines(2), "diloco:steps=6").finished()
        for last in (None, 8)
    )
    assert [len(update["contributions"]) for update in streamed.events("update")] == [12, 12]
    assert not streamed.events("remark")
    assert any("before workers had pushed" in line for line in left.lines)


@pytest.mark.parametrize(
    "text", ["local-sgd:steps=0", "diloco:outer_momentum=1", "gossip:lr_scale=0"]
)
def test_options_out_of_range_are_refused(text):
    with pytest.raises(paceline.UsageError, match=r"must be (at least|finite and above 0)"):
        paceline.join(*problem()[:2], strategy=text)
