"""Several kinds of loss in one body, on real workers. The oracle is plain PyTorch in float64."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import torch
from cutting import table
from cutting.test_workers import assert_plain
from live.launching import address, launch

import paceline


def several(plain=False, dies=False):
    """Each step has several backward passes, of which some are put off and one is assigned."""
    model, optimizer, loader = table.build()
    run = None if plain else paceline.join(model, optimizer)
    for _ in range(2) if plain else run.epochs(2):
        for batch in loader if plain else run.batches(loader):
            b = table.Batch(*batch)
            if dies:
                run.gather(b.y)  # with which a batch is done again after a death
                if address() == 1 and run.steps == 2 and not Path("fired-1").exists():
                    Path("fired-1").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            if (b.x[:, 0, 0] == loader.dataset[5][0][0, 0]).any() and not dies:
                continue
            optimizer.zero_grad()
            with nullcontext() if plain else run.no_sync():
                table.masked(model, b).backward()
            table.sum_over_eight(model, b).backward()
            table.two_denominators(model, b).backward()
            errors = model(b).square() / 100
            errors.backward(torch.ones_like(errors))
            optimizer.step()
            parameters = list(model.head.parameters())
            optimizer.zero_grad()
            for loss in (table.summed, table.class_weights):
                gradients = torch.autograd.grad(loss(model, b), parameters)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
                optimizer.step()
    return model.state_dict()


def test_several_losses_in_a_batch_with_a_worker_that_drops_some(tmp_path):
    assert_plain(launch(tmp_path, several, 3, hosts="aab"), several(plain=True))


def test_a_worker_that_joins_learns_from_the_others(tmp_path):
    run = launch(tmp_path, several, 2, "--max-restarts", 1, "--min-workers", 2, dies=True)
    assert (tmp_path / "fired-1").exists() and len(run.results) == 2
    assert_plain(run, undropped())


def undropped():
    model, optimizer, loader = table.build()
    for batch in [batch for _ in range(2) for batch in loader]:
        b = table.Batch(*batch)
        optimizer.zero_grad()
        losses = table.masked, table.sum_over_eight, table.two_denominators
        (sum(loss(model, b) for loss in losses) + model(b).square().sum() / 100).backward()
        optimizer.step()
        for loss in (table.summed, table.class_weights):
            optimizer.zero_grad()
            loss(model, b).backward(inputs=list(model.head.parameters()))
            optimizer.step()
    return model.state_dict()
