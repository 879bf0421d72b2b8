"""What a worker tells the view besides its samples: their tokens, and the learning rate.

Neither waits for a GPU.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from paceline.state.devices import on_gpu
from paceline.state.optimizers import Optimizers


class TokenCounter:
    def __init__(self) -> None:
        self._count = 0
        self._pending: deque[tuple[Tensor, Any]] = deque()

    def add(self, batch: Any) -> None:
        for fields in _mappings(batch):
            mask, ids = fields.get("attention_mask"), fields.get("input_ids")
            usable = isinstance(mask, Tensor) and mask.ndim == 2 and not mask.is_nested
            if usable and mask.is_cpu:
                self._count += int(mask.count_nonzero())
            elif usable and on_gpu(mask):
                count = mask.count_nonzero().to("cpu", non_blocking=True)
                self._pending.append(
                    (count, torch.accelerator.current_stream(mask.device).record_event())
                )
            elif isinstance(ids, Tensor):
                self._count += ids.numel()

    def take(self) -> int:
        """Those since the last call. A GPU that is behind has its own counted by a later one."""
        while self._pending and self._pending[0][1].query():
            self._count += int(self._pending.popleft()[0])
        count, self._count = self._count, 0
        return count


def learning_rate(optimizers: Optimizers) -> float | None:
    """The first group's."""
    rate = optimizers.groups[0].get("lr")
    readable = isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.is_cpu)
    return float(rate) if readable else None  # type: ignore[arg-type]


def _mappings(batch: Any) -> Iterator[Any]:
    """The batch, or its parts, as in `(inputs, labels)`."""
    for each in batch if isinstance(batch, list | tuple) else [batch]:
        if isinstance(each, Mapping):
            yield each
