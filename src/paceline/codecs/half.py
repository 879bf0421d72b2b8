"""Floats of 16 bits: half precision with a scale for each tensor, and brain floating point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Codec, Encoder

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class FP16(Codec):
    """Round to 11 significant bits. Each tensor is scaled by a power of two, so none overflows."""

    name = "fp16"
    use = "half the bytes are enough, and training should stay as it is"

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import dense

        return dense.Rounding(dense.fp16)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        return self._encoder(like, seed)


@dataclass(frozen=True, kw_only=True)
class BF16(Codec):
    """Round to 8 significant bits, with the whole range of float32."""

    name = "bf16"
    use = "half the bytes are enough, and the entries of a tensor differ vastly in size"

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import dense

        return dense.Rounding(dense.bf16)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        return self._encoder(like, seed)
