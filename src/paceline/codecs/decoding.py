"""Reading any codec's payload.

A server and its workers add the same payloads to their copies of the weights, which must stay
equal. So a value is decoded to float32, multiplied by alpha and added, each with its own rounding
and never fused, which gives the same bits on every device.
"""

import torch
from torch import Tensor

from paceline.codecs import formats, kernels
from paceline.codecs.formats import Format, Payload


def add(payload: bytes, out: Tensor, alpha: float) -> None:
    """`out += alpha * decoded`. A payload that raises ProtocolError has left `out` as it was."""
    parsed = formats.parse(payload, out.numel())
    out = out.detach()
    if parsed.values and parsed.header.width:
        _add_sparse(parsed, parsed.values, out, alpha)
        return
    ordered = out.contiguous()
    _add_dense(parsed.values or parsed, ordered.view(-1), alpha)
    if ordered is not out:
        out.copy_(ordered)


def _add_dense(payload: Payload, out: Tensor, alpha: float) -> None:
    header, body, _ = payload
    unit = 2.0**header.exponent
    match header.format:
        case Format.FP32:
            kernels.choose("entries", out).add_fp32(body, out, alpha)
        case Format.FP16:
            kernels.choose("floats", out).add_fp16(body, unit, out, alpha)
        case Format.BF16:
            kernels.choose("floats", out).add_bf16(body, out, alpha)
        case Format.FIXED:
            kernels.choose("levels", out).add_levels(body, unit, header.width, out, alpha)
        case Format.SIGNS:
            means, bits = body[: 8 * header.blocks], body[8 * header.blocks :]
            kernels.choose("signs", out).add_signs(means, bits, header.block, out, alpha)
        case Format.BLOCKS:
            units, codes = body[: 2 * header.blocks], body[2 * header.blocks :]
            kernels.choose("blocks", out).add_blocks(units, codes, header.width, out, alpha)


def _add_sparse(payload: Payload, values: Payload, out: Tensor, alpha: float) -> None:
    loops, count = kernels.choose("entries", out), values.header.size
    indices = loops.from_gaps(payload.body, payload.header.width, count, out.numel(), out.device)
    if not count:
        return
    decoded = torch.zeros(count, dtype=torch.float32, device=out.device)
    _add_dense(values, decoded, 1.0)
    if out.is_contiguous():
        loops.add_entries(indices, decoded, out.view(-1), alpha)
        return
    offsets, last = torch.zeros_like(indices), 0
    for length, stride in zip(out.shape[::-1], out.stride()[::-1], strict=True):
        offsets += indices % length * stride
        indices = indices // length
        last += (length - 1) * stride
    loops.add_entries(offsets, decoded, out.as_strided((last + 1,), (1,)), alpha)
