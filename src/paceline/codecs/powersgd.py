"""The options of PowerSGD. Its arithmetic is in `optim.low_rank`."""

from dataclasses import dataclass

from paceline.codecs.base import Codec
from paceline.coordinator import spec


@dataclass(frozen=True, kw_only=True)
class PowerSGD(Codec):
    """Send each weight matrix's gradient as the product of two thin ones, with error feedback.

    Args:
        rank: the width of the two thin matrices.
    """

    name = "powersgd"
    use = "there are many workers: its bytes do not grow with their number"
    _remembers = True
    _collective = True

    rank: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, rank=1)
