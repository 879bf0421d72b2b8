"""Several backward passes that make one worker's gradient, and are exchanged once.

Unlike under `run.no_sync()`, the workers need not make as many, and do not meet before the last.
The caller answers for their weights, so their losses are not read.
"""

import math
from typing import Any

import torch
from torch import Tensor

from paceline.state import devices
from paceline.worker.cutting.turns import Turn
from paceline.worker.spmd.batch import Batch
from paceline.worker.spmd.hooks import Backward
from paceline.worker.spmd.sharing import Sharing
from paceline.worker.spmd.window import WorkerWindow
from paceline.worker.worker import Worker


class Summands:
    """It lasts for one window."""

    def __init__(self, worker: Worker, window: WorkerWindow, sharing: Sharing) -> None:
        self._worker, self._window, self._sharing = worker, window, sharing
        self._losses: list[Tensor | float] = []  # so far, with their scales

    def add(self, hand: Batch, turn: Turn, backward: Backward, root: Tensor | None) -> Any:
        worker, gradients = self._worker, self._window.gradients
        assert worker.summand
        scale, last = worker.summand
        if not self._losses:
            worker.script.note_backward(gradients.stash())
        self._losses.append(0.0 if root is None else root * scale)
        with turn.check.paused():
            total = devices.item_later(torch.as_tensor(sum(self._losses))) if last else None
        hand.in_backward = True
        try:
            with self._window.sync.averager.overlapping((lambda: hand.unit) if last else None):
                result = backward.scaled(scale)()
        finally:
            hand.in_backward = False
        turn.finish(
            shares_initial=False, micro_batch=True
        )  # a tape would hold every pass's tensors
        if total:
            loss, self._losses = total(), []
            turn.add_metrics({"loss": loss}, worker.metrics, hand.contribution)
            self._sharing.share(hand, gradients.of(), False, math.isfinite(loss))
        return result
