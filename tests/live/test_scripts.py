"""What ordinary scripts do around their loops: metrics, validation, best scores and own means."""

import math
import os
import re
import signal
import socket
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from live import cases
from live.interrupting import checkpoints, cut_power, once, wait_for
from live.launching import address, launch
from live.test_loop import CLOSE, learn, sgd_step
from live.test_resume import interrupt, resume
from torch.optim import lr_scheduler
from torch.utils.data import default_collate as collate

import paceline
from paceline.coordinator import saving

BATCHES = 4


def problem():
    torch.manual_seed(0)
    model = cases.mlp()
    loader = cases.shuffled(cases.points(8 * BATCHES), batch_size=8)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), loader


def reporting(dies=False, micro_batch=None):
    model, optimizer, loader = problem()
    names = set()
    with paceline.join(model, optimizer, micro_batch=micro_batch) as run:
        for epoch in run.epochs(2):
            for x, y in run.batches(loader):
                if dies and epoch == 1 and run.rank == 1 and once("death"):
                    os.kill(os.getpid(), signal.SIGKILL)
                run.step(run.backward(x, y, loss_fn=F.cross_entropy), size=len(x))
                names.add(tuple(sorted(run.metrics)))
    return sorted(names)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("sync", {"dies": True}), ("sync", {"micro_batch": 2}), ("diloco:steps=2", {})],
    ids=str,
)
def test_metrics_have_every_name_after_every_step(tmp_path, strategy, options):
    run = launch(tmp_path, reporting, 2, "--strategy", strategy, **options).finished()
    assert len(run.events("lost")) == options.get("dies", 0)
    assert run.results[0] == [("loss", "size")]


def test_a_metric_of_some_pieces_is_a_mean_over_those():
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer, micro_batch=3) as run:
        for x, y in run.batches(loader):
            loss = run.backward(x, y, loss_fn=F.cross_entropy)
            run.step(loss, **{"seven": 7.0} if len(x) == 2 else {})
        assert run.metrics["seven"] == pytest.approx(7.0)


def validating(steps, own_loop=False, after=0):
    model, optimizer, loader = problem()
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    held_out, found = (
        torch.utils.data.DataLoader(loader.dataset, 8, generator=torch.Generator()),
        [],
    )
    with paceline.join(model, optimizer, batch_scheduler=schedule) as run:
        for _ in range(2) if own_loop else run.epochs(2):
            for batch in run.batches(loader):
                learn(run, batch)
            with torch.no_grad():
                for batch in run.batches(held_out):
                    loss = cases.classification_loss(model, batch)
                    if steps:
                        run.step(loss)
            found.append((run.steps, optimizer.param_groups[0]["lr"], run.metrics["loss"]))
    return {"model": model.state_dict(), "found": found}


def plain_validating(steps):
    model, optimizer, loader = problem()
    schedule, found = lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for epoch in range(2):
        losses = []
        for batch in loader:
            losses.append(cases.classification_loss(model, batch).item())
            sgd_step(model, optimizer, batch)
            schedule.step()
        held_out = cases.classification_loss(model, loader.dataset[:]).item()
        loss = held_out if steps else sum(losses) / BATCHES
        found.append((BATCHES * (epoch + 1), optimizer.param_groups[0]["lr"], loss))
    return {"model": model.state_dict(), "found": found}


@pytest.mark.parametrize("steps", [True, False])
def test_validation_alone_is_no_training(steps, capsys):
    torch.testing.assert_close(validating(steps), plain_validating(steps), **CLOSE)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("sync", {"steps": True, "own_loop": True}),
        ("sync", {"steps": False}),
        ("sync:via=server", {"steps": True}),
    ],
    ids=str,
)
def test_nor_is_it_on_several_workers(tmp_path, strategy, options):
    run = launch(tmp_path, validating, 3, "--strategy", strategy, hosts="aab", **options).finished()
    for result in run.results.values():
        torch.testing.assert_close(result, plain_validating(options["steps"]), **CLOSE)
    assert [(e["epoch"], e["samples"]) for e in run.events("epoch")] == [(0, 32), (1, 32)]
    assert len(run.events("update")) == 2 * BATCHES
    assert "8 steps, 64 samples" in run.stderr and "dropped" not in run.stderr


@pytest.mark.parametrize("strategy", ["async", "diloco:steps=2", "gossip", "hogwild", "lbfgs"])
def test_nor_under_other_strategies(tmp_path, strategy):
    run = launch(tmp_path, validating, 2, "--strategy", strategy, steps=True).finished()
    model, _, loader = problem()
    model.load_state_dict(run.results[0]["model"])
    steps, rate, loss = run.results[0]["found"][-1]
    assert steps == 2 * BATCHES and len(run.events("epoch")) == 2
    assert rate == pytest.approx(0.1 * 0.9**steps)
    if strategy != "lbfgs":  # whose workers compute at the next trial point
        assert loss == pytest.approx(cases.classification_loss(model, loader.dataset[:]).item())


