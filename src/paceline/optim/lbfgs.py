"""One shard's slices of the vectors of L-BFGS. `coordinator.quasi_newton` describes the basis."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.coordinator.quasi_newton import LineSearchResult
from paceline.optim.rule import Rule, Tensors, own_part

_CHUNK = 1 << 16  # elements of each vector that are widened to float64 at a time

Vector = dict[int, Tensor]


class ShardedLBFGS(Rule):
    consults = True

    def __init__(self, history: int) -> None:
        self._pairs: deque[tuple[Vector, Vector]] = deque(maxlen=history)
        self._gradient: Vector | None = None  # of the committed weights
        self._step: Vector = {}  # from those to the trial point
        self._basis: list[Vector] = []

    def reset(self, weights: Tensors) -> None:
        self._pairs.clear()
        self._gradient, self._step = None, {}

    def question(self, gradients: Tensors, weights: Tensors) -> list[float]:
        new = {
            index: gradients[index].to_dense().clone()
            if index in gradients
            else torch.zeros_like(value)
            for index, value in weights.items()
        }
        self._basis = [new]
        if (old := self._gradient) is not None:
            change = {index: new[index] - old[index] for index in new}
            history = [vector for pair in self._pairs for vector in pair]
            self._basis = [*history, self._step, change, new, old]
        gram = torch.zeros(len(self._basis), len(self._basis), dtype=torch.float64, device="cpu")
        for index in new:
            slices = [vector[index].flatten().split(_CHUNK) for vector in self._basis]
            for chunks in zip(*slices, strict=True):
                rows = torch.stack(chunks).double()
                gram += (rows @ rows.T).cpu()
        return gram.flatten().tolist()

    def obey(self, ruling: list[float], weights: Tensors) -> None:
        verdict, *coefficients = ruling
        basis, self._basis = self._basis, []
        if verdict == LineSearchResult.START_AGAIN:
            self.reset(weights)
            return
        if verdict != LineSearchResult.REFUSE:
            for index, step in self._step.items():
                weights[index].add_(step)
            self._gradient = basis[0 if self._gradient is None else -2]
        if verdict == LineSearchResult.TAKE_AND_REMEMBER:
            self._pairs.append((basis[-4], basis[-3]))
        self._step = {index: torch.zeros_like(value) for index, value in weights.items()}
        for coefficient, vector in zip(coefficients, basis, strict=True):
            if coefficient:
                for index, step in self._step.items():
                    step.add_(vector[index], alpha=coefficient)

    def trial(self, weights: Tensors) -> Tensors:
        return {index: weights[index] + step for index, step in self._step.items()}

    def state(self) -> dict[str, Any]:
        if self._gradient is None:
            return {}
        history = [{"step": step, "gradient_change": change} for step, change in self._pairs]
        return {"history": history, "gradient": self._gradient, "trial_step": self._step}

    def restore(self, states: list[dict[str, Any]], weights: Tensors) -> None:
        def vector(key: str, parts: Sequence[dict[str, Any]]) -> Vector:
            return own_part([part[key] for part in parts], weights)

        self.reset(weights)
        if states and all("history" in state for state in states):
            self._gradient, self._step = vector("gradient", states), vector("trial_step", states)
            for pair in zip(*[state["history"] for state in states], strict=True):
                self._pairs.append((vector("step", pair), vector("gradient_change", pair)))
