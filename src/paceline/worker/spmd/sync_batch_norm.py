"""`nn.SyncBatchNorm` over the rows of all workers, on any device and without a process group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.torch_internals import disable_current_modes
from paceline.worker.spmd.collectives import Collectives, Dependence

NAME = "SyncBatchNorm"


def syncs_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())


@contextmanager
def synchronizing(
    model: nn.Module, collectives: Callable[[str], Collectives | None]
) -> Iterator[None]:
    """The class's `forward` is replaced, so that copies of a model and saved ones have no trace of
    it. Where there are no `collectives`, this worker has the whole batch."""
    plain = nn.SyncBatchNorm.forward
    if syncs_batch_norm(model):
        torch.compiler.reset()  # code that has been compiled already would not notice

    @torch.compiler.disable(reason="SyncBatchNorm waits for the other workers")  # type: ignore[untyped-decorator]
    def training(layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
        found = collectives(NAME)
        return _normalized(layer, x, found) if found else plain(layer, x)

    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Any:
        return training(self, input) if self.training else plain(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.SyncBatchNorm.forward = plain  # type: ignore[method-assign]


def _normalized(layer: nn.SyncBatchNorm, x: Tensor, collectives: Collectives) -> Tensor:
    layer._check_input_dim(x)
    collectives.coupled = True  # a reentrant checkpoint records its graph only during backward
    with disable_current_modes():
        moments, count = _moments(x, collectives)
        if layer.track_running_stats and count:
            _track(layer, moments.detach(), count)
    mean, variance = moments
    scale = torch.rsqrt(variance + layer.eps)
    scale = scale if layer.weight is None else scale * layer.weight
    shift = -mean * scale if layer.bias is None else layer.bias - mean * scale
    return _affine(x, scale, shift)


def _moments(x: Tensor, collectives: Collectives) -> tuple[Tensor, int]:
    """The batch's mean and biased variance by channel, and how many values each is of."""
    dtype, size = torch.promote_types(x.dtype, torch.float32), x.numel() // x.shape[1]
    own = torch.zeros(3, x.shape[1], dtype=torch.float64, device="cpu")
    if size:
        variance, mean = torch.var_mean(x.detach().to(dtype), [0, *range(2, x.dim())], correction=0)
        own[0], own[1:] = size, torch.stack([mean, variance])
    terms, differentiable = collectives.exchange(NAME, own, x)
    sizes, means, variances = torch.stack(list(terms.values()) or [own], dim=1)
    count = int(sizes[:, 0].sum())
    if terms and count == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got {x.shape}")
    mean = (sizes * means).sum(0) / max(1, count)
    variance = (sizes * (variances + (means - mean).square())).sum(0) / max(1, count)
    moments = torch.stack([mean, variance]).to(x.device, dtype)
    if differentiable:
        places, chain = dict.fromkeys(terms, slice(0, 2)), partial(_chain, max(1, count))
        moments = collectives.attach(
            moments, x, Dependence(NAME, places, moments.shape, moments.shape, chain)
        )
    return moments, count if terms else 0


def _chain(count: int, cotangent: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    of_mean, of_variance = cotangent / count
    return _affine(x, 2 * of_variance, of_mean - 2 * of_variance * moments[0])


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    return (x * scale.view(shape)).add_(shift.view(shape)).to(x.dtype)


def _track(layer: nn.SyncBatchNorm, moments: Tensor, count: int) -> None:
    mean, variance, batches = layer.running_mean, layer.running_var, layer.num_batches_tracked
    assert mean is not None and variance is not None and batches is not None
    batches.add_(1)
    factor = 1 / int(batches) if layer.momentum is None else layer.momentum
    mean.lerp_(moments[0].to(mean.dtype), factor)
    variance.lerp_((moments[1] * count / (count - 1)).to(variance.dtype), factor)
