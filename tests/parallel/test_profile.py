"""A profile has the sizes of a closed form, and leaves no mark."""

import time
import weakref

import torch
from torch import nn

from paceline.parallel.graph import Splitter
from paceline.parallel.profile import profile
from paceline.state import randomness, tree


def profiled(model, x, pace=None):
    graph = Splitter(model).graph([x], {})
    return profile(graph, graph.flatten([x], {}), pace)


def test_sizes():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2)).double()
    model[0].requires_grad_(False)
    costs = profiled(model, torch.ones(4, 3).double())
    assert costs.value_bytes == {index: 4 * 8 * n for index, n in enumerate([3, 5, 7, 7, 2])}
    assert costs.layers[1].parameters == {"1.weight": 35 * 8, "1.bias": 7 * 8}
    assert [layer.activations for layer in costs.layers] == [0, 4 * 5 * 8, 4 * 7 * 8, 0]
    assert (costs.constants, costs.frozen) == ({0, 1}, {"0.weight", "0.bias"})


def test_it_leaves_no_mark():
    layers = nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(inplace=True)
    model, x = nn.Sequential(*layers), torch.randn(4, 3)
    model[1].weight.grad = torch.ones(3, 3)

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return tree.digest([x, model.state_dict(), gradients, randomness.capture()])

    before = state()
    profiled(model, x)
    assert state() == before


def test_it_holds_one_layer_at_a_time():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(6)))
    outputs, held = [], []

    def count(module, args, output):
        outputs.append(weakref.ref(output.untyped_storage()))
        gradients = sum(layer.weight.grad is not None for layer in model)
        held.append((gradients, sum(each() is not None for each in outputs)))

    for layer in model:
        layer.register_forward_hook(count)
    profiled(model, torch.ones(1, 2))
    assert max(held) <= (1, 3)


def test_times_are_the_least_of_the_warm_passes_and_include_the_pace(monkeypatch):
    clock, costs = [0.0], iter([50.0, 3.0, 1.0])

    def spend(seconds):
        clock[0] += seconds

    def slow(module, args, output):
        spend(next(costs))
        output.register_hook(lambda gradient: spend(2.0))

    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    model[0].register_forward_hook(slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    first, second = profiled(model, torch.ones(1, 2), lambda seconds: spend(2 * seconds)).layers
    assert (first.forward, first.backward, second.forward) == (3.0, 6.0, 0.0)


def test_the_halves_of_a_backward_pass_are_timed_on_request(monkeypatch):
    clock = [0.0]

    def costing(tensor, seconds):
        tensor.register_hook(lambda _: clock.append(clock[-1] + seconds))
        return tensor

    class Scale(nn.Linear):
        def forward(self, x):
            return costing(costing(x.view_as(x), 4) * costing(self.bias.view(-1), 3), 1)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    graph = Splitter(nn.Sequential(nn.Linear(2, 2), Scale(2, 2))).graph([x := torch.ones(1, 2)], {})
    layer = profile(graph, [x], halved=True).layers[1]
    assert (layer.backward, layer.halves) == (8, (5 / 8, 4 / 8))
