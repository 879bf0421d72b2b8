"""What a way of splitting must provide, and what it is given.

Only the first process of a group, its *lead*, runs the script's loop. So only that has the data and
`loss_fn`. The others wait inside `join`, and make the same calls on their runners as it does.

So no second copy of the script can draw other data or take another branch. The price is that inputs
travel, and that the lead computes the loss, and therefore prefers the last stage.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from msgspec import Struct
from torch import Tensor, nn

from paceline.cluster.description import Machine
from paceline.parallel.mail import Mail
from paceline.parallel.placement.costs import LEAD as LEAD


class Holding(Struct, frozen=True, array_like=True):
    """Where one parameter lives."""

    members: tuple[int, ...]  # positions in the group, rising
    dim: int | None = None  # along which it is split among them. Otherwise each has all of it
    sizes: tuple[int, ...] = ()  # of their shards, along that
    mirrored: bool = False  # each computes its whole gradient. Otherwise the group sums theirs


class Arrangement(Struct, frozen=True):
    """How a model is split. The first that any group proposes holds for all."""

    holdings: dict[str, Holding]  # by `named_parameters()`. The lead holds those that it leaves out
    detail: Any  # the runner's own, as plain data
    summary: str  # one line, for the user


Counts = Mapping[Tensor, Any]


class Task(Protocol):
    """One call of `run.backward`."""

    size: int  # samples

    def inputs(self, start: int, stop: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The model's arguments, for those samples."""

    def share(self, start: int, stop: int) -> float:
        """Their part of the loss's denominator. If it is 0 their loss is NaN, so leave them out."""

    def backward(
        self, output: Any, start: int, stop: int, whole: bool = False, counts: Counts | None = None
    ) -> None:
        """Compute their loss from the model's output, note it, and call backward on it.

        It is weighted by their share, unless they make a `whole` update. The output's tensors
        must be leaves, detached from the model's graph: they get their gradient in `.grad`.
        `counts` has what `Station.count` has said of them, while they had that graph.
        """


class HeldParameters(Protocol):
    """The parameters that this process holds."""

    @property
    def tensors(self) -> Mapping[str, nn.Parameter]:
        """By name: the model's own parameter if it is held whole, and otherwise a shard of it."""

    def settings(self) -> Any:
        """A snapshot of the optimizers' present settings."""

    def step(self, gradients: Mapping[str, Tensor], settings: Any) -> None:
        """Step these in place. Only for a runner that `steps` by itself."""


class Action(NamedTuple):
    """A bar of the report's timeline. Times are those of `time.perf_counter`."""

    kind: str  # forward, backward or loss
    stage: int
    micro_batch: int
    start: float
    stop: float


@dataclass
class Station:
    """One process's place in its group."""

    model: nn.Module
    device: torch.device
    mail: Mail
    state_factor: float = 2.0  # bytes of the optimizers' state, for each byte of a parameter
    machines: Sequence[Machine] = ()  # the group's, if a cluster file describes them
    pace: Callable[[float], None] | None = None  # call it after computing for so many seconds
    actions: list[Action] = field(default_factory=list)  # of the latest `run`, which appends them
    stalled: float = 0.0  # seconds within those, in which it waited for another process
    mode: Hashable = None  # differs if modules' modes or attributes, or autocast, do
    count: Callable[[Tensor], Any] = lambda output: None  # of a loss that forward has computed
    unread: set[tuple[nn.Module, str]] = field(default_factory=set)  # attributes, by any trace
    autocast_type: torch.dtype | None = None  # around the script's call

    def autocast(self) -> AbstractContextManager[Any]:
        """For forward passes. It caches nothing, since weights may change within the script's."""
        if self.autocast_type is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast_type, cache_enabled=False)


class Runner(ABC):
    """All processes of a group make each call together. Only the lead is given the task.

    Around `arrange` and `run`, the group sees to it that the modules' modes and plain attributes,
    the buffers and `requires_grad` are the lead's everywhere, and seeds the random streams. Calls
    are made outside of autocast.
    """

    same_stream = False
    """Whether all processes must draw the same random numbers."""

    steps = False
    """Whether it steps the optimizer itself, and leaves no gradient."""

    def __init__(self, station: Station) -> None:
        """Raises `UsageError` for a model that it cannot split, if that shows already."""
        self._station = station

    @abstractmethod
    def arrange(self, task: Task | None) -> Arrangement | None:
        """Propose a split, on the lead. At most once, while every process has the whole model.

        It must leave the weights, `.grad` and the buffers as they were, and not call the loss.
        """

    @abstractmethod
    def adopt(self, arrangement: Arrangement, shares: HeldParameters) -> None:
        """Once, before any `run`. It may be another group's proposal. Nothing may travel.

        From now on a parameter that is not held whole has a shape, but no memory.
        """

    @abstractmethod
    def run(self, task: Task | None) -> None:
        """Leave this process's gradients in `.grad` of `shares.tensors`, which were None.

        The group then sums those of a parameter with several holders. Afterwards the model must be
        a plain one again: no hook, no replaced module or `forward`.
        """

    def cuts(self, size: int) -> bool:
        """Whether one gradient of so many samples comes from several calls of the loss."""
        return False

    def linger(self) -> None:  # noqa: B027
        """On a follower, after each `run`: do the work that the lead need not wait for."""

    def flush(self) -> None:  # noqa: B027
        """Finish whatever `run` has left in flight. The weights are about to be read."""
