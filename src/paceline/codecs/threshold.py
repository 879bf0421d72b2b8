"""Sparsification by a fixed threshold, with error feedback, and Strom's (2015) with signs only."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Codec, Encoder
from paceline.codecs.sparsifier import Sparsifier, replied, require_fraction
from paceline.coordinator import spec
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Threshold(Sparsifier):
    """Add the gradient to what is saved up, and send the entries that have grown large enough.

    Args:
        theta: the magnitude that an entry must exceed, in the units of the mean gradient.
        reply: the fraction of the weights that a server's reply may change, for each sender.
    """

    name = "threshold"
    use = "you know the size of the gradients, and the bytes should fall as they do"

    theta: float = 0.01
    reply: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, theta=0)
        require_fraction(self, "reply")

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Above(self.theta, self.values, like)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(
            lambda size, steps: replied(self.reply, size, senders), self._reply_values
        )


@dataclass(frozen=True, kw_only=True)
class Strom(Codec):
    """Send plus or minus theta for each entry that has grown beyond it, and save up the rest.

    The paper spends 32 bits on an entry. Here it takes a gap of 8 or 16 bits, and one for the sign.

    Args:
        theta: in the units of the mean gradient. No entry moves by more in one step.
        reply: the fraction of the weights that a server's reply may change, for each sender.
    """

    name = "strom"
    use = "you can tune the threshold, and want the fewest bytes for each entry"
    _remembers = True

    theta: float = 0.01
    reply: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1e-38 <= self.theta <= 1e38:
            raise UsageError(f"{self.name}:theta is {self.theta}, but must be from 1e-38 to 1e38.")
        require_fraction(self, "reply")

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Quanta(self.theta, like)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(lambda size, steps: replied(self.reply, size, senders), "fp16")
