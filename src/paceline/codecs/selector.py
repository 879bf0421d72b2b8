"""The base of a script's own codecs, which say only what is to be sent."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Encoder
from paceline.codecs.sparsifier import Sparsifier, replied, require_fraction

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Selector(Sparsifier):
    """Add the gradient to what is saved up, and send the entries that `select` marks.

    Args:
        reply: the fraction of the weights that a server's reply may change, for each sender.
    """

    reply: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "reply")

    @abstractmethod
    def select(self, saved: Tensor, steps: int) -> Tensor:
        """A mask over one tensor's flat `saved` sums, which it must leave as they are."""

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Marked(self.select, self.values, like)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(
            lambda size, steps: replied(self.reply, size, senders), self._reply_values
        )
