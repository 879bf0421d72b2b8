"""What the options of the codecs that send only some entries have in common."""

import math
from dataclasses import dataclass
from typing import Literal

from paceline.codecs.base import Codec
from paceline.errors import UsageError

Values = Literal["fp32", "fp16", "bf16", "int8", "sign"]


@dataclass(frozen=True, kw_only=True)
class Sparsifier(Codec):
    """Sends some entries, and saves up the rest.

    Args:
        values: fp32, fp16, bf16, int8 or sign, for the entries sent. The error is saved up too.
    """

    _remembers = True

    values: Values = "fp32"

    @property
    def _reply_values(self) -> Values:
        """Coarser ones would need several replies to move a weight, and workers would lag."""
        return "fp32" if self.values == "fp32" else "fp16"


def require_fraction(codec: Codec, key: str) -> None:
    if not 0 < (value := getattr(codec, key)) <= 1:
        raise UsageError(
            f"{codec.name}:{key} is {value}, but must be above 0 and at most 1. "
            "It is the fraction of the entries that is sent."
        )


def kept(ratio: float, size: int) -> int:
    """Rounded up, so that no tensor starves. The slack keeps 7% of 100 from being 8."""
    return math.ceil(ratio * size * (1 - 1e-12))


def replied(ratio: float, size: int, senders: int) -> int:
    """All that the senders can have touched, and a little more to catch up with."""
    return min(size, math.ceil(1.125 * max(1, senders) * kept(ratio, size)))
