"""Makes each piece of a batch take its share of a set time, whatever its real arithmetic takes."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from benchmarks.time_to_loss.tasks import BATCH

Batch = tuple[Tensor, Tensor]


class Piece(NamedTuple):
    start: float
    seconds: float
    """That it was meant to take."""

    late: float
    """The seconds by which its last gradient came after that."""


class Pace:
    """Gradients are held back one by one, so that an exchange can overlap backward.

    Forward has a third of the time. Clipping, the optimizer and a codec take what they really do.
    """

    def __init__(self, parameters: list[Tensor], batch_seconds: float) -> None:
        self.pieces: list[Piece] = []
        self._row_seconds = batch_seconds / BATCH
        self._entries = sum(parameter.numel() for parameter in parameters)
        self._done = 0
        for parameter in parameters:
            parameter.register_hook(partial(self._hold, parameter.numel()))

    def over(self, batches: Iterable[Batch], computed: int | None = None) -> Iterator[Batch]:
        """With `computed`, only so many rows are passed on, in the time of them all."""
        for x, y in batches:
            self.pieces.append(Piece(time.monotonic(), len(x) * self._row_seconds, 0.0))
            self._done = 0
            yield (x, y) if computed is None else (x[:computed], y[:computed])

    def _hold(self, entries: int, gradient: Tensor) -> None:
        self._done += entries
        if not self.pieces or self._done > self._entries:
            return
        piece = self.pieces[-1]
        left = piece.start + piece.seconds * (1 + 2 * self._done / self._entries) / 3
        left -= time.monotonic()
        if self._done == self._entries:
            self.pieces[-1] = piece._replace(late=max(0.0, -left))
        if left > (0 if self._done == self._entries else piece.seconds / 10):
            time.sleep(left)
