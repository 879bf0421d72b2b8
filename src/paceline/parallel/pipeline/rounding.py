"""Activations and their gradients in 16 or 8 bits, in the formats of `bf16` and `quantize`.

There is no error feedback, since the next tensor belongs to other samples.
"""

from typing import Any

import torch
from torch import Tensor

from paceline.codecs import decoding, dense
from paceline.codecs.formats import LARGEST

Rounded = list[Any]  # the payload, the shape, and an empty tensor of the original's type

_SMALL = 256  # entries, up to which rounding saves no time
_HUGE = 4096.0  # a mask that has been added is at least so far from 0, and an activation rarely is
_RARELY = 1e-3


def encode(tensor: Tensor, bits: int, gradient: bool) -> Tensor | Rounded:
    """The tensor itself, if rounding would save nothing or would hide an overflow."""
    plain = tensor.layout == torch.strided and tensor.is_floating_point()
    if not plain or tensor.numel() <= _SMALL or 8 * tensor.element_size() <= bits:
        return tensor
    least, most = torch.stack(tensor.aminmax()).tolist()
    if not -LARGEST <= least <= most <= LARGEST:
        return tensor
    values = tensor.flatten().float().contiguous()
    huge = bits == 8 and not gradient and max(-least, most) >= _HUGE
    # A block has one scale, so that masked entries would round all others to 0.
    if huge and (values.abs() >= _HUGE).float().mean() > _RARELY:
        return encode(tensor, 16, gradient)
    payload = dense.bf16(values, 1.0) if bits == 16 else dense.blocks(values, 1.0, bits)
    return [payload, list(tensor.shape), tensor.new_empty(0)]


def prepare(bits: int, device: torch.device) -> None:
    """Load the loops before free memory is read, and not in one stage after another."""
    sample = torch.ones(2 * _SMALL, dtype=torch.float32, device=device)
    if isinstance(rounded := encode(sample, bits, gradient=False), list):
        decode(rounded, device)


def decode(rounded: Rounded, device: torch.device) -> Tensor:
    payload, shape, like = rounded
    values = torch.zeros(shape, dtype=torch.float32, device=device)
    decoding.add(payload, values, 1.0)
    return values.to(like.dtype)