def test_a_script_that_forgets_to_step_is_still_told(capsys):
    model, optimizer, loader = problem()
    for backward, text in [(True, "nothing was trained"), (False, "no batch has made")]:
        with paceline.join(model, optimizer) as run:
            for batch in run.batches(loader):
                if backward:
                    cases.classification_loss(model, batch).backward()
        assert text in capsys.readouterr().err


def scoring(shape, name="best"):
    """Scores are high only before step 9 of the first launch, which dies at step 11."""
    model, optimizer, loader = problem()
    state, resumed = {name: 0.0}, Path("resumed").exists()

    def validate():
        score = 0.5 if resumed or run.steps > 8 else 0.6 + run.steps / 100
        if score > state[name]:
            state[name] = score
            with open("saved", "a") as file:
                print(score, file=file)

    def train(batches, every=0):
        for batch in batches:
            if run.steps == 11 and not resumed:
                wait_for(lambda: '"steps":11' in Path("run/events.jsonl").read_text())
                os.kill(os.getpid(), signal.SIGKILL)
            learn(run, batch)
            if every and run.every(every):
                validate()

    with paceline.join(model, optimizer, keep={"state": state}) as run:
        if shape == "streamed":
            validate()
            train(run.batches(loader, epochs=4), every=4)
        else:
            for _ in range(4) if shape == "own loop" else run.epochs(4):
                if shape == "first":
                    validate()
                train(run.batches(loader))
                if shape != "first":
                    validate()
    return state[name]


@pytest.mark.parametrize(
    ("shape", "name"),
    [("epochs", "accuracy"), ("first", "best"), ("own loop", "max_acc"), ("streamed", "best")],
)
def test_a_worse_model_is_never_saved_over_the_best(tmp_path, shape, name):
    flags = (1, "--checkpoint-every", "7steps")
    launch(tmp_path, scoring, *flags, shape=shape, name=name).failed_with("no worker")
    (tmp_path / "resumed").touch()
    run = resume(tmp_path, scoring, *flags, shape=shape, name=name).finished()
    saved = list(map(float, (tmp_path / "saved").read_text().split()))
    assert saved == sorted(saved) and saved[-1] == run.results[0] == pytest.approx(0.68)


def succeeded():
    """The main worker dies after it has had the best score, in mid-epoch."""
    model, optimizer, loader = problem()
    state = {"best": 0.0}
    with paceline.join(model, optimizer, keep={"state": state}) as run:
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                if run.steps == 4 and address() == 0 and once("death"):
                    os.kill(os.getpid(), signal.SIGKILL)
                learn(run, batch)
                if run.every(2):
                    state["best"] = max(state["best"], 1 / run.steps)
    return state["best"]


def test_nor_after_the_main_workers_death(tmp_path):
    flags = ("--strategy", "sync:balance=false", "--checkpoint-every", "never")
    run = launch(tmp_path, succeeded, 2, *flags).finished()
    assert [event["worker"] for event in run.events("lost")] == [0]
    assert run.results[1] == 1 / 2


def annealing(after=0):
    model, optimizer, loader = problem()
    state, used = {"max_noise": 1.0}, {}
    with paceline.join(model, optimizer, keep={"state": state}) as run:
        for epoch in run.epochs(3):
            state["max_noise"] /= 2
            used[epoch] = state["max_noise"]
            for batch in run.batches(loader):
                if after:
                    cut_power(run, after)
                learn(run, batch)
    return used


def test_a_setting_that_is_named_like_a_score_is_not_changed_twice(tmp_path):
    interrupt(tmp_path, annealing, 1, after=BATCHES + 2)
    assert resume(tmp_path, annealing, 1).finished().results[0] == {1: 0.25, 2: 0.125}


def patient(epochs):
    """Every second epoch improves, so a count of 2 means that one has been misjudged."""
    model, optimizer, loader = problem()
    state = {"best": 0.0, "bad": 0}
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=5)
    with paceline.join(model, optimizer, keep={"state": state}) as run:
        for epoch in run.epochs(epochs):
            for batch in run.batches(loader):
                learn(run, batch)
            cycle.step()
            score = 1.0 + epoch // 2
            if run.is_main:
                last = run.steps
            state["bad"] = 0 if score > state["best"] else state["bad"] + 1
            state["best"] = max(state["best"], score)
            if state["bad"] == 2:
                break
    return {"last": last, "epoch": epoch, **state}


def test_a_finished_function_has_its_last_epochs_variables_again(tmp_path):
    for epochs in (3, 5, 5):
        result = paceline.launch(lambda: patient(epochs), out=tmp_path, resume=True)  # noqa: B023
        best = 1.0 + (epochs - 1) // 2
        assert result == {"last": epochs * BATCHES, "epoch": epochs - 1, "best": best, "bad": 0}


