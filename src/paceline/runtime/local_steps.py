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

    def take(self, contribution: Contribution, keep: bool) -> None:
        """Step with a lease's gradient. Then leave held what is to be pushed, if anything."""
        gradients, first_buffer = self._kit.gradients, self._kit.replica.buffers.start
        total = self._sums[contribution.worker]
        if contribution.touched and contribution.weight:
            factor = contribution.unit / contribution.weight
            means = {index: value * factor for index, value in gradients.held.items()}
            self._step(means)
            for index, mean in means.items():
                total[index] = total[index] + mean if index in total else mean
        buffers = [index for index in contribution.touched if index >= first_buffer]
        contribution.unit = contribution.weight or 1.0  # the sum is of means already
        gradients.held = {} if keep else self._sums.pop(contribution.worker)
        contribution.touched = [] if keep else sorted(gradients.held) + buffers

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
