"""Passes gradients on as backward makes them, and never leaves a GPU without work for that."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.state.devices import on_gpu, on_stream, side_stream

Listener = Callable[[int, Tensor], None]


class Departures:
    """The listener hears of each gradient in their order, and of one on the CPU at once.

    If it reads a GPU's gradient from the host, it hears once the GPU has made and copied that. The
    host may by then have queued all of the backward pass, which is what `flush` is for.

    Args:
        held: how many gradients must exist before the first leaves. The listener may then wait for
            a result of the forward pass, while the GPU has those to work on.
    """

    def __init__(self, listener: Listener, held: int = 0) -> None:
        self._listener, self._held = listener, held
        self._waiting: deque[tuple[int, Tensor, Any]] = deque()  # each with its event, if any

    def add(self, index: int, gradient: Tensor, home: Tensor | None) -> None:
        """The gradient is copied to its `home` first."""
        crosses = on_gpu(gradient) and (home is None or home.is_cpu)
        if home is not None and home is not gradient:
            home.copy_(gradient, non_blocking=crosses)
        event = (
            torch.accelerator.current_stream(gradient.device).record_event() if crosses else None
        )
        self._waiting.append((index, gradient, event))
        self._held -= 1
        while self._held < 0 and self._waiting and _has_passed(self._waiting[0][2]):
            self._tell(*self._waiting.popleft())

    def flush(self) -> None:
        """After backward."""
        while self._waiting:
            self._tell(*self._waiting.popleft())

    def drop(self) -> None:
        """Nobody hears of the rest, and no copy writes to a home after this."""
        while self._waiting:
            if (event := self._waiting.pop()[2]) is not None:
                event.synchronize()

    def _tell(self, index: int, gradient: Tensor, event: Any) -> None:
        if event is None:
            self._listener(index, gradient)
            return
        event.synchronize()
        with on_stream(side_stream(gradient.device)):  # or a codec would wait for all of backward
            self._listener(index, gradient)


def _has_passed(event: Any) -> bool:
    return event is None or bool(event.query())
