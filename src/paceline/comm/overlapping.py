"""An averager that lets gradients leave while backward is still running."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from paceline.comm.averaging import Averager, Terms
from paceline.state.departures import Departures
from paceline.state.devices import Later
from paceline.state.replica import Replica


class OverlappingAverager(Averager):
    """Once one worker's gradients have begun to leave, its `Part` is `early`, and all workers must
    take part in that transfer, even if the batch is then dropped."""

    def __init__(self, replica: Replica, overlaps: bool) -> None:
        self._replica = replica
        self._departures: Departures | None = None  # during a backward pass that overlaps
        self._sent: dict[int, tuple[Tensor, int]] = {}  # gradients, and their versions then
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._produced, index))
            for index, parameter in enumerate(replica.parameters)
            if overlaps and parameter.requires_grad
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def overlapping(self, weight: Later[float] | None, waits: bool = False) -> Iterator[None]:
        if not (weight and self._hooks and self.apart is None and self._can_overlap()):
            yield
            return
        held = len(self._hooks) // 4 if waits else 0
        self._departures = departures = Departures(partial(self._depart, weight), held)
        try:
            yield
        finally:
            self._departures = None
            departures.flush()

    @abstractmethod
    def _can_overlap(self) -> bool:
        """Asked before each backward pass."""

    @abstractmethod
    def _depart(self, weight: Later[float], index: int, gradient: Tensor) -> None: ...

    def _home(self, index: int) -> Tensor | None:
        """Where a gradient is copied before it departs."""
        return None

    def _changed(self, terms: Terms) -> list[int]:
        """The gradients that have left, and are no longer what they were then."""
        sent = self._sent.items()
        return [i for i, (left, then) in sent if terms.get(i) is not left or left._version != then]

    def _produced(self, index: int, parameter: Tensor) -> None:
        gradient, departures = parameter.grad, self._departures
        if not departures or gradient is None or gradient.is_sparse or index in self._sent:
            return
        self._sent[index] = gradient, gradient._version
        departures.add(index, gradient.detach(), self._home(index))
