"""A step at a scaled rate, against the same optimizer built with that rate."""

import pytest
import torch
from torch.optim import SGD, AdamW

from paceline.coordinator.messages import RateScale
from paceline.optim.rates import scaled_rates

SCALE = RateScale(plain=0.25, normalizing=0.5)


def with_gradient(kind, rate):
    weights = torch.ones(3, requires_grad=True)
    weights.grad = torch.arange(3.0)
    return weights, kind([weights], lr=rate, weight_decay=0.1)


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)], ids=["float", "tensor"])
@pytest.mark.parametrize(("kind", "scaled"), [(SGD, 0.025), (AdamW, 0.05)])
def test_it_steps_at_the_scaled_rate_and_leaves_the_scripts(kind, scaled, rate):
    (ours, optimizer), (expected, plain) = with_gradient(kind, rate), with_gradient(kind, scaled)
    with scaled_rates([optimizer], SCALE):
        optimizer.step()
    plain.step()
    torch.testing.assert_close(ours, expected)
    assert optimizer.param_groups[0]["lr"] is rate


@pytest.mark.parametrize(("rate", "after"), [(1.0, 0.5), (None, None)])
def test_an_optimizer_may_change_its_rate_or_have_none(rate, after):
    _, optimizer = with_gradient(SGD, 1.0)
    (group,) = optimizer.param_groups
    group["lr"] = rate
    with scaled_rates([optimizer], SCALE):
        group["lr"] = group["lr"] and group["lr"] / 2
    assert group["lr"] == after
