"""The bases of the codecs that send only some entries, be they built in or a script's own."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from paceline.codecs.base import Codec, Encoder
from paceline.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

Values = Literal["fp32", "fp16", "bf16", "int8", "sign"]
QUANTA = 1e-38, 1e38  # the least and the largest threshold that can travel as a value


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
