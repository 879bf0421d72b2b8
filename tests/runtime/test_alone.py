"""Without a launcher, a script computes the very bits that it would without paceline."""

import contextlib
import inspect

import pytest
import torch
from live import cases
from live.test_loop import learn, problem
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline

OPTIMIZERS = [
    kind
    for _, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer)
    and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
]


class Augmented(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.randn(8) + index % 3, index % 3


def noisy_problem(kind, **loading):
    torch.manual_seed(1)
    layers = nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6, affine=False), nn.Dropout(0.3)
    model = nn.Sequential(*layers, nn.Linear(6, 3, bias=False))
    options = {"max_iter": 1, "lr": 0.1} if kind is torch.optim.LBFGS else {}
    loader = DataLoader(Augmented(), 7, shuffle=True, **loading)
    return model, kind(model.parameters(), **options), loader


@pytest.mark.parametrize(
    ("kind", "loading"),
    [(kind, {}) for kind in OPTIMIZERS] + [(torch.optim.SGD, {"num_workers": 2})],
)
def test_same_bits_with_dropout_augmentation_and_batch_norm(kind, loading):
    model, optimizer, loader = noisy_problem(kind, **loading)
    with paceline.join(model, optimizer) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                learn(run, batch)
    assert (run.steps, run.rank, run.is_main, paceline.role()) == (10, 0, True, "worker")

    expected, optimizer, loader = noisy_problem(kind, **loading)
    for batch in (batch for _ in range(2) for batch in loader):
        loss = cases.classification_loss(expected, batch)
        loss.backward()
        optimizer.step(lambda loss=loss: loss.detach())
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_non_finite_batch_reaches_neither_weights_nor_buffers(capsys):
    model, optimizer, loader = noisy_problem(torch.optim.SGD)
    with paceline.join(model, optimizer) as run:
        for number, (x, y) in enumerate(run.batches(loader)):
            learn(run, (x * torch.nan if number == 1 else x, y))
    assert run.steps == model[1].num_batches_tracked == 4
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert "non-finite gradient on batch 1" in capsys.readouterr().err


def test_non_finite_batches_that_persist_stop_the_run():
    model, optimizer, loader = problem(count=200)
    with (
        pytest.raises(paceline.RunFailed, match="times in a row"),
        paceline.join(model, optimizer) as run,
    ):
        for x, y in run.batches(loader):
            learn(run, (x * torch.nan, y))


def test_metrics_are_weighted_means_of_the_epoch():
    model, optimizer, loader = problem(count=20)
    with paceline.join(model, optimizer) as run:
        for epoch in run.epochs(2):
            for x, _ in run.batches(loader):
                run.step(epoch, size=len(x))
            assert run.metrics == {"loss": epoch, "size": (16 * 16 + 4 * 4) / 20}


def test_a_model_loaded_after_a_break_stays_loaded():
    model, optimizer, loader = noisy_problem(torch.optim.SGD)
    best = {key: value.clone() for key, value in model.state_dict().items()}
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            learn(run, batch)
            if run.steps == 2:
                break
        model.load_state_dict(best)
    torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)


def test_an_error_from_a_step_cannot_be_swallowed():
    model, optimizer, loader = problem()
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    pieces = 0
    with pytest.raises(ZeroDivisionError), paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            pieces += 1
            with contextlib.suppress(ZeroDivisionError):
                learn(run, batch)
    assert (pieces, run.is_main) == (1, True)


def test_empty_loaders_and_generators_over_several_epochs():
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer) as run:
        assert list(run.batches(DataLoader(loader.dataset, 1000, drop_last=True))) == []
        for batch in run.batches(lambda rank: (b for b in loader), local=True, epochs=3):
            learn(run, batch)
    assert run.steps == 3 * len(loader)


@pytest.mark.parametrize("reads_every", [7, 1000])
@pytest.mark.parametrize("ending", ["none", "break", "stop"])
def test_the_accounts_of_a_script_that_steps_by_itself(reads_every, ending):
    """Its pass runs ahead of the coordinator, which must catch up whenever that would show."""
    model, rows = nn.Linear(1, 1).double(), torch.arange(601.0, dtype=torch.float64)[:, None] / 601
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader, steps, means, sums = DataLoader(rows, 2), 0, {}, [0.0, 0]
    with paceline.join(model, optimizer, batch_scheduler=schedule) as run:
        for number, x in enumerate(run.batches(loader, epochs=2)):
            assert run.steps == schedule.last_epoch == steps
            if number % reads_every == 0:
                assert run.metrics == pytest.approx(means)
            if number == len(loader):
                sums = [0.0, 0]
            if number % 50 == 9:
                continue
            optimizer.zero_grad()
            (loss := (model(x) - x).square().mean()).backward()
            optimizer.step()
            steps, sums = steps + 1, [sums[0] + loss.item() * len(x), sums[1] + len(x)]
            means = {"loss": sums[0] / sums[1]}
            if number == 400 and ending == "break":
                break
            if number == 400 and ending == "stop":
                run.stop()
        assert number == (2 * len(loader) - 1 if ending == "none" else 400)
        assert run.steps == schedule.last_epoch == steps and run.metrics == pytest.approx(means)
        for x in run.batches(loader):
            model(x).sum().backward()
            optimizer.step()
        assert run.steps == steps + len(loader) * (ending != "stop")
