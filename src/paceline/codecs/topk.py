"""Gradient dropping (Aji and Heafield 2017): the largest entries, with error feedback."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Encoder
from paceline.codecs.sparsifier import Sparsifier, kept, replied, require_fraction

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class TopK(Sparsifier):
    """Add the gradient to what is saved up, and send the largest entries of each tensor.

    Args:
        ratio: the fraction of the entries that is sent, rounded up.
    """

    name = "top-k"
    use = "the link is very slow, whatever the optimizer"
    _advisable = False

    ratio: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "ratio")

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(lambda size, steps: kept(self.ratio, size), self.values, like)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(
            lambda size, steps: replied(self.ratio, size, senders), self._reply_values
        )
