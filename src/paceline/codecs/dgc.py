"""Deep Gradient Compression (Lin et al. 2018): top-k of the velocity, not of the gradient."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.codecs.base import Encoder
from paceline.codecs.sparsifier import Sparsifier, kept, replied, require_fraction
from paceline.coordinator import spec

if TYPE_CHECKING:
    from torch import Tensor

_FIRST_RATIO = 0.25


@dataclass(frozen=True, kw_only=True)
class DGC(Sparsifier):
    """Apply momentum on the worker, and send the largest entries that are saved up.

    With gradient h and momentum m: u = m u + h and v = v + u, or in Nesterov's form u = m (u + h)
    and v = v + u + h. What is sent is taken from v. Unlike the authors' code, it compresses
    vectors too, and its sampled threshold only finds candidates, of which exactly the largest are
    sent. The paper has ratio=0.001 and mask=true.

    Args:
        ratio: the fraction of the entries that is sent after the warm-up, rounded up.
        warmup: the batches over which that fraction falls exponentially from 0.25.
        mask: whether u is zeroed where an entry is sent. That keeps old momentum from acting late,
            but lowers the rate of the entries that are sent most often by up to 1 - m.
    """

    name = "dgc"
    use = "the link is very slow, and the optimizer is SGD with momentum"
    _takes_momentum = True

    ratio: float = 0.01
    warmup: int = 100
    mask: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "ratio")
        spec.require_at_least(self.name, self, warmup=0)

    def _ratio_at(self, steps: int) -> float:
        if steps >= self.warmup or self.ratio >= _FIRST_RATIO:
            return self.ratio
        return _FIRST_RATIO * (self.ratio / _FIRST_RATIO) ** (steps / self.warmup)

    def _encoder(self, like: Tensor, seed: int) -> Encoder:
        from paceline.codecs import sparse

        return sparse.Largest(
            lambda size, steps: kept(self._ratio_at(steps), size),
            self.values,
            like,
            momentum=True,
            mask=self.mask,
        )

    def _reply_encoder(self, like: Tensor, seed: int, senders: int) -> Encoder:
        from paceline.codecs import sparse

        # The gradients that it answers were encoded a step ago.
        return sparse.Largest(
            lambda size, steps: replied(self._ratio_at(max(0, steps - 1)), size, senders),
            self._reply_values,
        )
