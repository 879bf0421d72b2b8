"""The passes by which a split is chosen leave nothing behind that training would meet."""

import copy
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from paceline.parallel.graph import Splitter
from paceline.parallel.profile import profile
from paceline.parallel.splits import as_split
from paceline.parallel.tensor.plans import plan_for


class Remembering(nn.Module):
    """Each column of its output shows one kind of state that earlier calls have changed."""

    def __init__(self):
        super().__init__()
        self.recent, self.count, self.calls = deque(maxlen=100), torch.zeros(()), np.zeros(1)
        self.noise, self.coin = torch.Generator().manual_seed(0), random.Random(0)
        self.new, self.old = np.random.default_rng(0), np.random.RandomState(0)
        self.register_buffer("ones", torch.ones(()).expand(7))

    def forward(self, x):
        self.recent.append(None)
        self.count += 1
        self.calls += 1
        kept = [len(self.recent), self.count.item(), self.calls.item()]
        drawn = [each.random() for each in (self.coin, self.new, self.old)]
        drawn.append(torch.rand((), generator=self.noise).item())
        return x + self.ones * torch.tensor(kept + drawn)


def profiled(model, x):
    graph = Splitter(model).graph([x], {})
    profile(graph, graph.flatten([x], {}))


def planned(model, x):
    plan_for(model, as_split("tensor"), ((x,), {}))


@pytest.mark.parametrize("choose", [profiled, planned])
def test_the_first_batch_finds_the_modules_as_they_were_built(choose):
    model, x = nn.Sequential(nn.Linear(3, 7), Remembering()), torch.randn(4, 3)
    untouched = copy.deepcopy(model)
    choose(model, x)
    torch.testing.assert_close(model(x), untouched(x), rtol=0, atol=0)


def test_a_profile_gives_no_gradient_to_a_weight_that_a_layer_only_borrows():
    model, heat = nn.Sequential(*(nn.Linear(3, 3) for _ in range(2))), nn.Parameter(torch.ones(()))
    model[1].register_forward_hook(lambda *call: call[2] * heat + model[0].bias)
    profiled(model, torch.randn(4, 3))
    assert heat.grad is None and model[0].bias.grad is None


class Shrinking(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.ones(3) for _ in range(3))

    def forward(self, x):
        with torch.no_grad():
            self.gains[0].mul_(0.5)
        self.gains[1].data[1:].mul_(0.5)
        self.gains[2].data = self.gains[2].data * 0.5
        return x * self.gains[0] * self.gains[1] * self.gains[2]


@pytest.mark.parametrize("choose", [profiled, planned])
def test_weights_that_forward_overwrites_are_put_back(choose):
    model = nn.Sequential(nn.Embedding(5, 3, max_norm=0.1), Shrinking(), nn.Linear(3, 4))
    untouched = copy.deepcopy(model)
    choose(model, torch.arange(4))
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
