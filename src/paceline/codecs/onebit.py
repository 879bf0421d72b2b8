"""1-bit SGD (Seide et al. 2014): signs, two means, and error feedback."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from paceline.codecs.base import Codec, Encoder
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class OneBit(Codec):
    """Send each entry's sign, which stands for the mean of the entries of that sign in its block.

    The paper's blocks are columns. Blocks of one length save as much whatever a tensor's shape.

    An entry far larger than its block's mean takes hundreds of steps to get through. The best split
    parts a block at half its peak, and not at zero, if that leaves less error. Replies always use
    it, or workers would lag just where the weights move most.

    Args:
        block: how many consecutive entries share two means. A multiple of 8.
        split: zero, as in the paper, or best, which gets outliers through sooner.
    """

    name = "1bit"
    use = "a thirtieth of the bytes are enough, and every weight should move at every step"
    _remembers = True

    block: int = 2048
    split: Literal["zero", "best"] = "zero"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.block <= 2**24 or self.block % 8:
            raise UsageError(
                f"{self.name}:block is {self.block}, but must be a multiple of 8, from 8 to 2**24."
            )

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import dense

        return dense.Signs(self.block, like, best=self.split == "best")

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import dense

        return dense.Signs(self.block, None, best=True)
