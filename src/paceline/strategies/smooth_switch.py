"""Smooth switch (Vora, Joshi and Patel 2024): asynchronous at first, synchronous in the end.

Gradients gather in a buffer, which is applied once it holds K. K rises with a count t, from 1 to
the number of live workers.
"""

import dataclasses
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self

from paceline.coordinator import spec
from paceline.coordinator.ledger import Lease
from paceline.coordinator.messages import Contribution, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.errors import UsageError
from paceline.strategies.asynchronous import Asynchronous, AsyncPolicy
from paceline.strategies.base import next_whole_batch

_LARGEST_K = 1024  # how far a user's function is tabulated
_HORIZON = 2**40  # a count that no run reaches


@dataclass(frozen=True, kw_only=True)
class SmoothSwitch(Asynchronous):
    """A buffer whose threshold K rises from asynchronous to synchronous.

    Args:
        step: the period S, in units of `count`. The default is 5 / the learning rate at `join`.
        schedule: "step" is K = start + increment * floor(t / S). "linear" is the same without the
            floor: buffers alternate between the two nearest sizes. "exponential" is
            K = floor(start * 2 ** (t / S)). Or a function from t to K that never falls.
        start: K at t = 0.
        increment: how much K rises in a period.
        cap: the largest K. The number of live workers always caps it too.
        count: whether t counts gradients received or updates made.
        buffer: whether an update is the sum or the mean of its gradients.
        wait: whether a contributor waits for the update, or goes on with the current weights.
    """

    name = "smooth-switch"
    use = "you want async early and sync late, and will tune the period"

    step: float | None = None
    schedule: Literal["step", "linear", "exponential"] | Callable[[int], float] | list[int] = "step"
    start: int = 1
    increment: int = 1
    cap: int | None = None
    count: Literal["gradients", "updates"] = "gradients"
    buffer: Literal["sum", "mean"] = "sum"
    wait: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step is not None and not self.step > 0:
            raise UsageError(f"smooth-switch:step is {self.step}, but must be above 0.")
        spec.require_at_least(self.name, self, start=1, increment=0, cap=1)
        if not isinstance(self.schedule, str) and (self.step or self.start != 1):
            raise UsageError(
                "a function as schedule= gives K by itself. Leave out step= and start=."
            )
        if self.increment != 1 and self.schedule not in ("step", "linear"):
            raise UsageError("increment= belongs to the step and linear schedules. Leave it out.")

    def _resolved(self, learning_rate: float | None) -> Self:
        if callable(self.schedule):
            return dataclasses.replace(self, schedule=tabulate(self.schedule))
        if self.step is not None or isinstance(self.schedule, list):
            return self
        if not learning_rate:
            raise UsageError(
                "smooth-switch takes its period from the learning rate, and the optimizer has "
                "none above 0. Set the period yourself: smooth-switch:step=500."
            )
        return dataclasses.replace(self, step=max(1, round(5 / learning_rate)))

    def _policy(self) -> Policy:
        return SmoothSwitchPolicy(self)


class SmoothSwitchPolicy(AsyncPolicy):
    def __init__(self, options: SmoothSwitch) -> None:
        super().__init__(options)
        self.averaged = options.buffer == "mean"
        self._options = options
        self._t = 0
        self._k = self._wanted()  # fixed while a buffer fills
        self._carry = 0.0  # the fractions of K that earlier buffers left over

    def offer(self, worker: int, scene: Scene) -> Span | None:
        if self._options.wait and worker in scene.log.unfolded:
            return None
        return next_whole_batch(worker, scene)

    def due(self, scene: Scene) -> bool:
        return len(scene.log.buffer) >= self.threshold(scene)

    def threshold(self, scene: Scene) -> int:
        k = min(self._k + self._carry, self._options.cap or math.inf, len(scene.team.live))
        return max(1, int(k))

    def wakes(self) -> bool:
        return True

    def contributed(self, lease: Lease, contribution: Contribution) -> None:
        self._t += self._options.count == "gradients"

    def updated(self) -> None:
        self._t += self._options.count == "updates"
        self._carry = (self._k + self._carry) % 1
        self._k = self._wanted()

    def state(self) -> dict[str, Any]:
        return {"t": self._t, "carry": self._carry}

    def restore(self, state: dict[str, Any]) -> None:
        self._t, self._carry = state["t"], state["carry"]
        self._k = self._wanted()

    def _wanted(self) -> float:
        options = self._options
        if isinstance(options.schedule, list):
            return 1 + bisect_right(options.schedule, self._t)
        assert options.step is not None
        periods = self._t / options.step
        if options.schedule == "exponential":
            return math.floor(options.start * 2 ** min(periods, 32))
        whole = math.floor(periods) if options.schedule == "step" else periods
        return options.start + options.increment * whole


def tabulate(schedule: Callable[[int], float]) -> list[int]:
    """The counts at which a monotone function reaches 2, 3, ..., so that no code need travel."""
    seen: dict[int, float] = {}

    def k_at(t: int) -> float:
        if t not in seen:
            try:
                seen[t] = float(schedule(t))
            except OverflowError:
                seen[t] = math.inf
        return seen[t]

    rises: list[int] = []
    low = 0
    for k in range(2, _LARGEST_K + 1):
        high, stride = low, 1
        while high < _HORIZON and not k_at(high) >= k:
            low, high, stride = high + 1, high + stride, stride * 2
        if high >= _HORIZON:
            break
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if k_at(middle) >= k else (middle + 1, high)
        rises.append(low)

    counts = sorted(seen)
    for earlier, later in pairwise(counts):
        if not seen[later] >= seen[earlier]:
            raise UsageError(
                f"the schedule function gives K={seen[earlier]:g} at t={earlier} and "
                f"K={seen[later]:g} at t={later}. Make it one that never falls."
            )
    return rises
