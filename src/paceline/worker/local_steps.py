"""The worker's half of the strategies under which it steps a copy of its own between pushes.

One object lasts for the run. In a simulation it stands for all workers, so its state is by worker.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from torch import Tensor

from paceline.comm.base import TrainContext, step_whole
from paceline.coordinator.messages import Contribution, Grant, RateScale
from paceline.optim.rates import scaled_rates
from paceline.state.optimizers import clip_factor, scale_all_, total_squared_norm


class LocalSteps(ABC):
    """Keeps the worker's own buffers, and decides what is held when a lease is submitted."""

    def __init__(self, context: TrainContext) -> None:
        self._context = context
        self._unpushed: dict[int, float] = {}  # the weight of the batches that are kept
        self._buffers: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)  # that it changed
        self._lr_scale = 1.0  # of the lease in hand

    def open(self) -> None:
        """A pass begins, from the committed model. What the last left unpushed was dropped."""
        self._unpushed.clear()
        self._buffers.clear()

    def close(self) -> None:  # noqa: B027
        """The pass is over, and the model is the committed one."""

    def state(self, worker: int) -> dict[str, Any]:
        """Between passes: what the worker takes into the next. It may share memory with that."""
        return {}

    def restore(self, worker: int, state: dict[str, Any]) -> None:  # noqa: B027
        """Copies what it needs. An empty state, or another strategy's, changes nothing."""

    def granted(self, worker: int, grant: Grant) -> None:
        """A lease has arrived. If it has fetched, the parameters are the servers'."""
        self._lr_scale = grant.lr_scale

    def resume(self, worker: int, fetched: bool) -> None:
        """A lease begins. The worker's own buffers last until a fetch that follows their push."""
        if fetched and worker not in self._unpushed:
            self._buffers.pop(worker, None)
        self._load_buffers(worker)

    def take(self, contribution: Contribution, keep: bool) -> None:
        """Step with a lease's gradient. Then leave held what is to be pushed, if anything."""
        gradients, replica, worker = (
            self._context.gradients,
            self._context.replica,
            contribution.worker,
        )
        buffers, means = self._buffers[worker], {}
        if contribution.finite and contribution.samples and contribution.made != "nothing":
            self._unpushed[worker] = self._unpushed.get(worker, 0.0) + contribution.weight
            if contribution.weight:
                means = gradients.held
                scale_all_(list(means.values()), contribution.unit / contribution.weight)
                for index in {*buffers, *contribution.touched}.intersection(replica.buffers):
                    replica.require_fit(index)
                    buffers[index] = replica.live(index).clone()
        pushing = not keep and worker in self._unpushed
        gradients.held = self._advance(contribution, means, pushing)
        contribution.touched = sorted([*gradients.held, *buffers]) if pushing else []
        contribution.unit = self._unit(contribution)
        if pushing:
            self._load_buffers(worker)  # this lease may have had no data, or bad data
            del self._unpushed[worker]

    @abstractmethod
    def _advance(
        self, contribution: Contribution, means: dict[int, Tensor], pushing: bool
    ) -> dict[int, Tensor]:
        """Step with the mean gradients, if there are any. Return what to push, if `pushing`."""

    def _unit(self, contribution: Contribution) -> float:
        """The log divides by the lease's weight, and a sum of pushes is to take this one whole."""
        return contribution.weight or 1.0

    def _step_optimizer(self, contribution: Contribution, means: dict[int, Tensor]) -> None:
        optimizers, scale = self._context.optimizers, self._lr_scale
        contribution.notes |= {"scheduled": optimizers.steps, "lr_scale": scale}
        with scaled_rates(optimizers.members, RateScale(scale, scale)):
            step_whole(self._context, means)

    def _load_buffers(self, worker: int) -> None:
        for index, value in self._buffers[worker].items():
            self._context.replica.live(index).copy_(value)


class SummedSteps(LocalSteps):
    """Downpour: plain SGD on the worker's copy. It pushes the sum of the gradients."""

    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        self._sums: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)

    def close(self) -> None:
        self._sums.clear()

    def _advance(
        self, contribution: Contribution, means: dict[int, Tensor], pushing: bool
    ) -> dict[int, Tensor]:
        context, total = self._context, self._sums[contribution.worker]
        factor = 1.0
        if context.clip_norm is not None:
            factor = clip_factor(total_squared_norm([*means.values()]), context.clip_norm)
        groups, entries = context.optimizers.groups, context.replica.layout.entries
        for index, mean in means.items():
            group = groups[entries[index].group or 0]
            rate = float(group.get("lr") or 0.0) * (-1 if group.get("maximize") else 1)
            context.replica.live(index).add_(mean, alpha=-rate * factor)
            total[index] = total[index] + mean if index in total else mean.clone()
        return self._sums.pop(contribution.worker) if pushing else {}


class InnerSteps(LocalSteps):
    """Local SGD, DiLoCo and gossip: the script's optimizer. It pushes fetched minus own weights."""

    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        self._fetched: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)  # if since stepped

    def close(self) -> None:
        self._fetched.clear()

    def _advance(
        self, contribution: Contribution, means: dict[int, Tensor], pushing: bool
    ) -> dict[int, Tensor]:
        live, fetched = self._context.replica.live, self._fetched[contribution.worker]
        if means:
            fetched |= {index: live(index).clone() for index in means.keys() - fetched.keys()}
            self._step_optimizer(contribution, means)
        if not pushing:
            return {}
        del self._fetched[contribution.worker]
        return {index: value.sub_(live(index)) for index, value in fetched.items()}

    def _unit(self, contribution: Contribution) -> float:
        """In the mean, a change counts for all the batches behind it."""
        return self._unpushed.get(contribution.worker, 0.0)
