"""A script's plain variables go on after a resume, a join or a dropped batch, as in one process."""

import copy
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from live.interrupting import checkpoints, cut_power, die
from live.launching import address, launch
from own_loop.scripts.common import mlp, points
from torch.utils.data import DataLoader

import paceline

BATCHES = 5  # of an epoch
calls = 0


def build(plain, fault):
    """Without paceline, `run` has the same names, and passes everything on."""
    torch.manual_seed(0)
    model, loader = mlp(), DataLoader(points(12 * BATCHES), 12, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    if plain:
        return model, optimizer, loader, SimpleNamespace(epochs=range, batches=iter)
    run = paceline.join(model, optimizer)
    if fault:
        how, steps = fault
        model.register_forward_pre_hook(
            lambda *_: cut_power(run, steps) if how == "resume" else die(run, 0, steps)
        )
    return model, optimizer, loader, run


def smoothing():
    global calls
    calls += 1
    return 1 / (1 + calls)


def counting(plain=False, fault=None, epochs=3, own_epochs=False):
    """It counts in every way. A first loop leaves a number from which the second starts."""
    global calls
    model, optimizer, loader, run = build(plain, fault)
    calls = warm = 0
    for x, y in run.batches(loader):
        warm += 1
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) / warm).backward()
        optimizer.step()
    offset, step, decay, state = 2 * warm, 0, 1.0, SimpleNamespace(odd=False)
    scale, history = torch.ones((), dtype=torch.float64), ()
    for _ in range(epochs) if own_epochs else run.epochs(epochs):
        rate, seen = decay / (offset + step), 0
        for i, (x, y) in enumerate(run.batches(loader), 1):
            step, seen, state.odd = step + 1, seen + 1, not state.odd
            scale *= 0.99
            optimizer.param_groups[0]["lr"] = rate * (1 + state.odd) / seen
            (scale * F.cross_entropy(model(x), y, label_smoothing=smoothing())).backward()
            if i % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        decay *= 0.9 + i / step / 10
        history += (step,)
    return model.state_dict(), step, decay, calls, history


def assert_plain(run, function, **arguments):
    expected = function(plain=True, **arguments)
    for result in run.finished().results.values():
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-10)


def interrupt(folder, function, steps, **arguments):
    flags = "--checkpoint-every", f"{steps}steps"
    launch(folder, function, 2, *flags, fault=("resume", steps), **arguments)
    assert (folder / "fired-power").exists() and checkpoints(folder)[-1] == steps
    (folder / "resumed").touch()


@pytest.mark.parametrize("own_epochs", [False, True], ids=["run.epochs", "range"])
@pytest.mark.parametrize("steps", [13, 15], ids=["mid-epoch", "last batch"])
def test_after_a_resume(tmp_path, steps, own_epochs):
    interrupt(tmp_path, counting, steps, own_epochs=own_epochs)
    assert_plain(launch(tmp_path, counting, 3, "--resume", own_epochs=own_epochs), counting)


@pytest.mark.parametrize("own_epochs", [False, True], ids=["run.epochs", "range"])
def test_when_a_finished_run_goes_on_for_more_epochs(tmp_path, own_epochs):
    launch(tmp_path, counting, 2, epochs=2, own_epochs=own_epochs).finished()
    run = launch(tmp_path, counting, 2, "--resume", epochs=4, own_epochs=own_epochs)
    assert_plain(run, counting, epochs=4)
    assert run.events("update")[-1]["steps"] == len(run.events("update")) == 5 * BATCHES


def joining(plain=False, fault=None):
    """The loss does not depend on the rows, so a lost worker's rows may join any batch."""
    model, optimizer, loader, run = build(plain, fault)
    step = 0
    for _ in run.epochs(3):
        for i, _ in enumerate(run.batches(loader)):
            step += 1
            (model(torch.ones(1, 8, dtype=torch.float64)).square().mean() / step).backward()
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict(), step


def test_in_a_worker_that_joins(tmp_path):
    flags = "--max-restarts", 1, "--min-workers", 3
    run = launch(tmp_path, joining, 3, *flags, fault=("join", 7))
    assert (tmp_path / "fired-0").exists() and len(run.results) == 3
    assert_plain(run, joining)


