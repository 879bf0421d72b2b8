"""The worker's half of elastic averaging (Zhang et al. 2015, algorithms 1 and 2).

With its own weights x, the centre z, and old values on every right-hand side:

    d = alpha * (x - z)                    on the lease that pushes, and otherwise 0
    v = momentum * v - rate * g(x + momentum * v)
    x = x + v - d,    z = z + d

The model holds x + momentum * v. A step of the script's optimizer from there lands on the new
x + v, so any optimizer may stand in for `rate * g`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.comm.base import TrainContext
from paceline.coordinator.messages import Contribution, Grant
from paceline.state import tree
from paceline.state.devices import copy_all
from paceline.strategies import EASGD
from paceline.worker.local_steps import LocalSteps


@dataclass
class _Own:
    weights: list[Tensor]  # kept apart from the model, which any fetch overwrites
    centre: list[Tensor]
    velocity: list[Tensor]  # empty without momentum
    version: int = 0  # of the centre
    alpha: float = 0.0


class ElasticSteps(LocalSteps):
    def __init__(self, context: TrainContext, options: EASGD) -> None:
        super().__init__(context)
        self._options = options
        self._workers: dict[int, _Own] = {}
        self._digest: str | None = None  # of the centre, when the last pass ended
        self._restored = False  # since then

    def open(self) -> None:
        """Workers go on from their own weights, unless the script has edited or frozen any."""
        super().open()
        if not self._restored and self._digest != self._describe():
            self._workers.clear()
        self._restored = False

    def close(self) -> None:
        self._digest = self._describe()

    def state(self, worker: int) -> dict[str, Any]:
        """The centre is left out, since the first lease of a pass fetches it."""
        if not (own := self._workers.get(worker)):
            return {}
        return {
            "elastic_weights": dict(enumerate(own.weights)),
            "elastic_velocity": dict(enumerate(own.velocity)),
        }

    def restore(self, worker: int, state: dict[str, Any]) -> None:
        if "elastic_weights" not in state:
            return
        own = self._workers[worker] = self._at_centre()
        for key, targets in (("elastic_weights", own.weights), ("elastic_velocity", own.velocity)):
            for index, value in state[key].items() if targets else ():
                targets[index].copy_(value)
        self._restored = True

    def granted(self, worker: int, grant: Grant) -> None:
        super().granted(worker, grant)
        model = self._model()
        if worker not in self._workers:
            self._workers[worker] = self._at_centre()
        own = self._workers[worker]
        own.alpha = self._options.beta / grant.workers
        if grant.fetch:
            copy_all(own.centre, model)
            own.version = grant.version
            self._load(own)

    def _advance(
        self, contribution: Contribution, means: dict[int, Tensor], pushing: bool
    ) -> dict[int, Tensor]:
        own = self._workers[contribution.worker]
        pulls = self._pulls(own) if pushing else {}
        if means:
            self._step_optimizer(contribution, means)
            model = self._model()
            for velocity, new, old in zip(own.velocity, model, own.weights, strict=False):
                torch.sub(new, old, out=velocity)
            copy_all(own.weights, model)
        if pushing:
            contribution.notes |= {"centre": own.version, "alpha": own.alpha}
            for index, pull in pulls.items():
                own.weights[index].add_(pull)
        if pushing or own.velocity:
            self._load(own)
        return pulls

    def _at_centre(self) -> _Own:
        model = self._model()
        velocity = [*map(torch.zeros_like, model)] if self._options.momentum else []
        return _Own([*map(torch.clone, model)], [*map(torch.clone, model)], velocity)

    def _pulls(self, own: _Own) -> dict[int, Tensor]:
        """-d, which the worker adds and the centre subtracts."""
        return {
            index: (own.centre[index] - own.weights[index]).mul_(own.alpha)
            for index, parameter in enumerate(self._context.replica.parameters)
            if parameter.requires_grad or not torch.equal(own.centre[index], own.weights[index])
        }

    def _load(self, own: _Own) -> None:
        model = self._model()
        copy_all(model, own.weights)
        for value, velocity in zip(model, own.velocity, strict=False):
            value.add_(velocity, alpha=self._options.momentum)

    def _model(self) -> list[Tensor]:
        return [parameter.data for parameter in self._context.replica.parameters]

    def _describe(self) -> str:
        trainable = [parameter.requires_grad for parameter in self._context.replica.parameters]
        return tree.digest([self._model(), trainable])
