"""What the three ways of sharing a coded gradient have in common."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from paceline.comm.base import TrainContext, step_whole
from paceline.comm.catchup.replay import Delivery as Delivery
from paceline.comm.coded.peers import Peers, SumTerm
from paceline.coordinator.messages import Contribution
from paceline.coordinator.rounds import Reduce
from paceline.state.devices import copy_all


class Round(ABC):
    """One attempt at an update. Until `finish`, it changes nothing that a later attempt reads."""

    def __init__(self) -> None:
        self.parts: dict[int, SumTerm] = {}  # by parameter. They are summed before `travel`

    def travel(self, peers: Peers, sums: dict[int, Tensor]) -> None:  # noqa: B027
        """Runs on a thread, which may be left behind, and so writes only to this round."""

    def prepare(self) -> None:  # noqa: B027
        """On the worker's own thread during `travel`: what it can do ahead of `finish`."""

    @abstractmethod
    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        """The update is committed. Returns the mean gradients that have yet to be stepped with."""

    @abstractmethod
    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        """Before `finish`, for a joiner's `Method.replay`. It shares the round's memory."""


class Method(ABC):
    """Holds a worker's gradient from its first lease of a round to the update."""

    def __init__(self, context: TrainContext, rank: int) -> None:
        self._context = context
        self._rank = rank
        self._scratch: dict[int, Tensor] = {}

    def open(self) -> None:  # noqa: B027
        """A pass begins."""

    def close(self) -> None:  # noqa: B027
        """The pass is over."""

    def forget(self) -> None:  # noqa: B027
        """What was taken has been applied, or never will be."""

    def regrouped(self) -> None:  # noqa: B027
        """What has been sent so far is lost."""

    def own_state(self) -> dict[str, Any]:
        """This and the next three are those of `Exchange`."""
        return {}

    def restore_own(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass

    def common_state(self) -> dict[str, Any]:
        return {}

    def restore_common(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass

    @abstractmethod
    def take(self, contribution: Contribution, workers: int) -> tuple[list[int], int]:
        """Add a lease. Returns sizes for the others' `begin`, and a guess at the bytes to send."""

    @abstractmethod
    def begin(self, attempt: Reduce, indices: list[int], workers: int) -> Round:
        """`indices` are the parameters that anyone has touched."""

    def same_course(self, attempt: Reduce, other: Reduce, workers: int) -> bool:
        """Whether `begin` does the same for two attempts that differ only in their sizes."""
        return True

    @abstractmethod
    def replay(self, delivery: Delivery) -> dict[int, Tensor]:
        """What `finish` did and returned, in the same order, on which a clipped step depends."""

    def repeat(self, delivery: Delivery) -> None:
        """In a joiner. It spoils the method."""
        self.step(self.fit_for_step(self.replay(delivery)))

    def fit_for_step(self, means: dict[int, Tensor]) -> dict[int, Tensor]:
        """Like their parameters, and in memory of their own if the optimizer might keep them."""
        replica, stock = self._context.replica, self._context.optimizers.stock
        targets, sources = [], []
        for index, mean in means.items():
            like = replica.parameters[index]
            alike = (mean.device, mean.dtype) == (like.device, like.dtype)
            if not (stock and alike and mean.stride() == like.stride()):
                means[index] = self.scratch(index) if stock else torch.empty_like(like)
                targets.append(means[index])
                sources.append(mean)
        copy_all(targets, sources)
        return means

    def step(self, means: dict[int, Tensor]) -> None:
        step_whole(self._context, means)

    def scratch(self, index: int) -> Tensor:
        """Memory like the parameter's, and the same each time."""
        like, kept = self._context.replica.live(index), self._scratch.get(index)
        if kept is None or kept.device != like.device:
            kept = self._scratch[index] = torch.empty_like(like)
        return kept

    def _held(self, attempt: Reduce, index: int) -> SumTerm:
        """This worker's term of the mean gradient."""
        gradients = self._context.gradients
        value = gradients.held.get(index) if self._rank in attempt.workers else None
        return SumTerm(self._context.replica.live(index), value, gradients.unit / attempt.divisor)
