"""Quantisation by blocks, with error feedback."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Codec, Encoder
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Quantize(Codec):
    """Round each entry to the nearest of a few levels, which are scaled for each block of 128.

    The outermost level is the block's entry of the largest magnitude, with its sign. The levels lie
    closer together near zero, and zero is one of them, so an entry without a gradient gets none.

    Args:
        bits: for each entry: 2, 4 or 8. The scales add an eighth of a bit.
    """

    name = "quantize"
    use = "an eighth of the bytes are enough, and the loss should stay that of exact gradients"
    _remembers = True

    bits: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in (2, 4, 8):
            raise UsageError(f"{self.name}:bits is {self.bits}, but must be 2, 4 or 8.")

    @property
    def _sliceable(self) -> bool:
        return True

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import dense

        return dense.QuantizedBlocks(self.bits, like)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import dense

        return dense.QuantizedBlocks(self.bits, None)