def phases(after=0):
    """The first phase's body changes its batch, reads a metric and trains what is later frozen."""
    model, optimizer, loader = problem()
    loader.collate_fn = lambda rows: dict(enumerate(collate(rows)))
    with paceline.join(model, optimizer) as run:
        for _ in range(2):
            for batch in run.batches(loader):
                (loss := model[0](batch.pop(0)).square().mean()).backward()
                run.step(loss, size=loss)
                assert run.metrics["size"] > 0
        model[0].requires_grad_(False)
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                if after:
                    cut_power(run, after)
                learn(run, (batch[0], batch[1]))
    return model.state_dict()


def test_the_body_of_a_skipped_loop_runs_as_it_did(tmp_path):
    interrupt(tmp_path, phases, 1, after=3 * BATCHES + 2)
    torch.testing.assert_close(resume(tmp_path, phases, 1).finished().results[0], phases(), **CLOSE)


def averaging(epochs, shape="epochs", after=0, fails=False):
    """It keeps a mean of its own, which an empty loop would divide by zero."""
    model, optimizer, loader = problem()
    schedule, pieces = lr_scheduler.ExponentialLR(optimizer, 0.5), []
    if fails:
        saving._LITTLE = 0.0  # of a coordinator that shares its server's process

    def train(batches):
        losses = []
        for x, y in batches:
            if after:
                cut_power(run, after)
            losses.append(run.backward(x, y, loss_fn=F.cross_entropy))
            run.step(losses[-1])
        assert math.isfinite(sum(losses) / len(losses))
        schedule.step()

    with paceline.join(model, optimizer) as run:
        if shape == "streamed":
            train(run.batches(loader, epochs=epochs))
        for epoch in {"streamed": (), "own loop": range(epochs)}.get(shape, run.epochs(epochs)):
            train(run.batches(loader))
            pieces.append(epoch)
            if fails and epoch == epochs - 1 and once("failure"):
                wait_for(checkpoints)
                raise OSError("validation has failed")
    return {"model": model.state_dict(), "epochs": pieces, "lr": optimizer.param_groups[0]["lr"]}


def plain_averaging(epochs, streamed=False):
    model, optimizer, loader = problem()
    for epoch in range(epochs):
        for batch in loader:
            sgd_step(model, optimizer, batch)
        optimizer.param_groups[0]["lr"] *= 0.5 if not streamed or epoch == epochs - 1 else 1
    return {"model": model.state_dict(), "lr": optimizer.param_groups[0]["lr"]}


def assert_averaged(run, epochs, expected):
    result = run.finished().results[0]
    assert result.pop("epochs") == epochs
    torch.testing.assert_close(result, expected, **CLOSE)


def test_a_longer_run_goes_through_its_last_epoch_without_effect(tmp_path):
    launch(tmp_path, averaging, 2, epochs=2).finished()
    assert_averaged(resume(tmp_path, averaging, 2, epochs=4), [1, 2, 3], plain_averaging(4))


def test_the_code_after_the_last_batch_runs_again_if_it_has_failed(tmp_path):
    flags = (1, "--strategy", "sync:via=server")
    launch(tmp_path, averaging, *flags, epochs=2, fails=True).failed_with("validation has failed")
    assert checkpoints(tmp_path) == [2 * BATCHES]
    assert_averaged(resume(tmp_path, averaging, 2, epochs=3), [1, 2], plain_averaging(3))


def test_the_skipped_epochs_of_a_loop_of_its_own_are_not_empty(tmp_path):
    interrupt(tmp_path, averaging, 2, after=10, epochs=4, shape="own loop")
    run = resume(tmp_path, averaging, 2, epochs=4, shape="own loop")
    assert_averaged(run, [0, 1, 2, 3], plain_averaging(4))


def test_nor_is_a_stream_that_had_ended(tmp_path):
    for _ in range(2):
        result = paceline.launch(lambda: averaging(2, "streamed"), out=tmp_path, resume=True)
        assert result.pop("epochs") == []
        torch.testing.assert_close(result, plain_averaging(2, streamed=True), **CLOSE)


def numbered():
    model, optimizer, loader = problem()
    Path(f"pid-{address()}").write_text(str(os.getpid()))
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(range(1, 4)):
            for batch in run.batches(loader):
                if epoch == 2 and run.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                if epoch == 3:
                    wait_for(lambda: "samples/s" in Path("stderr").read_text())
                learn(run, batch)


def test_messages_give_machines_process_ids_and_the_scripts_epochs(tmp_path):
    run = launch(tmp_path, numbered, 2, hosts=["near", "far"]).finished()
    first, second = ((tmp_path / f"pid-{rank}").read_text() for rank in (0, 1))
    assert f"on near, worker 0 is pid {first}\n" in run.stderr
    assert re.search(rf"worker 1 is lost .* \[worker 1: pid {second} on far\]\n", run.stderr)
    assert f"(Killed) [worker 1: pid {second} on {socket.gethostname()}]\n" in run.stderr
    assert re.search(r"67%, epoch 2 of 1\.\.3, step 8", run.stderr)
