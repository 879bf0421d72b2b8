"""Fused loops for float32 on the CPU. Their twins in `codecs.plain` serve every other tensor.

Each module here is a family of loops, which is compiled, or loaded from numba's cache, when it is
imported. None checks its bounds: `codecs.formats` vouches for a payload's lengths.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from paceline.codecs import plain
from paceline.codecs.base import Codec, Context


def choose(family: str, tensor: Tensor) -> ModuleType:
    """The module whose functions of that family suit the tensor."""
    return _load(family) if tensor.is_cpu and tensor.dtype == torch.float32 else plain


def compile_for(codec: Codec) -> None:
    """Get ready all that the codec needs on the CPU, so that no step waits for the compiler."""
    from paceline.codecs import decoding

    if codec._collective:
        return
    sample = torch.arange(64, dtype=torch.float32, device="cpu")
    for encoder in (codec._encoder(sample, 0), codec._reply_encoder(sample, 0, 1)):
        decoding.add(encoder.encode(sample, 1.0, Context()), torch.zeros_like(sample), 1.0)


@functools.cache
def _load(family: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{family}")
