"""The arithmetic of the codecs in plain torch, for any device. Each kernel has its twin here.

Tensors are flat. What goes into a payload comes back as an array on the host.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from paceline.codecs.formats import (
    BLOCK,
    CURVES,
    LARGEST,
    LARGEST_BF16,
    LEAST_UNIT,
    Bytes,
    gap_width,
)
from paceline.codecs.memory import FAINTEST, Memory
from paceline.errors import ProtocolError


def peak(values: Tensor) -> float:
    return float(values.abs().max()) if len(values) else 0.0


def to_fp32(values: Tensor, factor: float) -> np.ndarray:
    return (values if factor == 1 else values * factor).cpu().numpy()


def add_fp32(body: Bytes, out: Tensor, alpha: float) -> None:
    _add(_upload(body.view(np.float32), out.device), out, alpha)


def to_fp16(values: Tensor, factor: float, scale: float, limit: float) -> np.ndarray:
    return (values * factor).mul_(scale).clamp_(-limit, limit).half().cpu().numpy()


def add_fp16(body: Bytes, unit: float, out: Tensor, alpha: float) -> None:
    _add(_upload(body.view(np.float16), out.device).float().mul_(unit), out, alpha)


def to_bf16(values: Tensor, factor: float) -> np.ndarray:
    rounded = (values * factor).clamp_(-LARGEST_BF16, LARGEST_BF16).bfloat16()
    return rounded.view(torch.int16).cpu().numpy()


def add_bf16(body: Bytes, out: Tensor, alpha: float) -> None:
    _add(_upload(body.view(np.int16), out.device).view(torch.bfloat16).float(), out, alpha)


def to_levels(
    values: Tensor, factor: float, unit: float, bits: int, seed: int | None
) -> np.ndarray:
    top = 2 ** (bits - 1) - 1
    # CUDA would multiply by the reciprocal of a number, which may overflow.
    exact = (values * factor).div_(values.new_full((1,), unit)).clamp_(-top, top)
    if seed is None:
        rounded = exact.round_()
    else:
        generator = torch.Generator(values.device).manual_seed(seed)
        chance = torch.empty_like(exact).uniform_(generator=generator)
        rounded = exact.floor()
        rounded += chance < exact - rounded
    if bits in (8, 16):
        return rounded.to(torch.int8 if bits == 8 else torch.int16).cpu().numpy()
    places = torch.arange(bits, dtype=torch.int16, device=values.device)
    return pack((rounded.short()[:, None] >> places & 1).view(-1))


def add_levels(body: Bytes, unit: float, bits: int, out: Tensor, alpha: float) -> None:
    if bits in (8, 16):
        levels = _upload(body.view(np.int8 if bits == 8 else np.int16), out.device)
    else:
        digits = _unpack(body, len(out) * bits, out.device).view(len(out), bits)
        worth = [2**place for place in range(bits - 1)] + [-(2 ** (bits - 1))]
        weights = torch.tensor(worth, dtype=torch.int16, device=out.device)
        levels = (digits * weights).sum(1, dtype=torch.int16)
    _add(levels.float().mul_(unit), out, alpha)


def to_signs(
    gradient: Tensor, factor: float, residual: Tensor | None, block: int, best: bool
) -> tuple[np.ndarray, np.ndarray]:
    sums = accumulate(gradient, factor, Memory(residual))
    rows, real = _rows(sums, block), _rows(torch.ones_like(sums, dtype=torch.bool), block)
    upper = rows >= 0
    means, energy = _means(rows, real, upper)
    if best:
        least, most = rows.aminmax(dim=1, keepdim=True)
        other = rows >= torch.where(most >= -least, most, least) / 2
        other_means, other_energy = _means(rows, real, other)
        better = other_energy > energy
        upper, means = torch.where(better, other, upper), torch.where(better, other_means, means)
    signs = upper.view(-1)[: len(sums)]
    if residual is not None:
        _saturate(residual.sub_(_expand(means, signs, block)))
    return means.view(-1).cpu().numpy(), pack(signs)


def add_signs(means: Bytes, bits: Bytes, block: int, out: Tensor, alpha: float) -> None:
    pairs = _upload(means.view(np.float32), out.device).view(len(means) // 8, 2)
    _add(_expand(pairs, _unpack(bits, len(out), out.device).bool(), block), out, alpha)


def to_blocks(
    gradient: Tensor, factor: float, residual: Tensor | None, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    sums = accumulate(gradient, factor, Memory(residual))
    rows, half, curve = _rows(sums.float(), BLOCK), 2 ** (bits - 1), CURVES[bits]
    least, most = rows.aminmax(dim=1, keepdim=True)
    peaks = torch.where(most >= -least, most, least)
    units = peaks / peaks.new_full((1,), -half * (half + curve))
    units = (units.view(torch.int32) & -(2**16)).view(torch.float32)  # to bfloat16, toward zero
    units.masked_fill_(units.abs() < LEAST_UNIT, 0)
    exact = rows * units.reciprocal().masked_fill_(units == 0, 0)
    # Levels k - 1 and k are equally near where this is k. Only a wider root is surely rounded well.
    squares = exact.abs().add_((curve**2 - 1) / 4)
    sizes = (squares.double().sqrt_().float() if sums.is_cpu else squares.sqrt_()) - (curve - 1) / 2
    codes = sizes.copysign_(exact).nan_to_num_().clamp_(-half, half - 1).to(torch.int8)
    if residual is not None:
        residual.sub_(_levels(codes, units, bits)[: len(sums)])
    fields = _rows(codes.view(-1)[: len(sums)].view(torch.uint8) & 2**bits - 1, 8 // bits)
    places = torch.arange(fields.shape[1], dtype=torch.uint8, device=sums.device) * bits
    body = (fields << places).sum(1, dtype=torch.uint8)
    return units.bfloat16().view(torch.int16).view(-1).cpu().numpy(), body.cpu().numpy()


def add_blocks(units: Bytes, body: Bytes, bits: int, out: Tensor, alpha: float) -> None:
    scales = _upload(units.view(np.int16), out.device).view(torch.bfloat16).float()
    places = torch.arange(8 - bits, -1, -bits, dtype=torch.int8, device=out.device)
    codes = (_upload(body.view(np.int8), out.device)[:, None] << places >> 8 - bits).view(-1)
    _add(_levels(_rows(codes, BLOCK), scales[:, None], bits)[: len(out)], out, alpha)


def above(gradient: Tensor, factor: float, saved: Memory, theta: float) -> tuple[Tensor, Tensor]:
    sums = accumulate(gradient, factor, saved)
    indices = (sums.abs() > theta).nonzero().view(-1)
    return indices, sums[indices]


def largest(gradient: Tensor, factor: float, saved: Memory, count: int) -> tuple[Tensor, Tensor]:
    sums = accumulate(gradient, factor, saved)
    sizes = sums.abs()
    least = sizes.topk(count, sorted=False).values.min() if count else 0.0
    indices = ((sizes >= least) & (sizes > 0)).nonzero().view(-1)
    if len(indices) > count:
        tied = sizes[indices] == least
        indices = indices[~tied | (tied.cumsum(0) <= count - (~tied).sum())]
    return indices, sums[indices]


def settle(saved: Memory, indices: Tensor, errors: Tensor) -> None:
    """The entries have been sent, but for their errors."""
    assert saved.residual is not None
    saved.residual[indices] = errors
    if saved.velocity is not None:
        saved.velocity[indices] = 0


def to_gaps(indices: Tensor) -> tuple[int, np.ndarray]:
    gaps = indices.diff(prepend=indices.new_full((1,), -1)) - 1
    escapes = {width: int((gaps // (2**width - 1)).sum()) for width in (8, 16)}
    width = gap_width(len(gaps), escapes[8], escapes[16])
    escape = 2**width - 1
    codes = gaps.new_full((len(gaps) + escapes[width],), escape)
    codes[(gaps // escape + 1).cumsum(0) - 1] = gaps % escape
    return width, codes.to(torch.uint8 if width == 8 else torch.int16).cpu().numpy()


def from_gaps(body: Bytes, width: int, count: int, size: int, device: torch.device) -> Tensor:
    escape = 2**width - 1
    codes = _upload(body if width == 8 else body.view(np.int16), device).long() & escape
    real = codes != escape
    indices = ((codes + real).cumsum(0) - 1)[real]
    if len(indices) != count or (len(codes) and not (real[-1] and indices[-1] < size)):
        raise ProtocolError(f"a payload's gaps do not place {count} values among {size} entries")
    return indices


def add_entries(indices: Tensor, values: Tensor, out: Tensor, alpha: float) -> None:
    """No index comes twice."""
    sums = out[indices]
    _add(values, sums, alpha)
    out[indices] = sums


def pack(bits: Tensor) -> np.ndarray:
    if bits.is_cpu:
        return np.packbits(bits.numpy(), bitorder="little")
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    rows = pad(bits.to(torch.uint8), (0, -len(bits) % 8)).view(-(-len(bits) // 8), 8)
    return (rows << places).sum(1, dtype=torch.uint8).cpu().numpy()


def _unpack(body: Bytes, count: int, device: torch.device) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=device)
    return (_upload(body, device)[:, None] >> places & 1).view(-1)[:count]


def accumulate(gradient: Tensor, factor: float, saved: Memory) -> Tensor:
    step = gradient * factor
    if (velocity := saved.velocity) is not None and saved.nesterov:
        step += velocity.copy_(_decay(_saturate(velocity + step), saved.momentum))
    elif velocity is not None:
        step = _saturate(torch.add(_decay(velocity, saved.momentum), step, out=velocity))
    return _saturate(step if saved.residual is None else saved.residual.add_(step))


def _decay(velocity: Tensor, momentum: float) -> Tensor:
    return hardshrink(velocity, FAINTEST).mul_(momentum)


def _saturate(values: Tensor) -> Tensor:
    return values.clamp_(-LARGEST, LARGEST)


def _rows(values: Tensor, block: int) -> Tensor:
    block = min(block, max(1, len(values)))
    return pad(values, (0, -len(values) % block)).view(-(-len(values) // block), block)


def _means(rows: Tensor, real: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's two means, and the sum of squares that they account for."""
    classes = (real & ~upper, real & upper)
    totals = torch.stack([rows.where(each, 0).sum(1, dtype=torch.float64) for each in classes], 1)
    means = totals / torch.stack([each.sum(1) for each in classes], 1).clamp_(min=1)
    return means.float(), (means * totals).sum(1, keepdim=True)


def _levels(codes: Tensor, units: Tensor, bits: int) -> Tensor:
    numbers = codes.float()
    return numbers.abs().add_(CURVES[bits]).mul_(numbers).mul_(units).view(-1)


def _expand(means: Tensor, signs: Tensor, block: int) -> Tensor:
    return torch.where(_rows(signs, block), means[:, 1:], means[:, :1]).view(-1)[: len(signs)]


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array.copy()).to(device)


def _add(decoded: Tensor, out: Tensor, alpha: float) -> None:
    if out.dtype == torch.float64:
        decoded = decoded.double()
    if alpha != 1:
        decoded = decoded * alpha
    if out.dtype == decoded.dtype:
        out += decoded
    else:
        out.copy_(out.float() + decoded)
