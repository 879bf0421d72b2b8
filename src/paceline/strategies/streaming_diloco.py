"""Streaming DiLoCo (Douillard et al. 2025), on shares of each batch.

A worker keeps the steps that it has taken while a fragment was on its way, where the paper mixes
its weights with the new ones. So every sample counts.
"""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.strategies.background import (
    AveragingPlan,
    Background,
    Chooser,
    FixedChooser,
    require_usable,
)

_MOMENTUM, _DAMPING = 0.5, 0.7


@dataclass(frozen=True, kw_only=True)
class StreamingDiLoCo(Background):
    """Each worker steps on its share, and after each batch one fragment of the model is averaged.

    Args:
        steps: the batches in which every weight is averaged once.
        delay: the batches that a fragment's mean has in which to arrive.
        bits: for each weight that is sent: 2, 4, 8 or 32.
        outer_lr: the rate of the outer step. The default is 1 - 0.7 outer_momentum.
        outer_momentum: its momentum factor. The default is 0.5 (1 - delay / steps), and at least 0.
    """

    name = "streaming-diloco"
    use = "the link is far, and needs several batches to carry the model once"

    steps: int = 8
    delay: int = 2
    bits: int = 4
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_usable(self.name, self.delay, self.bits)
        spec.require_at_least(self.name, self, steps=1, outer_lr=0)
        if self.outer_momentum is not None:
            spec.require_fraction(self.name, self, "outer_momentum")

    @property
    def _plan(self) -> AveragingPlan:
        momentum = self.outer_momentum
        if momentum is None:  # it overshoots if the mean comes late in its round
            momentum = _MOMENTUM * max(0.0, 1 - max(1, self.delay) / self.steps)
        # Momentum lengthens the steps, which harms a script whose own rate is well tuned.
        rate = 1 - _DAMPING * momentum if self.outer_lr is None else self.outer_lr
        return AveragingPlan(self.steps, self.delay, self.bits, rate, momentum)

    def _chooser(self) -> Chooser:
        return FixedChooser(self._plan)
