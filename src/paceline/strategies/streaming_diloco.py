"""Streaming DiLoCo (Douillard et al. 2025), on shares of each batch."""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.strategies.background import (
    AveragingPlan,
    Background,
    Chooser,
    FixedChooser,
    require_usable,
)

_MOMENTUM, _DAMPING = 0.4, 0.7
_REGAINED = 0.4  # of the steps that mixing gives up


@dataclass(frozen=True, kw_only=True)
class StreamingDiLoCo(Background):
    """Each worker steps on its share, and after each batch one fragment of the model is averaged.

    Args:
        steps: the batches in which every weight is averaged once.
        delay: the batches that a fragment's mean has in which to arrive.
        bits: for each weight that is sent: 2, 4, 8 or 32.
        outer_lr: the rate of the outer step. The default follows the other options.
        outer_momentum: its momentum factor. The default is 0.4 if steps exceeds delay, or else 0.
        mix: the part of its steps since it sent a fragment that a worker gives up when the mean
            arrives, which keeps the workers closer together. It needs steps above delay.
    """

    name = "streaming-diloco"
    use = "the link is far, and needs several batches to carry the model once"
    _advisable = False

    steps: int = 8
    delay: int = 2
    bits: int = 4
    outer_lr: float | None = None
    outer_momentum: float | None = None
    mix: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_usable(self.name, self.delay, self.bits)
        spec.require_at_least(self.name, self, steps=1, outer_lr=0)
        spec.require_fraction(self.name, self, "mix")
        if self.outer_momentum is not None:
            spec.require_fraction(self.name, self, "outer_momentum")

    @property
    def _plan(self) -> AveragingPlan:
        # A fragment that is sent again before its mean has come has no round of its own.
        rounds = self.delay < self.steps > 1
        mix = self.mix if rounds and self.delay else 0.0
        momentum = _MOMENTUM * rounds if self.outer_momentum is None else self.outer_momentum
        rate = self.outer_lr
        if rate is None:  # longer outer steps harm a script whose own rate is well tuned
            rate = (1 - _DAMPING * momentum) * (1 + _REGAINED * mix * self.delay / self.steps)
        return AveragingPlan(self.steps, self.delay, self.bits, rate, momentum, mix)

    def _chooser(self) -> Chooser:
        return FixedChooser(self._plan)
