"""A backward pass in two halves gives the bits of a whole one."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from paceline.parallel.pipeline.halves import first_half, second_half
from paceline.parallel.pipeline.wiring import entered


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def hooked(m, x):
    (h := m.a(x)).register_hook(lambda gradient: 3 * gradient)
    (weight := m.b.weight.t()).register_hook(lambda gradient: 5 * gradient)
    return [h @ weight]


def in_place(m, x):
    h = m.a(x).relu_().clone()
    h[:, 1:].mul_(m.b.bias[1:]).add_(m.b.weight[0, 1:])
    return [h]


ALL = {"a.weight", "a.bias", "b.weight", "b.bias"}
FIRST = {"a.weight", "a.bias"}
CASES = {  # each with the parameters whose gradients wait for the second half
    "chain": (lambda m, x: [m.b(m.a(x).tanh()) + x], ALL),
    "two outputs": (lambda m, x: [h := m.a(x), m.b(h), x], ALL),
    "used twice": (lambda m, x: [m.b(m.a(m.b(x)))], FIRST),
    "an output of weights alone": (lambda m, x: [m.a(x) @ m.b.weight, m.b.weight.exp()], FIRST),
    "weights that meet": (
        lambda m, x: [m.a(x * (s := m.b.bias.exp())) * s * m.b.weight[0]],
        ALL - {"b.bias"},
    ),
    "hooks": (hooked, ALL - {"b.bias"}),
    "in place": (in_place, ALL),
    "checkpoint": (lambda m, x: [checkpoint(m.b, m.a(x), use_reentrant=False)], FIRST),
    "function": (lambda m, x: [m.b(Negated.apply(m.a(x)))], set()),
    "no way to the input": (lambda m, x: [m.a(x.detach())], set()),
}


def dense_pair():
    torch.manual_seed(0)
    return nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}).double()


def gradients_of(model):
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("case", CASES)
def test_the_halves_make_the_whole(case):
    (forward, late), model, plain = CASES[case], dense_pair(), dense_pair()
    x, slots = torch.randn(3, 4).double().requires_grad_(), []
    for each in (model, plain):
        each.a.bias.register_hook(lambda gradient: 2 * gradient)
    outputs = forward(plain, x)
    given = [torch.randn_like(each) for each in outputs]
    torch.autograd.backward(outputs, given)
    expected = gradients_of(plain)
    edges = list(map(get_gradient_edge, forward(model, entered(x.detach(), slots))))
    forks = first_half(edges, given)
    torch.testing.assert_close(slots[0][0], x.grad, rtol=0, atol=0)
    assert expected.keys() - gradients_of(model).keys() == late
    second_half(forks)
    torch.testing.assert_close(gradients_of(model), expected, rtol=0, atol=0)
    torch.testing.assert_close(slots[0][0], x.grad, rtol=0, atol=0)


def test_nothing_of_a_pass_waits_for_the_garbage_collector():
    model, gradient = dense_pair(), torch.ones(3, 4).double()
    hidden = model.a(entered(gradient.clone(), [])).tanh()
    kept = [weakref.ref(each.untyped_storage()) for each in (hidden, gradient)]
    gc.disable()
    try:
        forks = first_half([get_gradient_edge(model.b(hidden))], [gradient])
        del hidden, gradient
        assert all(each() is not None for each in kept)
        second_half(forks)
        assert all(each() is None for each in kept)
    finally:
        gc.enable()
