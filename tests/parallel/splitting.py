"""Trains a problem under `parallel=` with real processes, and compares it with plain PyTorch.

A problem is made by a function of a test module, without arguments.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from live.launching import TESTS, launch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline


@dataclass
class Problem:
    model: nn.Module
    loader: DataLoader
    loss_fn: Callable = F.cross_entropy
    unpack: Callable = tuple  # from a batch to x and y
    weight: Callable | None = None
    epochs: int = 2
    clip_norm: float | None = 0.5
    optimizer: torch.optim.Optimizer | None = None
    options: dict = field(default_factory=dict)  # for join
    between: Callable = lambda epoch: None
    each_step: Callable = lambda: None
    within: Callable = lambda run: None  # after each run.step, and not in the plain loop

    def __post_init__(self):
        parameters = self.model.parameters()
        self.optimizer = self.optimizer or torch.optim.AdamW(parameters, lr=0.01, eps=1e-6)

    def outcome(self, losses):
        state = self.optimizer.state_dict()["state"]
        return {"model": self.model.state_dict(), "state": state, "losses": losses}


def points(count=50, batch_size=16):
    """The last batch is smaller."""
    data = TensorDataset(torch.randn(count, 8, dtype=torch.float64), torch.randint(3, (count,)))
    return DataLoader(data, batch_size=batch_size, shuffle=True)


def mlp():
    layers = [nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 15), nn.Tanh(), nn.Linear(15, 16)]
    return Problem(nn.Sequential(*layers, nn.Tanh(), nn.Linear(16, 3)).double(), points())


def name_of(build):
    module = Path(build.__code__.co_filename).relative_to(TESTS).with_suffix("")
    return f"{'.'.join(module.parts)}:{build.__name__}"


def built(name):
    module, function = name.split(":")
    torch.manual_seed(0)
    return getattr(importlib.import_module(module), function)()


def train(problem, parallel=None):
    this, losses = built(problem), {}
    options = {"parallel": parallel, "clip_norm": this.clip_norm} | this.options
    with paceline.join(this.model, this.optimizer, **options) as run:
        for epoch in run.epochs(this.epochs):
            for batch in run.batches(this.loader, weight=this.weight):
                run.step(run.backward(*this.unpack(batch), loss_fn=this.loss_fn))
                this.each_step()
                this.within(run)
            losses[epoch] = run.metrics["loss"]
            this.between(epoch)
    return this.outcome(losses)


def plain(build):
    this, losses = built(name_of(build)), {}
    for epoch in range(this.epochs):
        total = weights = 0.0
        for batch in this.loader:
            x, y = this.unpack(batch)
            loss = this.loss_fn(this.model(**x) if isinstance(x, dict) else this.model(x), y)
            this.optimizer.zero_grad()
            loss.backward()
            if this.clip_norm:
                nn.utils.clip_grad_norm_(this.model.parameters(), this.clip_norm)
            this.optimizer.step()
            this.each_step()
            if scheduler := this.options.get("batch_scheduler"):
                scheduler.step()
            weight = float(this.weight(batch)) if this.weight else len(y)
            total, weights = total + loss.item() * weight, weights + weight
        losses[epoch] = total / weights
        this.between(epoch)
    return this.outcome(losses)


def launched(folder, build, parallel, processes, *flags, **options):
    return launch(
        folder, train, processes, *flags, problem=name_of(build), parallel=parallel, **options
    )


def assert_same(result, expected):
    """A resumed run or a joiner has not seen every epoch's loss."""
    expected = expected | {"losses": {e: expected["losses"][e] for e in result["losses"]}}
    torch.testing.assert_close(result, expected, rtol=1e-8, atol=1e-10)


def check(folder, build, parallel, processes, *flags, **options):
    """Every lead that has finished must hold what the plain loop ends with."""
    run = launched(folder, build, parallel, processes, *flags, **options).finished()
    expected = plain(build)
    assert run.results
    for result in run.results.values():
        assert_same(result, expected)
    return run
