"""The codecs and the tensors that the shared tests go through."""

import torch

from paceline.codecs import as_codec, decoding
from paceline.codecs.base import Context

ROWS = [
    "fp16",
    "bf16",
    "fixed",
    "fixed:bits=2,rounding=nearest",
    "fixed:bits=4,rounding=nearest",
    "fixed:bits=11,rounding=nearest",
    "fixed:bits=16,rounding=nearest",
    "quantize",
    "quantize:bits=2",
    "quantize:bits=8",
    "1bit",
    "1bit:block=24,split=best",
    "threshold",
    "threshold:theta=1.5",
    "threshold:theta=0,values=bf16",
    "top-k",
    "top-k:ratio=0.2,values=int8",
    "top-k:ratio=1,values=fp16",
    "strom",
    "strom:theta=1.5",
    "dgc",
    "dgc:ratio=0.05,values=sign,mask=true",
]
LATE = Context(steps=10**6)
LARGEST = torch.finfo(torch.float32).max


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


AWKWARD = {
    "empty": torch.zeros(0, 3),
    "scalar": torch.tensor(-2.5),
    "one": torch.tensor([3.0]),
    "odd": noise(3, 1367),
    "zeros": torch.zeros(77),
    "huge": noise(333).clamp(-1, 1) * LARGEST,
    "denormal": noise(333) * 1e-42,
    "ties": noise(2500).sign() * 2,
    "positive": noise(129).abs(),
    "wide range": noise(1025) * 10 ** (8 * noise(1025, seed=1)).clamp(-30, 30),
}


def encoder_for(text, like, seed=0):
    return as_codec(text)._encoder(like, seed)


def decoded(payload, like):
    """In float64, which holds any sum of a few payloads."""
    out = torch.zeros(like.shape, dtype=torch.float32, device=like.device)
    decoding.add(payload, out, 1.0)
    return out.double()


def sent(encoder, gradient, factor=1.0, context=LATE):
    return decoded(encoder.encode(gradient, factor, context), gradient)
