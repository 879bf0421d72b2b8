"""Pipelines of real processes against the plain loop, in float64."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parallel import splitting
from parallel.splitting import Problem, check, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.relu = nn.GroupNorm(2, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.two(self.relu(self.norm(self.one(x))))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    """The stem's output also skips both blocks."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(2, 4, 3), nn.Sequential(Residual(), Residual())
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.blocks(x) + x).mean((2, 3)))


def resnet():
    data = TensorDataset(torch.randn(37, 2, 6, 6, dtype=torch.float64), torch.randint(3, (37,)))
    return Problem(ResNet().double(), DataLoader(data, batch_size=16, shuffle=True))


class Tuned(nn.Module):
    """Its first stage reads attributes that a trace takes for constants."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 3)
        self.heat, self.scales, self.shift = torch.tensor(1.0), [1.0, torch.ones(8)], None

    def forward(self, x):
        x = x / float(self.heat) * self.scales[0] * self.scales[1]
        return self.second(self.first(x if self.shift is None else x + self.shift).tanh())


def tuned():
    def between(epoch):
        model.shift = [torch.arange(8.0), None, np.float64(2), None][epoch]
        model.heat.data.mul_(1 + (epoch == 0))
        model.scales[epoch % 2] = model.scales[epoch % 2] * 0.5

    model = Tuned().double()
    return Problem(model, splitting.points(32), epochs=4, between=between)


def padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    x = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    return x, ids.masked_fill(ids == 0, -100)[:, 1:]


def next_token(output, y):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), y.flatten())


def gpt2():
    """Its head is tied to its embedding. Lengths vary, and the last batch is smaller."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False})
    rows = [torch.randint(1, 20, (int(length),)) for length in torch.randint(3, 16, (21,))]
    loader = DataLoader(rows, batch_size=8, shuffle=True, collate_fn=padded)
    model = GPT2LMHeadModel(config).double()
    return Problem(model, loader, next_token, weight=lambda batch: (batch[1] >= 0).sum().item())


@pytest.mark.parametrize(
    ("build", "spec", "processes"),
    [
        (mlp, "schedule=gpipe", 2),
        (mlp, "stages=3,cut=4,on=1+2/0", 3),
        (resnet, "stages=3,cut=blocks.1/head", 3),
        (resnet, "schedule=gpipe,recompute=true,cut=blocks.1,on=0/1", 2),
        (tuned, "cut=second", 2),
        (gpt2, "schedule=1f1b", 2),
        (gpt2, "schedule=gpipe,recompute=true,cut=transformer.h.1", 2),
    ],
)
def test_it_equals_the_plain_loop(tmp_path, build, spec, processes):
    if build is gpt2:
        pytest.importorskip("transformers")
    check(tmp_path, build, f"pipeline:{spec}", processes)


def dropping():
    problem = mlp()
    problem.model.insert(1, nn.Dropout(0.3))
    problem.model.insert(6, nn.Dropout(0.3))
    return problem


def test_recomputation_repeats_dropout(tmp_path):
    """No plain loop draws the same masks, so the oracle is the pipeline that keeps them."""
    results = []
    for recompute in ("false", "true"):
        (folder := tmp_path / recompute).mkdir()
        spec = f"pipeline:schedule=gpipe,cut=4,recompute={recompute}"
        results.append(splitting.launched(folder, dropping, spec, 2).finished().results[0])
    splitting.assert_same(*results)


def dreaming():
    """Its first and last stages share a weight."""
    layers = [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)]
    layers[4].weight = layers[0].weight
    model = nn.Sequential(*layers, nn.Linear(8, 3)).double()
    problem = Problem(model, splitting.points(98), clip_norm=None)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(problem.optimizer, 0.9)
    problem.options = {"batch_scheduler": scheduler}
    return problem


def test_pipedream_equals_a_serial_loop_with_its_delays(tmp_path):
    spec = "pipeline:stages=3,schedule=pipedream,cut=1/3"
    run = splitting.launched(tmp_path, dreaming, spec, 3).finished()
    this, losses = splitting.built(splitting.name_of(dreaming)), {}
    stale, delays = copy.deepcopy(this.model), {"0": 2, "2": 1, "4": 0, "5": 0}
    for epoch in range(this.epochs):
        history, losses[epoch] = [], 0.0
        for n, (x, y) in enumerate(this.loader):
            history.append(copy.deepcopy(this.model.state_dict()))
            for name, weight in stale.named_parameters():
                weight.data, weight.grad = history[max(0, n - delays[name[0]])][name], None
            (loss := F.cross_entropy(stale(x), y)).backward()
            for weight, old in zip(this.model.parameters(), stale.parameters(), strict=True):
                weight.grad = old.grad
            this.optimizer.step()
            this.options["batch_scheduler"].step()
            losses[epoch] += loss.item() * len(y) / len(this.loader.dataset)
    splitting.assert_same(run.results[0], this.outcome(losses))
