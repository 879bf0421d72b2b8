"""Encoders that select some entries, and send the gaps between them and their values."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.codecs import decoding, dense, kernels, memory, plain
from paceline.codecs.base import Context, Encoder
from paceline.codecs.formats import LARGEST, Format, Header
from paceline.codecs.memory import Memory
from paceline.codecs.sparsifier import QUANTA, Values
from paceline.errors import UsageError

_VALUES: dict[Values, Encoder] = {  # none has any state
    "fp32": dense.Rounding(dense.fp32),
    "fp16": dense.Rounding(dense.fp16),
    "bf16": dense.Rounding(dense.bf16),
    "int8": dense.FixedPoint(8, None),
    "sign": dense.Signs(256, None),
}


class _Selecting(Encoder):
    """Has error feedback if it is told what its tensors are `like`."""

    def __init__(
        self, values: Encoder, like: Tensor | None, momentum: bool = False, mask: bool = False
    ) -> None:
        self._values = values
        self._takes_momentum = momentum
        self._masks = mask  # the velocity of the entries that are sent
        self.residual = None if like is None else memory.zeros_for(like)
        self.velocity: Tensor | None = None

    @abstractmethod
    def _select(
        self, gradient: Tensor, factor: float, saved: Memory, steps: int
    ) -> tuple[Tensor, Tensor]:
        """Add the gradient to the memory. Returns ascending indices, and the sums there."""

    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        gradient = memory.flat(gradient, self.residual)
        if self._takes_momentum and context.momentum and self.velocity is None:
            self.velocity = memory.zeros_for(gradient)
        saved = Memory(self.residual, self.velocity, context.momentum, context.nesterov)
        indices, sums = self._select(gradient, factor, saved, context.steps)
        values = self._values.encode(sums, 1.0, context)
        loops = kernels.choose("entries", gradient)
        if self.residual is not None:
            decoding.add(values, sums, -1.0)
            loops.settle(saved if self._masks else Memory(self.residual), indices, sums)
        if len(indices) == len(gradient):
            return Header(Format.SPARSE, len(gradient)).before(values)
        width, gaps = loops.to_gaps(indices)
        return Header(Format.SPARSE, len(gradient), width).before(values, gaps)

    def state(self) -> dict[str, Any]:
        saved = {"residual": self.residual, "velocity": self.velocity}
        return {key: value for key, value in saved.items() if value is not None}

    def restore(self, state: dict[str, Any]) -> None:
        if self.residual is not None:
            self.residual.copy_(state["residual"])
            self.velocity = None
            if "velocity" in state:
                self.velocity = torch.empty_like(self.residual).copy_(state["velocity"])


class Largest(_Selecting):
    """Sends `count(size, steps)` entries, but no zeros. Of equal ones it takes the first."""

    def __init__(
        self,
        count: Callable[[int, int], int],
        values: Values,
        like: Tensor | None = None,
        momentum: bool = False,
        mask: bool = False,
    ) -> None:
        super().__init__(_VALUES[values], like, momentum, mask)
        self._count = count

    def _select(
        self, gradient: Tensor, factor: float, saved: Memory, steps: int
    ) -> tuple[Tensor, Tensor]:
        count = self._count(len(gradient), steps)
        return kernels.choose("selection", gradient).largest(gradient, factor, saved, count)


class Above(_Selecting):
    """Without a `theta`, the threshold is `relative` times each gradient's root mean square."""

    def __init__(self, theta: float | None, relative: float, values: Values, like: Tensor) -> None:
        super().__init__(_VALUES[values], like)
        self._theta = theta
        self._relative = relative

    def _select(
        self, gradient: Tensor, factor: float, saved: Memory, steps: int
    ) -> tuple[Tensor, Tensor]:
        theta = min(self._threshold(gradient, factor), LARGEST)
        return kernels.choose("selection", gradient).above(gradient, factor, saved, theta)

    def _threshold(self, gradient: Tensor, factor: float) -> float:
        if self._theta is not None:
            return self._theta
        # In a small tensor no entry could reach that many times it, so half the norm will do.
        relative = min(self._relative, math.sqrt(len(gradient)) / 2)
        return relative * abs(factor) * _root_mean_square(gradient)


class Marked(_Selecting):
    def __init__(self, mark: Callable[[Tensor, int], Tensor], values: Values, like: Tensor) -> None:
        super().__init__(_VALUES[values], like)
        self._mark = mark

    def _select(
        self, gradient: Tensor, factor: float, saved: Memory, steps: int
    ) -> tuple[Tensor, Tensor]:
        sums = plain.accumulate(gradient, factor, saved)
        mask = self._mark(sums, steps)
        if not (isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, sums.shape)):
            raise UsageError("a codec's select must return a boolean mask as long as its input.")
        indices = mask.nonzero().view(-1).to(sums.device)
        return indices, sums[indices]


class Quanta(Above):
    """Sends plus or minus the threshold."""

    def __init__(self, theta: float | None, relative: float, like: Tensor) -> None:
        super().__init__(theta, relative, "sign", like)

    def _threshold(self, gradient: Tensor, factor: float) -> float:
        theta = super()._threshold(gradient, factor)
        if self._theta is None:
            # What a large gradient has left behind would otherwise drain only at the size of the
            # later ones, and all its entries would be sent in every step meanwhile.
            assert self.residual is not None
            theta = min(max(theta, _root_mean_square(self.residual), QUANTA[0]), QUANTA[1])
        self._values = _Quantum(theta)
        return theta


class _Quantum(Encoder):
    _BLOCK = 2**31

    def __init__(self, theta: float) -> None:
        self._levels = np.array([-theta, theta], np.float32)

    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        header = Header(Format.SIGNS, len(gradient), block=self._BLOCK)
        bits = plain.pack(torch.ge(gradient * factor, 0))
        return header.before(np.tile(self._levels, header.blocks), bits)


def _root_mean_square(values: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    if not 1e-15 < norm < math.inf:  # the squares may have left the range of float32
        norm = float(torch.linalg.vector_norm(values, dtype=torch.float64))
    return norm / math.sqrt(max(1, len(values)))
