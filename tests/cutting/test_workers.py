"""Losses and buffers on real workers, beyond the table. The oracle is plain PyTorch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cutting import table
from live.launching import launch
from sim import simulating
from torch import nn
from torch.utils.data import DataLoader

import paceline

FORMS = ["own loop", "run.step"]


def assert_plain(run, expected):
    assert run.finished().results
    for result in run.results.values():
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-10)


def wide(form):
    """Its gradient is large enough to leave during the backward pass."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 4))
    optimizer, loader = torch.optim.SGD(model.double().parameters(), 0.1), table.build()[2]
    run = None if form == "plain" else paceline.join(model, optimizer)
    for x, _, tokens, _ in run.batches(loader, epochs=3) if run else [*loader, *loader, *loader]:
        loss = F.cross_entropy(model(x).transpose(1, 2), tokens, table.WEIGHTS)
        loss.backward()
        if form == "run.step":
            run.step(loss)
        else:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("strategy", ["sync:balance=false", "sync:via=server,balance=false"])
def test_a_large_gradient_between_hosts(tmp_path, form, strategy):
    run = launch(tmp_path, wide, 2, "--strategy", strategy, hosts="ab", form=form)
    assert_plain(run, wide("plain"))


@pytest.mark.parametrize("name", ["sum_over_rows", "sum_over_batch_size"])
def test_shares_that_are_fixed_and_equal(tmp_path, name):
    flags = "--strategy", "sync:balance=false"
    run = launch(tmp_path, table.train, 2, *flags, loss=name, form="own loop")
    assert_plain(run, table.train(name, "plain"))


def test_a_wrong_guess_under_equal_shares_ends_the_run(tmp_path):
    flags = "--strategy", "sync:balance=false"
    run = launch(tmp_path, table.train, 2, *flags, loss="sum_over_eight", form="own loop")
    run.failed_with("has mistaken a number")


@pytest.mark.parametrize("name", ["ignored", "penalised"])
def test_in_the_simulator(tmp_path, name):
    run = simulating.simulate(tmp_path, lambda: table.train(name, "run.step"), simulating.UNEVEN)
    torch.testing.assert_close(
        run.finished().result, table.train(name, "plain"), rtol=0, atol=1e-10
    )


def logging(form):
    model, optimizer, loader = table.build()
    run, losses, accuracies = None if form == "plain" else paceline.join(model, optimizer), [], []
    for batch in run.batches(loader) if run else loader:
        b = table.Batch(*batch)
        (loss := table.summed(model, b)).backward()
        accuracy = (model(b).argmax(1) == b.y).double().mean()
        if form == "run.step":
            run.step(loss, accuracy=accuracy)
            continue
        losses.append(run.mean(loss.item()) if run else loss.item())
        accuracies.append(run.mean(accuracy.item()) if run else accuracy.item())
        optimizer.step()
        optimizer.zero_grad()
    if form == "run.step":
        return [run.metrics["loss"], run.metrics["accuracy"]]
    rows = torch.tensor([16.0, 16.0, 12.0], dtype=torch.float64) / table.ROWS
    means = [float(torch.tensor(each, dtype=rows.dtype) @ rows) for each in (losses, accuracies)]
    assert not run or run.metrics["loss"] == pytest.approx(means[0], abs=1e-12)
    return means


@pytest.mark.parametrize("form", FORMS)
def test_a_summed_loss_is_reported_as_the_whole_batchs(tmp_path, form):
    assert_plain(launch(tmp_path, logging, 2, form=form), logging("plain"))


class ActNorm(nn.Module):
    """Its first batch sets a parameter, and picks the rows of a codebook."""

    def __init__(self):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.ones(6)), nn.Linear(6, 4)
        self.register_buffer("codes", torch.zeros(3, 6))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.scale.data.copy_(1 / x.std(0))
            self.codes.copy_(x[:3])
            self.ready.fill_(True)
        return self.head(x * self.scale + self.codes.mean(0))


