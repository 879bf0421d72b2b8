"""Plain batch norm, which sees only a worker's share: how many rows it needs, and its running
variance over the whole batch.

The mean of the workers' variances lacks the spread between their means. So each worker turns its
new term of `running_var` into a second moment about the old `running_mean`. The mean of those is
the batch's, and gives its variance with no more traffic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.state.replica import Replica
from paceline.torch_internals import BatchNorm, DisableTorchDispatch

_plain_forward = BatchNorm.forward
_calls: dict[nn.Module, list["_LayerCall"]] = {}  # the first and the last since each layer's mean


class _LayerCall(NamedTuple):
    values: int  # of each channel
    mean: Tensor  # the running statistics before it
    variance: Tensor


def _layers(model: nn.Module) -> list[BatchNorm]:
    found = [module for module in model.modules() if isinstance(module, BatchNorm)]
    return [layer for layer in found if not isinstance(layer, nn.SyncBatchNorm)]


def least_rows(model: nn.Module) -> int:
    """Of a share, below which accuracy suffers in `benchmarks.batch_norm`."""
    training = [layer for layer in _layers(model) if layer.training]
    return max([16 if isinstance(layer, nn.BatchNorm1d) else 8 for layer in training], default=0)


def _forward(self: BatchNorm, input: Tensor) -> Any:
    if not torch.compiler.is_compiling() and self.training and self in _calls:
        assert self.running_mean is not None and self.running_var is not None
        with DisableTorchDispatch():
            before = self.running_mean.clone(), self.running_var.clone()
        _calls[self][1:] = [_LayerCall(input.numel() // self.num_features, *before)]
    return _plain_forward(self, input)


class RunningVariances:
    """For one window. A layer that is compiled, or has run twice, gets the plain mean."""

    def __init__(self, replica: Replica) -> None:
        indices = {replica.live(index).data_ptr(): index for index in replica.buffers}
        self.buffers: set[int] = set()  # the running means and variances
        self._layers: dict[int, BatchNorm] = {}  # by the index of the variance
        for layer in _layers(replica.model):
            mean, variance = layer.running_mean, layer.running_var
            if mean is not None and variance is not None and variance.data_ptr() in indices:
                self.buffers |= {indices[variance.data_ptr()], indices.get(mean.data_ptr(), -1)}
                if variance.itemsize >= 4 and layer.track_running_stats:
                    self._layers[indices[variance.data_ptr()]] = layer
        self._pooled: list[tuple[int, BatchNorm, _LayerCall, float]] = []
        self._own: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It replaces the class's `forward`, since a hook would be copied with the model."""
        _calls.update({layer: [] for layer in self._layers.values()})
        if self._layers:
            BatchNorm.forward = _forward  # type: ignore[method-assign]
        try:
            yield
        finally:
            BatchNorm.forward = _plain_forward  # type: ignore[method-assign]
            _calls.clear()

    def prepare(self) -> dict[int, int]:
        """Before the mean, and followed by `finish` or `undo`. Gives each call's `values`."""
        for index, layer in self._layers.items():
            if (
                len(calls := _calls.get(layer, [])) == 1
                and calls[0].values
                and (factor := _factor(layer))
            ):
                self._pooled.append((index, layer, calls[0], factor))
        if self._pooled:
            variances, kept, spreads = self._terms()
            self._own = [each.clone() for each in variances]
            torch._foreach_lerp_(
                variances, kept, [1 / call.values for _, _, call, _ in self._pooled]
            )
            torch._foreach_add_(variances, spreads)
        return {index: call.values for index, _, call, _ in self._pooled}

    def agree(self, values: list[dict[int, int]]) -> bool:
        """Whether all workers have prepared the same layers. Any other is given up."""
        odd = {index for one in values for index in one if any(index not in v for v in values)}
        self._layers = {i: layer for i, layer in self._layers.items() if i not in odd}
        return not odd

    def finish(self, shares: list[tuple[float, dict[int, int]]]) -> None:
        """With each worker's part of the weight, and what `prepare` has given it."""
        if self._pooled:
            variances, kept, spreads = self._terms()
            torch._foreach_sub_(variances, spreads)
            torch._foreach_maximum_(variances, kept)
            # Bessel's correction, also for weights that are not in proportion to the rows.
            biases = [sum(p * p / values[i] for p, values in shares) for i, *_ in self._pooled]
            torch._foreach_lerp_(variances, kept, [bias / (bias - 1) for bias in biases])
        self._pooled, self._own = [], []
        for calls in _calls.values():
            calls.clear()

    def undo(self) -> None:
        for (_, layer, _, _), own in zip(self._pooled, self._own, strict=True):
            assert layer.running_var is not None
            layer.running_var.data.copy_(own)
        self._pooled, self._own = [], []

    def _terms(self) -> tuple[list[Tensor], Any, Any]:
        """The variances, their part from earlier batches, and that of the means' latest moves."""
        _, layers, calls, factors = map(list, zip(*self._pooled, strict=True))
        kept = torch._foreach_mul([c.variance for c in calls], [1 - each for each in factors])
        moves = torch._foreach_sub([each.running_mean for each in layers], [c.mean for c in calls])
        spreads = torch._foreach_div(torch._foreach_mul(moves, moves), factors)
        return [layer.running_var.data for layer in layers], kept, spreads


def _factor(layer: BatchNorm) -> float:
    """The weight that its latest batch has had."""
    if layer.momentum is not None:
        return layer.momentum
    assert layer.num_batches_tracked is not None
    return 1 / max(1, int(layer.num_batches_tracked))
