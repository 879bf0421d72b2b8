"""Steps at another rate than the script's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import optim

from paceline.coordinator.messages import RateScale
from paceline.optim.lars import LARS

NORMALIZING = (
    optim.Adafactor,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.Muon,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    LARS,
)
"""These divide by the size of their gradients."""


@contextmanager
def scaled_rates(optimizers: Sequence[optim.Optimizer], scale: RateScale | None) -> Iterator[None]:
    """Around a step. The script and its schedulers never see the scaled rate.

    An optimizer that changes its own rate in the step keeps that change.
    """
    before, scale = [], scale or RateScale(1.0, 1.0)
    for optimizer in optimizers:
        factor = scale.normalizing if isinstance(optimizer, NORMALIZING) else scale.plain
        for group in optimizer.param_groups if factor != 1 else ():
            if (rate := group.get("lr")) is not None:
                before.append((group, rate, factor))
                group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate, factor in before:
            group["lr"] = rate if group["lr"] == rate * factor else group["lr"] / factor
