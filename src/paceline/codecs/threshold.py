"""Sparsification by a threshold, with error feedback, and Strom's (2015) with signs only.

No fixed threshold suits all layers and losses, so by default it follows each tensor's gradient. An
entry of the usual size that is only noise then waits for about `relative` squared steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Codec, Encoder
from paceline.codecs.sparsifier import QUANTA, Sparsifier, replied, require_fraction
from paceline.coordinator import spec
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Threshold(Sparsifier):
    """Add the gradient to what is saved up, and send the entries that have grown large enough.

    Args:
        relative: an entry must exceed this many times the root mean square of its gradient.
        theta: a fixed magnitude in the place of that, in the units of the mean gradient.
        reply: the fraction of the weights that a server's reply may change, for each sender.
    """

    name = "threshold"
    use = "a few entries of each gradient are far larger than the rest"

    relative: float = 4.0
    theta: float | None = None
    reply: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, relative=0, theta=0)
        require_fraction(self, "reply")

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Above(self.theta, self.relative, self.values, like)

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
        relative: theta is this many times the root mean square of each tensor's gradient, or the
            root mean square of what is saved up if that is larger.
        theta: a fixed one, as in the paper, in the units of the mean gradient.
        reply: the fraction of the weights that a server's reply may change, for each sender.
    """

    name = "strom"
    use = "you want the fewest bytes for each entry that is sent"
    _advisable = False
    _remembers = True

    relative: float = 3.0
    theta: float | None = None
    reply: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, relative=0)
        if self.theta is not None and not QUANTA[0] <= self.theta <= QUANTA[1]:
            raise UsageError(f"{self.name}:theta is {self.theta}, but must be from 1e-38 to 1e38.")
        require_fraction(self, "reply")

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Quanta(self.theta, self.relative, like)

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(lambda size, steps: replied(self.reply, size, senders), "fp16")
