"""The options of codecs that need a protocol of their own, which is in `comm.coded`."""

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


@dataclass(frozen=True, kw_only=True)
class Factors(Codec):
    """Send a linear layer's inputs and output errors, where they are smaller than its gradient."""

    name = "factors"
    use = "the model is mostly wide linear layers, batches are small, and you want no loss at all"
    _collective = True