def initialised(form):
    loader, model = table.build()[2], ActNorm().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run = paceline.join(model, optimizer)
    if form == "run.step":
        for x, y, _, _ in run.batches(loader, epochs=2):
            (loss := F.cross_entropy(model(x[:, 0]), y)).backward()
            run.step(loss)
        return model.state_dict()
    for x, y, _, _ in run.batches(loader, epochs=2):
        F.cross_entropy(model(x[:, 0]), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_what_the_first_batch_sets_is_the_same_on_all_workers(tmp_path):
    run = launch(tmp_path, initialised, 2, form="own loop").finished()
    first, second = run.results.values()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    rows = table.build()[2].dataset.tensors[0][:, 0]
    assert all(rows.isclose(code).all(1).any() for code in first["codes"]), "these are no means"
    assert "was set from one worker's rows" in run.stderr


def test_where_workers_cannot_meet_such_a_model_must_see_a_batch_before_join(tmp_path):
    run = launch(tmp_path, initialised, 2, "--strategy", "sync:via=server", form="run.step")
    run.failed_with("scale is set from the rows", "run a batch through the model before join")


def two_heads(model, b):
    """The two counts are equal on some workers, and not on others."""
    scores = model.steps(b)
    return F.cross_entropy(scores[:, 0], b.y) + F.cross_entropy(scores[:, 1], b.tokens[:, 1])


def compiled(form):
    return table.train(two_heads, form, lambda loss: torch.compile(loss, backend="aot_eager"))


def test_two_denominators_inside_a_compiled_function(tmp_path):
    assert_plain(launch(tmp_path, compiled, 2, form="own loop"), table.train(two_heads, "plain"))


def sometimes(model, b):
    chosen = b.x[:, 0, 0] > 1.2
    rare = model(b)[chosen].square().mean() if chosen.any() else 0
    return table.mean(model, b) + rare


def with_a_term_that_some_workers_lack():
    return table.train(sometimes, "own loop")


def test_a_term_that_some_workers_lack_is_refused(tmp_path):
    launch(tmp_path, with_a_term_that_some_workers_lack, 2).failed_with("other terms on another")


def taught(form, on_all):
    """The teacher is no part of the model."""
    model, optimizer, loader = table.build()
    teacher = copy.deepcopy(model).requires_grad_(False)

    def follow(*_):
        for own, students in zip(teacher.parameters(), model.parameters(), strict=True):
            own.lerp_(students.detach(), 0.01)

    if on_all:
        optimizer.register_step_post_hook(follow)
    run = paceline.join(model, optimizer)
    for batch in run.batches(loader, epochs=12) if form == "run.step" else ():
        b = table.Batch(*batch)
        (loss := table.mean(model, b) + F.mse_loss(model(b), teacher(b))).backward()
        run.step(loss)
        follow() if not on_all and run.every(1) else None
    for batch in run.batches(loader, epochs=12) if form == "own loop" else ():
        b = table.Batch(*batch)
        (table.mean(model, b) + F.mse_loss(model(b), teacher(b))).backward()
        optimizer.step()
        follow() if not on_all and run.is_main else None


@pytest.mark.parametrize("form", FORMS)
def test_a_teacher_that_only_the_main_worker_updates_ends_the_run(tmp_path, form):
    launch(tmp_path, taught, 2, form=form, on_all=False).failed_with("such as a teacher's")
    (tmp_path / "all").mkdir()
    launch(tmp_path / "all", taught, 2, form=form, on_all=True).finished()


def one_row_each():
    model, optimizer, loader = table.build()
    with paceline.join(model, optimizer, micro_batch=1) as run:
        for batch in run.batches(DataLoader(loader.dataset, 2)):
            (loss := table.mean(model, table.Batch(*batch))).backward()
            run.step(loss)


def test_the_run_says_when_the_check_cannot_be_made(tmp_path):
    assert launch(tmp_path, one_row_each, 1).finished().stderr.count("has only one row") == 1
