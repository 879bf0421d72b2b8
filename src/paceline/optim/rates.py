"""Steps at another rate than the script's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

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
def scaled_rates(
    optimizers: Sequence[optim.Optimizer], scale: RateScale | None, same_decay: bool = False
) -> Iterator[None]:
    """Around a step. The script and its schedulers never see the scaled rate.

    An optimizer that changes its own rate in the step keeps that change. With `same_decay`, a
    weight decay that bypasses the gradient shrinks the weights as it would at the script's rate.
    """
    before, scale = [], scale or RateScale(1.0, 1.0)
    for optimizer in optimizers:
        factor = scale.normalizing if isinstance(optimizer, NORMALIZING) else scale.plain
        for group in optimizer.param_groups if factor != 1 else ():
            own_decay = isinstance(optimizer, optim.Muon | optim.Adafactor)
            decays = same_decay and (own_decay or group.get("decoupled_weight_decay"))
            for key, by in (
                {"lr": factor} | ({"weight_decay": 1 / factor} if decays else {})
            ).items():
                if (value := group.get(key)) is not None:
                    before.append((group, key, value, by))
                    group[key] = value * by
    try:
        yield
    finally:
        for group, key, value, by in before:
            group[key] = value if group[key] == value * by else group[key] / by


def matched_rate(
    optimizers: Sequence[optim.Optimizer], spread: float, workers: int
) -> AbstractContextManager[None]:
    """Makes up for the shorter steps that an optimizer like Adam takes on a share of a batch.

    It divides by the size of its gradients, of which a share's is the larger by its noise. Each
    worker's step is then as long as one process's would be, but their mean is shorter. So the rate
    is raised by that ratio, as the changes that are averaged show it. Weight decay has no noise.
    """
    factor = math.sqrt(max(1.0, min(spread, workers)))
    return scaled_rates(optimizers, RateScale(plain=1.0, normalizing=factor), same_decay=True)
