"""Fused loops for float32 on the CPU."""

from types import ModuleType

from torch import Tensor

from paceline.codecs import plain
from paceline.codecs.base import Codec


def choose(family: str, tensor: Tensor) -> ModuleType:
    return plain


def compile_for(codec: Codec) -> None:
    """Compile all that the codec needs, or load it from numba's cache."""
