"""Makes up for the shorter steps that an optimizer like Adam takes on a share of a batch.

It divides by the size of its gradients, of which a share's is the larger by its noise. Each
worker's step is then as long as one process's would be, but their mean is shorter. So the rate is
raised by that ratio, as the changes that are averaged show it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import optim

from paceline.optim.rates import NORMALIZING


@contextmanager
def matched_rate(optimizers: list[optim.Optimizer], spread: float, workers: int) -> Iterator[None]:
    """Around a step. The script and its schedulers never see the other rate."""
    factor, before = math.sqrt(min(spread, workers)), []
    for optimizer in optimizers if factor > 1 else ():
        for group in optimizer.param_groups if isinstance(optimizer, NORMALIZING) else ():
            changes = {"lr": group["lr"] * factor}
            own_decay = isinstance(optimizer, optim.Muon | optim.Adafactor)
            if own_decay or group.get("decoupled_weight_decay"):  # which has no noise
                changes["weight_decay"] = group["weight_decay"] / factor
            before.append((group, {key: group[key] for key in changes}))
            group.update(changes)
    try:
        yield
    finally:
        for group, options in before:
            group.update(options)
