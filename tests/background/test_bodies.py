"""Bodies that need care once the workers step by themselves."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from background.training import BATCHES, EPOCHS, ROWS, build, one_model, samples_of, train
from live.interrupting import die
from live.launching import address, launch
from live.speeds import report_seconds_a_row
from torch import nn

import paceline

DELAYED = "--strategy", "delayed:bits=32,balance=false"


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def mixed_loss(scores, y, rows, batch, sums=1.0):
    """Its form changes twice. `sums` multiplies the terms that are no means."""
    if batch < 3:
        return sums * 0.1 * F.cross_entropy(scores, y, reduction="sum")
    labelled = F.cross_entropy(scores, y.masked_fill(rows % 5 == 0, -100))
    if batch < 9:
        return labelled + sums * 0.01 * scores.square().sum()
    mask = rows % 7 > 0
    return labelled + (scores.square().sum(1) * mask).sum() / mask.sum()


def weighing():
    model, optimizer, _, loader = build()
    run, errors, sizes = paceline.join(model, optimizer), [], set()
    report_seconds_a_row(run, 1, 2)
    twin = copy.deepcopy(model)
    for x, y, rows in run.batches(loader, epochs=2):
        optimizer.zero_grad()
        mixed_loss(model(x), y, rows, run.steps % BATCHES).backward()
        errors.append((x, y, rows, copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()))
        optimizer.step()
        sizes.add(len(x))
    for batch, (x, y, rows, weights, gradient) in enumerate(errors):
        twin.load_state_dict(weights)
        loss = mixed_loss(twin(x), y, rows, batch % BATCHES, sums=ROWS / len(x))
        errors[batch] = (torch.autograd.grad(loss, twin[0].weight)[0] - gradient).norm().item()
    return errors, len(sizes)


def test_a_gradient_has_the_scale_of_the_whole_batch(tmp_path):
    run = launch(tmp_path, weighing, 2, "--strategy", "delayed").finished()
    for errors, sizes in run.results.values():
        assert sizes > 1 and errors == pytest.approx([0] * 2 * BATCHES, abs=1e-9)


class Centring(nn.Module):
    """Its first batch sets it, as in ActNorm."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(6).double())
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return x + self.shift


def stepping_first():
    model, _, _, loader = build()
    model = nn.Sequential(Centring(), model)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    run = paceline.join(model, optimizer)
    for _ in run.epochs(EPOCHS):
        for x, y, _ in run.batches(loader):
            if run.steps and run.steps % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
    return {"model": model.state_dict()}


def test_weights_may_change_before_the_first_backward_pass(tmp_path):
    one_model(launch(tmp_path, stepping_first, 2, *DELAYED))


def toggling():
    model, optimizer, _, loader = build()
    model[0].requires_grad_(False)
    run = paceline.join(model, optimizer)
    for x, y, _ in run.batches(loader):
        model[0].requires_grad_(True)
        step(optimizer, F.cross_entropy(model(x), y))
        model[0].requires_grad_(False)
    return {"model": copy.deepcopy(model.state_dict())}  # before the exit makes them alike


def test_a_weight_that_is_unfrozen_only_inside_each_body_is_averaged(tmp_path):
    one_model(launch(tmp_path, toggling, 2, *DELAYED))


def editing_after_a_break():
    model, optimizer, _, loader = build(adam=None)
    run = paceline.join(model, optimizer)
    for epoch in run.epochs(2):
        for number, (x, y, _) in enumerate(run.batches(loader)):
            step(optimizer, 0 * F.cross_entropy(model(x), y))
            if (epoch, number) == (0, 4):
                break
        if epoch == 0:
            nn.init.constant_(model[0].weight, 5.0)
    return {"model": model.state_dict()}


def test_an_edit_after_a_break_gives_the_outer_step_no_momentum(tmp_path):
    run = launch(tmp_path, editing_after_a_break, 2, "--strategy", "streaming-diloco:steps=4")
    assert one_model(run)["model"]["0.weight"].eq(5).all()


def all_skip():
    return train(at=lambda run: "skip" if run.steps in (4, 5, 6) else None, epochs=1)


def test_steps_never_fall(tmp_path):
    run = launch(tmp_path, all_skip, 2, *DELAYED)
    result = one_model(run)
    assert [*result["steps"], result["total"]] == list(range(BATCHES + 1))
    assert samples_of(run) == ROWS * (BATCHES - 3)


def overflowing():
    model, optimizer, _, loader = build()
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=1024.0), []
    run = paceline.join(model.float(), optimizer, scaler=scaler)
    for x, y, _ in run.batches(loader):
        scales.append(scaler.get_scale())
        loss = F.cross_entropy(model(x.float()), y)
        scaler.scale(loss * (math.inf if scales[-1] > (200, 300)[address()] else 1)).backward()
        run.step(loss)
    return {"model": model.state_dict(), "scales": scales}


def test_a_worker_lowers_its_loss_scale_at_once_and_all_then_take_the_lowest(tmp_path):
    run = launch(tmp_path, overflowing, 2, "--strategy", "delayed:delay=4,balance=false")
    one_model(run)
    assert samples_of(run) == ROWS * BATCHES - (3 + 2) * ROWS // 2
    assert [each["scales"][-1] for each in run.results.values()] == [128, 128]


def one_cycle():
    model, optimizer, _, loader = build()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=BATCHES)
    run = paceline.join(model, optimizer, batch_scheduler=schedule)
    for x, y, _ in run.batches(loader):
        die(run, 1, BATCHES - 3)
        (loss := F.cross_entropy(model(x), y)).backward()
        run.step(loss)
    return {"model": model.state_dict()}


def test_the_lost_rows_of_the_last_batches_do_not_overrun_a_schedule(tmp_path):
    run = launch(tmp_path, one_cycle, 3, *DELAYED)
    one_model(run)
    assert run.events("lost") and samples_of(run) == ROWS * BATCHES
