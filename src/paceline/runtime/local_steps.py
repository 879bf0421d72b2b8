"""The worker's half of Downpour: plain SGD on its own copy, and the sum that it will push."""

from collections import defaultdict

from torch import Tensor

from paceline.core.messages import Contribution
from paceline.exchange.base import Kit
from paceline.state.optimizers import clip_factor, squared_norm


class LocalSteps:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._sums: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)  # by worker
        self._buffers: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)  # that it changed

    def resume(self, worker: int, fetched: bool) -> None:
        """A lease begins. The worker's own buffers last until a fetch that follows their push."""
        if fetched and worker not in self._sums:
            self._buffers.pop(worker, None)
        self._load_buffers(worker)

    def take(self, contribution: Contribution, keep: bool) -> None:
        """Step with a lease's gradient. Then leave held what is to be pushed, if anything."""
        gradients, replica = self._kit.gradients, self._kit.replica
        total, buffers = self._sums[contribution.worker], self._buffers[contribution.worker]
        if contribution.touched and contribution.weight:
            factor = contribution.unit / contribution.weight
            means = {index: value * factor for index, value in gradients.held.items()}
            self._step(means)
            for index, mean in means.items():
                total[index] = total[index] + mean if index in total else mean
        for index in contribution.touched:
            if index in replica.buffers:
                replica.require_fit(index)
                buffers[index] = replica.live(index).clone()
        if not keep:
            self._load_buffers(contribution.worker)  # this lease may have had no data, or bad data
        contribution.unit = contribution.weight or 1.0  # the sum is of means already
        gradients.held = {} if keep else self._sums.pop(contribution.worker)
        contribution.touched = [] if keep else sorted([*gradients.held, *buffers])

    def _load_buffers(self, worker: int) -> None:
        for index, value in self._buffers[worker].items():
            self._kit.replica.live(index).copy_(value)

    def _step(self, means: dict[int, Tensor]) -> None:
        kit = self._kit
        factor = 1.0
        if kit.clip_norm is not None:
            factor = clip_factor(sum(map(squared_norm, means.values())), kit.clip_norm)
        groups, entries = kit.optimizers.groups, kit.replica.layout.entries
        for index, mean in means.items():
            group = groups[entries[index].group or 0]
            rate = float(group.get("lr") or 0.0) * (-1 if group.get("maximize") else 1)
            kit.replica.live(index).add_(mean, alpha=-rate * factor)
