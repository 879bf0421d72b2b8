"""Dynamic fixed point (Courbariaux et al. 2015), with stochastic rounding (Gupta et al. 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from paceline.codecs.base import Codec, Encoder
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Fixed(Codec):
    """Send whole multiples of a power of two, which is chosen for each tensor.

    The paper adjusts the scale now and then by the rate of overflows. A gradient is all there
    before it is sent, so here each gets the finest scale at which nothing overflows.

    Args:
        bits: for each entry, sign included, from 2 to 16. Fastest are 4, 8 and 16.
        rounding: stochastic is unbiased. Nearest has half the error, but loses small entries.
    """

    name = "fixed"
    use = "a quarter of the bytes are enough, or the strategy throws gradients away"

    bits: int = 8
    rounding: Literal["nearest", "stochastic"] = "stochastic"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.bits <= 16:
            raise UsageError(f"{self.name}:bits is {self.bits}, but must be from 2 to 16.")

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import dense

        return dense.FixedPoint(self.bits, seed if self.rounding == "stochastic" else None)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import dense

        return dense.FixedPoint(self.bits, None)  # what is rounded off is sent later, so no bias
