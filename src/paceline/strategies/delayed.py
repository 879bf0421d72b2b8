"""Delayed averaging, after Zhu et al. (2021), on the steps of the script's own optimizer."""

from dataclasses import dataclass

from paceline.strategies.background import (
    AveragingPlan,
    Background,
    Chooser,
    FixedChooser,
    require_usable,
)


@dataclass(frozen=True, kw_only=True)
class Delayed(Background):
    """Each worker steps on its share. Its own step stands in for the mean until that has arrived.

    Args:
        delay: the batches that a step's mean has in which to arrive.
        bits: for each weight that is sent: 2, 4, 8 or 32.
    """

    name = "delayed"
    use = "the link is far, and can carry the model in a few bits once a batch"

    delay: int = 2
    bits: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_usable(self.name, self.delay, self.bits)

    def _chooser(self) -> Chooser:
        return FixedChooser(AveragingPlan(1, self.delay, self.bits))
