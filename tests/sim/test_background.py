"""`delayed`, `streaming-diloco` and `auto` in the simulator: their weights, times and choices."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from background.training import BATCHES, EPOCHS, ROWS, build, expected, one_model, train
from live.launching import launch
from pytest import approx
from sim.simulating import cluster, machines, simulate

import paceline
from paceline.cluster.description import Delay, NetworkLink

EXACT = "bits=32,balance=false"
FAR = NetworkLink(latency=0.25)  # an exchange takes two crossings of 0.5 s


@pytest.mark.parametrize("form", ["own", "run"])
@pytest.mark.parametrize(
    ("strategy", "rule"),
    [
        ("delayed:", {"steps": 1, "delay": 2, "adam": True}),
        ("delayed:delay=0,", {"steps": 1, "delay": 0}),
        (
            "streaming-diloco:steps=3,outer_lr=0.8,outer_momentum=0.3,",
            {"steps": 3, "delay": 2, "momentum": 0.3, "outer_lr": 0.8, "mix": 0.5, "adam": True},
        ),
    ],
)
def test_the_weights_are_those_of_the_rule(tmp_path, strategy, rule, form):
    script = partial(train, form, adam=rule.get("adam", False))
    run = simulate(tmp_path, script, machines(3, link=FAR), strategy + EXACT).finished()
    torch.testing.assert_close(run.result["model"], expected(3, **rule), rtol=0, atol=1e-5)
    assert sorted(run.result["seen"]) == sorted([*range(ROWS * BATCHES)] * EPOCHS)


def clipped():
    model, optimizer, _, loader = build(adam=True, norm=True)
    run = paceline.join(model, optimizer)
    for _ in run.epochs(2):
        for x, y, _ in run.batches(loader):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    return {"model": model.state_dict()}


def test_so_are_they_those_of_a_live_run_with_rounding_clipping_and_batch_norm(tmp_path):
    strategy = "streaming-diloco:steps=3,balance=false"
    live = one_model(launch(tmp_path, clipped, 2, "--strategy", strategy, hosts="ab"))
    run = simulate(tmp_path, clipped, machines(2), strategy).finished()
    torch.testing.assert_close(run.result["model"], live["model"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("delay", "step"), [(0, 0.25 + 1), (1, 1.25 / 2), (3, 1.25 / 4), (4, 0.25)]
)
def test_a_worker_waits_only_for_a_mean_that_is_late(tmp_path, delay, step):
    described, script = machines(4, link=FAR), partial(train, epochs=1)
    run = simulate(tmp_path, script, described, f"delayed:delay={delay}").finished()
    times = [update["time"] for update in run.events("update")]
    assert (times[13] - times[1]) / 12 == approx(step)
    assert run.seconds >= times[-1] + 1.5  # the last exchange, and its confirmation


def test_a_link_that_cannot_keep_up_sets_the_pace(tmp_path):
    described, script = machines(2, link=NetworkLink(100.0)), partial(train, epochs=1)
    run = simulate(tmp_path, script, described, f"delayed:{EXACT}").finished()
    times, size = (
        [update["time"] for update in run.events("update")],
        run.contributions()[-1]["sent"],
    )
    assert times[-1] - times[-2] == approx(size / 100) and size > 4 * 93


def test_a_servers_link_carries_the_fragments_of_all_others(tmp_path):
    described, script = machines(4, link=NetworkLink(100.0)), partial(train, epochs=1)
    run = simulate(tmp_path, script, described, f"delayed:via=server,{EXACT}").finished()
    times, size = [u["time"] for u in run.events("update")], run.contributions()[-1]["sent"]
    assert times[-1] - times[-2] == approx(3 * size / 100) and 4 * 93 < size < 6 * 93


def test_workers_make_up_for_each_others_delays(tmp_path):
    described = machines(4, compute=0.4, delay=Delay.constant(1.0, 0.2))
    sync, delayed = (
        simulate(tmp_path, train, described, each).finished().seconds
        for each in ("sync:balance=false", "delayed:delay=8,balance=false")
    )
    assert delayed < 0.8 * sync


@pytest.mark.parametrize("form", ["own", "run"])
@pytest.mark.parametrize("strategy", ["delayed", "streaming-diloco:steps=3", "auto"])
def test_deaths_and_joins_cost_no_sample_and_little_loss(tmp_path, strategy, form):
    far = {"link": FAR}
    described = cluster(far | {"die": 2.1}, far, far | {"die": 24.0}, far | {"join": 9.0})
    script = partial(train, form, adam=True, epochs=4)
    run = simulate(tmp_path, script, described, strategy).finished()
    assert [event["worker"] for event in run.events("lost") + run.events("joined")] == [0, 2, 3]
    assert [event["samples"] for event in run.events("epoch")] == [ROWS * BATCHES] * 4
    assert any(each["worker"] == 3 for each in run.contributions())
    undisturbed = simulate(tmp_path, script, cluster(far, far, far), strategy).finished()
    assert run.result["loss"] < 1.15 * undisturbed.result["loss"]


def test_the_last_survivor_goes_on_with_its_own_weights(tmp_path):
    described = cluster({"link": FAR}, {"link": FAR, "die": 0.1})
    run = simulate(tmp_path, partial(train, adam=True), described, "delayed").finished()
    torch.testing.assert_close(run.result["model"], train(adam=True)["model"])


def test_auto_is_sync_on_a_fast_link_and_hides_a_far_one(tmp_path):
    near = simulate(tmp_path, train, machines(4, link=NetworkLink(1e9, 1e-4)), "auto").finished()
    torch.testing.assert_close(near.result["model"], train()["model"])
    assert sum("auto has chosen --strategy sync, since" in line for line in near.lines) == 1

    far = simulate(tmp_path, train, machines(4, link=FAR), "auto").finished()
    [said] = [line for line in far.lines if "auto has" in line]
    chosen = "streaming-diloco:steps=6,delay=5,bits=4"
    assert f"chosen --strategy {chosen}, since a step computes for 250 ms" in said
    pinned = simulate(tmp_path, train, machines(4, link=FAR), chosen)
    torch.testing.assert_close(far.result["model"], pinned.result["model"], rtol=0, atol=0)
    assert far.events("update")[BATCHES - 1]["time"] == approx(BATCHES / 4)


def test_a_run_that_is_stopped_has_been_evaluated_on_the_way(tmp_path):
    def script():
        model, optimizer, _, loader = build()
        x, y, _ = loader.dataset.tensors

        def evaluate(model):
            return {"loss": F.cross_entropy(model(x), y)}

        with paceline.join(model, optimizer, evaluate=evaluate) as run:
            for inputs, targets, _ in run.batches(loader, epochs=9):
                run.step(run.backward(inputs, targets, loss_fn=F.cross_entropy))
        return evaluate(model)["loss"].item()

    run = simulate(tmp_path, script, machines(3, link=FAR), "streaming-diloco", duration=20.0)
    losses = [event["metrics"]["loss"] for event in run.finished().events("evaluation")]
    assert losses[0] > losses[5] > losses[-2] and run.result < 0.5 * losses[0]


def test_a_paced_run_with_links_is_refused(tmp_path):
    (file := tmp_path / "far.toml").write_text('[workers]\ncount = 2\nlatency = "20ms"\n')
    run = launch(tmp_path, train, None, "--cluster", file, "--strategy", "delayed")
    assert run.status and "Use paceline simulate" in run.stderr


def test_a_body_that_counts_its_batches_is_refused(tmp_path):
    def script():
        model, optimizer, _, loader = build()
        for number, (x, y, _) in enumerate(paceline.join(model, optimizer).batches(loader)):
            optimizer.param_groups[0]["lr"] = 0.01 * (number + 1)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    simulate(tmp_path, script, machines(2), "delayed").failed_with("Use a scheduler")
