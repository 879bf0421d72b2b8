"""Calls `evaluate=` on the main worker, often enough for a curve and at little cost."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from paceline.coordinator.messages import Evaluated
from paceline.errors import UsageError
from paceline.net.link import Channel
from paceline.state import randomness
from paceline.worker.parts import apply_modes

_SHORTEST_GAP = 1.0  # seconds
_GAP_PER_SECOND = 20  # so that it takes at most a twentieth of an epoch
_evaluating = ContextVar("evaluating", default=False)

Evaluate = Callable[[Any], Mapping[str, Any]]


@contextmanager
def evaluating(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Eval mode and no gradients. The modes and the random streams are put back afterwards."""
    modes = [(module, module.training) for root in roots for module in root.modules()]
    token = _evaluating.set(True)
    try:
        for root in roots:
            root.eval()
        with torch.no_grad(), randomness.preserved():
            yield
    finally:
        _evaluating.reset(token)
        apply_modes(modes)


def is_evaluating() -> bool:
    return _evaluating.get()


def numbers_by_name(result: Any, source: str) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"{source} returned {result!r:.80}. Return numbers by name: {{'accuracy': 0.9}}."
        ) from None


class Evaluator:
    """Unless it is `timed`, it is never due by itself."""

    def __init__(
        self, evaluate: Evaluate, model: nn.Module, channel: Channel, timed: bool = True
    ) -> None:
        self._timed = timed
        self._evaluate = evaluate
        self._model = model
        self._channel = channel
        self._steps: int | None = None
        self._due = 0.0

    def due(self, steps: int) -> bool:
        return self._timed and steps != self._steps and time.monotonic() >= self._due

    def now(self, steps: int, fetch: Callable[[], None] = lambda: None) -> None:
        """`fetch` loads the committed model, and its time counts as the evaluation's."""
        if steps == self._steps:
            return
        start = time.monotonic()
        fetch()
        with evaluating([self._model]):
            metrics = numbers_by_name(self._evaluate(self._model), "evaluate=")
        self._channel.send(Evaluated(steps, metrics))
        end = time.monotonic()
        self._steps, self._due = steps, end + max(_SHORTEST_GAP, _GAP_PER_SECOND * (end - start))