def dropping(plain=False, fault=None, leaves=False):
    model, optimizer, loader, run = build(plain, fault)
    bad = loader.dataset[17][0]
    before = between = after = skipped = 0
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            before += 1
            if (x == bad).all(1).any():
                skipped += 1
                if leaves:
                    break
                continue
            between += 1
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) / (before + between + after + skipped)).backward()
            optimizer.step()
            after += 1
    return model.state_dict(), before, between, after, skipped


def test_after_a_batch_that_one_worker_has_dropped(tmp_path):
    assert dropping(plain=True)[1:] == (10, 8, 8, 2)
    assert_plain(launch(tmp_path, dropping, 3), dropping)


def test_and_after_one_at_which_it_has_left_the_loop(tmp_path):
    assert dropping(plain=True, leaves=True)[-1] == 2
    assert_plain(launch(tmp_path, dropping, 3, leaves=True), dropping, leaves=True)


def endless(plain=False, fault=None):
    model, optimizer, loader, run = build(plain, fault)

    def batches():
        while True:
            yield from run.batches(loader)

    step, data = 0, batches()
    while step < 14:
        x, y = next(data)
        step += 1
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) / step).backward()
        optimizer.step()
    data.close()
    return model.state_dict(), step


def test_in_a_while_loop_that_calls_next(tmp_path):
    interrupt(tmp_path, endless, 7)
    assert_plain(launch(tmp_path, endless, 2, "--resume"), endless)


def accumulating(plain=False, fault=None, form="at the top"):
    """As nanoGPT, with random batches. It may also fetch each batch at the end of the last."""
    model, optimizer, loader, run = build(plain, fault)

    def get_batch():
        return loader.dataset[torch.randint(len(loader.dataset), (12,))]

    def backward(batch, weight):
        x, y = batch or next(data)
        (weight * F.cross_entropy(model(x), y)).backward()

    data = iter(run.batches(iter(get_batch, None)))
    step, batch = 0, next(data) if form == "at the end" else None
    while step < 6:
        optimizer.param_groups[0]["lr"], weight = 0.1 / (1 + step), 1 + step
        for part in range(3):
            backward(batch, weight + part)
            batch = batch and next(data)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    return model.state_dict(), step


@pytest.mark.parametrize(("form", "steps"), [("at the top", 7), ("at the end", 9)])
def test_and_in_one_that_calls_it_several_times_for_a_step(tmp_path, form, steps):
    interrupt(tmp_path, accumulating, steps, form=form)
    run = launch(tmp_path, accumulating, 2, "--resume", form=form)
    assert_plain(run, accumulating, form=form)


def edited(fault=None, version="step"):
    model, optimizer, loader, run = build(False, fault)
    source = f"""
def train():
    {version} = logged = 0
    for _ in run.epochs(2):
        for x, y in run.batches(loader):
            {"logged += 1; print(logged)" if version == "step" else ""}
            {version} += 1
            (F.cross_entropy(model(x), y) / {version}).backward()
            optimizer.step()
train()
"""
    variables = {"run": run, "model": model, "optimizer": optimizer, "loader": loader, "F": F}
    exec(source, variables | {"__name__": "script"})


def test_a_counter_that_has_been_renamed_is_refused(tmp_path):
    interrupt(tmp_path, edited, 7)
    launch(tmp_path, edited, 2, "--resume", version="turn").failed_with(
        "counts with `turn`", "`step` of train (7)", "Give it its old name"
    )


def with_objects(fault=None, target_network=False):
    model, optimizer, loader, run = build(False, fault)
    target, log, extra = copy.deepcopy(model), SimpleNamespace(), iter(())
    for _ in run.epochs(2):
        for x, _ in run.batches(loader):
            if run.steps == 2:
                log, extra = SimpleNamespace(), cycle([1.0])
                target = copy.deepcopy(model) if target_network else target
            print(address(), log)
            (F.mse_loss(model(x), target(x).detach() + next(extra, 1.0))).backward()
            optimizer.step()


@pytest.mark.parametrize("target_network", [False, True])
def test_an_object_that_cannot_be_saved_is_refused_if_training_uses_it(tmp_path, target_network):
    interrupt(tmp_path, with_objects, 7, target_network=target_network)
    run = launch(tmp_path, with_objects, 2, "--resume", target_network=target_network)
    run.failed_with("`target`", "keep=") if target_network else run.finished()
