"""Encoders that send every entry. Sparsifiers use them for the entries that they send."""

import math
import random
from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.codecs import kernels, memory, plain
from paceline.codecs.base import Context, Encoder
from paceline.codecs.formats import BLOCK, EXPONENTS, LARGEST, Format, Header


class Rounding(Encoder):
    def __init__(self, write: Callable[[Tensor, float], bytes]) -> None:
        self._write = write

    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        return self._write(*memory.single(gradient, factor))


def fp32(values: Tensor, factor: float) -> bytes:
    return Header(Format.FP32, len(values)).before(plain.to_fp32(values, factor))


def bf16(values: Tensor, factor: float) -> bytes:
    body = kernels.choose("floats", values).to_bf16(values, factor)
    return Header(Format.BF16, len(values)).before(body)


def fp16(values: Tensor, factor: float) -> bytes:
    # The peak lands between 2**14 and 2**15. The least exponent still keeps every denormal.
    exponent = max(-126, math.frexp(_peak(values, factor))[1] - 15)
    limit = 2.0**15 - 16 * (exponent + 15 == 128)  # else the largest floats would round to 2**128
    body = kernels.choose("floats", values).to_fp16(values, factor, 2.0**-exponent, limit)
    return Header(Format.FP16, len(values), exponent=exponent).before(body)


class FixedPoint(Encoder):
    """Rounds stochastically if it has a seed."""

    def __init__(self, bits: int, seed: int | None) -> None:
        self._bits = bits
        self._seed = seed  # of the last payload. Each is drawn from the one before

    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        values, factor = memory.single(gradient, factor)
        fraction, exponent = math.frexp(_peak(values, factor) / (2 ** (self._bits - 1) - 1))
        exponent = min(max(exponent - (fraction == 0.5), EXPONENTS[0]), 129 - self._bits)
        if self._seed is not None:
            self._seed = random.Random(self._seed).getrandbits(63)
        loops = kernels.choose("levels", values)
        body = loops.to_levels(values, factor, 2.0**exponent, self._bits, self._seed)
        return Header(Format.FIXED, len(values), self._bits, exponent).before(body)

    def state(self) -> dict[str, Any]:
        return {} if self._seed is None else {"seed": self._seed}

    def restore(self, state: dict[str, Any]) -> None:
        if self._seed is not None:
            self._seed = state["seed"]


class Feedback(Encoder):
    """Has error feedback if it is told what its tensors are `like`."""

    def __init__(self, like: Tensor | None) -> None:
        self.residual = None if like is None else memory.zeros_for(like)

    def state(self) -> dict[str, Any]:
        return {} if self.residual is None else {"residual": self.residual}

    def restore(self, state: dict[str, Any]) -> None:
        if self.residual is not None:
            self.residual.copy_(state["residual"])


class Signs(Feedback):
    """With `best`, a block is split at half its peak, and not at zero, if that is more exact."""

    def __init__(self, block: int, like: Tensor | None, best: bool = False) -> None:
        super().__init__(like)
        self._block = block
        self._best = best

    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        values = memory.flat(gradient, self.residual)
        loops = kernels.choose("signs", values)
        means, bits = loops.to_signs(values, factor, self.residual, self._block, self._best)
        return Header(Format.SIGNS, len(values), block=self._block).before(means, bits)


class QuantizedBlocks(Feedback):
    def __init__(self, bits: int, like: Tensor | None) -> None:
        super().__init__(like)
        self._bits = bits

    def encode(self, gradient: Tensor, factor: float, context: Context) -> bytes:
        return blocks(memory.flat(gradient, self.residual), factor, self._bits, self.residual)


def blocks(values: Tensor, factor: float, bits: int, residual: Tensor | None = None) -> bytes:
    """Of flat values. A residual is added to them first, and is left with the rounding errors."""
    body = kernels.choose("blocks", values).to_blocks(values, factor, residual, bits)
    return Header(Format.BLOCKS, len(values), bits, block=BLOCK).before(*body)


def _peak(values: Tensor, factor: float) -> float:
    return min(LARGEST, kernels.choose("peaks", values).peak(values) * abs(factor))
