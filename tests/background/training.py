"""A small script for workers that average in the background, and their rule in plain torch."""

import copy
import math
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

import paceline

ROWS, BATCHES, EPOCHS = 12, 14, 2


def build(adam=False, norm=False):
    torch.manual_seed(0)
    x = torch.randn(ROWS * BATCHES, 6, dtype=torch.float64)
    data = TensorDataset(x, x[:, :3].argmax(1), torch.arange(len(x)))
    layers = [nn.Linear(6, 9), *[nn.BatchNorm1d(9)] * norm, nn.Tanh(), nn.Linear(9, 3)]
    model = nn.Sequential(*layers).double()
    return model, *optimizer_of(model, adam), DataLoader(data, batch_size=ROWS)


def optimizer_of(model, adam):
    """With `adam=None` it has no state."""
    if adam:
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.1)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0 if adam is None else 0.8)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)


def train(form="own", adam=False, norm=False, stream=False, at=None, stop=None, epochs=EPOCHS):
    """`at` is called before each forward pass. The loop is left after `stop` batches."""
    model, optimizer, schedule, loader = build(adam, norm)
    run = paceline.join(model, optimizer, batch_scheduler=schedule if form == "run" else None)
    seen, steps = [], []
    for _ in run.epochs(epochs):
        for x, y, rows in run.batches(iter(loader) if stream else loader):
            steps.append(run.steps)
            if at and at(run) == "skip":
                continue
            seen += rows.tolist()
            loss = F.cross_entropy(model(x), y)
            if form == "run":
                loss.backward()
                run.step(loss)
            else:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
            if len(steps) == stop:
                run.stop()
                break
    total = run.steps
    with torch.no_grad():
        x, y, _ = loader.dataset.tensors
        loss = F.cross_entropy(model.eval()(x), y).item()
    return {"model": model.state_dict(), "seen": seen, "steps": steps, "total": total, "loss": loss}


def expected(workers, steps, delay, momentum=0.0, outer_lr=1.0, mix=0.0, adam=False, stop=None):
    """With equal shares and no rounding. It keeps what each worker has yet to send."""
    first, _, _, loader = build()
    models = [copy.deepcopy(first) for _ in range(workers)]
    optimizers = [optimizer_of(model, adam) for model in models]
    size = len(parameters_to_vector(first.parameters()))
    unsent, velocity = torch.zeros(workers, size).double(), torch.zeros(size).double()
    length, spread = math.ceil(size / steps), 1.0

    def merge(places, changes, factor, rate, last=False):
        nonlocal spread
        mean = changes.mean(0)
        if not last:
            spread += 0.05 * (changes.square().sum(1).mean() / mean.square().sum() - spread).item()
        if factor:
            velocity[places] = factor * velocity[places] + mean
        given_up = mix * unsent[:, places] * (not last)
        unsent[:, places] -= given_up
        for model, own in zip(models, changes + given_up, strict=True):
            weights = parameters_to_vector(model.parameters()).detach()
            weights[places] += rate * (mean + factor * velocity[places]) - own
            vector_to_parameters(weights, model.parameters())

    for _ in range(1 if stop else EPOCHS):
        travelling = deque()
        for number, (x, y, _) in enumerate(list(loader)[:stop]):
            for rank, (model, (optimizer, schedule)) in enumerate(
                zip(models, optimizers, strict=True)
            ):
                before, group = parameters_to_vector(model.parameters()), optimizer.param_groups[0]
                optimizer.zero_grad()
                F.cross_entropy(model(x.chunk(workers)[rank]), y.chunk(workers)[rank]).backward()
                plain, gain = dict(group), math.sqrt(min(spread, workers)) if adam else 1.0
                group.update(lr=group["lr"] * gain, weight_decay=group["weight_decay"] / gain)
                optimizer.step()
                group.update(plain)
                schedule.step()
                unsent[rank] += (parameters_to_vector(model.parameters()) - before).detach()
            places = torch.arange(number * length, (number + 1) * length) % size
            travelling.append((places, unsent[:, places], momentum, outer_lr))
            unsent[:, places] = 0
            if len(travelling) > delay:
                merge(*travelling.popleft())
        travelling.append((torch.arange(size), unsent.clone(), 0.0, 1.0, True))
        unsent.zero_()
        for each in travelling:
            merge(*each)
    return models[0].state_dict()


def one_model(run):
    """The result of a run whose workers must all end with the same weights."""
    first, *others = run.finished().results.values()
    for other in others:
        torch.testing.assert_close(other["model"], first["model"], rtol=0, atol=0)
    return first


def samples_of(run):
    return sum(
        each["samples"] for update in run.events("update") for each in update["contributions"]
    )
