"""The prediction is where the optimizer would go if no more gradients came."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from paceline import LARS
from paceline.optim import look_ahead


def warmed(make, dtype=torch.float64):
    torch.manual_seed(0)
    parameters = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in [(3, 4), 4]]
    optimizer = make([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.03}], lr=0.1)
    for _ in range(4):
        step(optimizer, parameters, torch.randn_like)
    return optimizer, parameters


def step(optimizer, parameters, gradient):
    for parameter in parameters:
        parameter.grad = gradient(parameter)
    optimizer.step()


@pytest.mark.parametrize("updates", [1, 5])
@pytest.mark.parametrize(
    "make",
    [
        partial(SGD, momentum=0.9),
        partial(SGD, momentum=1.0),
        partial(SGD, momentum=0.7, dampening=0.3, maximize=True),
        partial(SGD, momentum=0.9, nesterov=True),
        partial(RMSprop, momentum=0.8, centered=True),
        partial(LARS, momentum=0.9, trust=0.1),
    ],
    ids=lambda make: f"{make.func.__name__}{make.keywords}",
)
def test_it_equals_steps_with_zero_gradients(make, updates):
    optimizer, parameters = warmed(make)
    predicted = look_ahead.predict([optimizer], updates)
    for _ in range(updates):
        step(optimizer, parameters, torch.zeros_like)
    for parameter in parameters:
        torch.testing.assert_close(predicted[parameter], parameter.data, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("make", [Adam, AdamW, partial(Adam, amsgrad=True, betas=(0.8, 0.5))])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_adam_repeats_its_last_step_ever_more_faintly(make, dtype):
    optimizer, parameters = warmed(partial(make, weight_decay=0.0), dtype)
    before = [parameter.data.clone() for parameter in parameters]
    step(optimizer, parameters, torch.randn_like)
    predicted = look_ahead.predict([optimizer], 3)
    beta = optimizer.param_groups[0]["betas"][0]
    for parameter, old in zip(parameters, before, strict=True):
        expected = parameter.data + (parameter.data - old) * (beta + beta**2 + beta**3)
        torch.testing.assert_close(predicted[parameter], expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("make", "updates"), [(SGD, 3), (RMSprop, 3), (Adagrad, 3), (Adam, 0)])
def test_without_momentum_or_lag_nothing_moves(make, updates):
    optimizer, _ = warmed(make)
    assert look_ahead.predict([optimizer], updates) == {}
    assert look_ahead.has_momentum(optimizer) == (make is Adam)
