"""Every process runs the whole model on the whole piece, with its shards of the dense layers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.parallel.base import LEAD, Action, Arrangement, HeldParameters, Runner, Station, Task
from paceline.parallel.splits import Hybrid, TensorSplit
from paceline.parallel.tensor.dense import dense_layers, overridden
from paceline.parallel.tensor.layers import SplitLayer
from paceline.parallel.tensor.nests import Inputs, mapped, tensors_in
from paceline.parallel.tensor.plans import TensorPlan, named_styles, plan_for
from paceline.parallel.tensor.sharded import Sharded, plain
from paceline.parallel.tensor.team import TensorGroup


class TensorRunner(Runner):
    same_stream = True

    def __init__(self, split: TensorSplit | Hybrid, station: Station) -> None:
        super().__init__(station)
        self._split, self._team = split, TensorGroup(station)
        self._dense = dense_layers(station.model)
        if isinstance(split, TensorSplit):
            named_styles(station.model, split)

    def arrange(self, task: Task | None) -> Arrangement | None:
        if task is None:
            return None
        model = self._station.model
        with self._station.autocast():
            plan = plan_for(model, self._split, self._placed(task.inputs(0, task.size)))
        return plan.arrangement(model)

    def adopt(self, arrangement: Arrangement, shares: HeldParameters) -> None:
        self._plan = plan = msgspec.convert(arrangement.detail, TensorPlan)
        self._shares = shares
        self._layers = {
            name: SplitLayer(
                name, self._dense[name], style, name in plan.paired, self._team, shares
            )
            for name, style in plan.styles.items()
        }
        self._forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {
            layer.dense.module: layer.forward for layer in self._layers.values()
        }

    def run(self, task: Task | None) -> None:
        args, kwargs = self._inputs(task)
        with self._computing("forward"), self._station.autocast():
            output = mapped(plain, self._station.model(*args, **kwargs))
        ends, gradients = self._loss(task, output)
        with self._computing("backward"):
            torch.autograd.backward(ends, gradients)
            self._finish()

    def _inputs(self, task: Task | None) -> Inputs:
        """Alike in layout, which decides dropout's mask, and in whether they need a gradient."""
        if task is None:
            inputs, attached = self._team.from_lead("the inputs", None)
            flags = iter(attached)
            return mapped(lambda t: t.requires_grad_(next(flags)), self._placed(inputs))  # type: ignore[no-any-return]
        inputs = mapped(Tensor.contiguous, task.inputs(0, task.size))
        attached = [tensor.requires_grad for tensor in tensors_in(inputs)]
        self._team.from_lead("the inputs", (copied(inputs), attached))
        return self._placed(inputs)

    def _placed(self, inputs: Inputs) -> Inputs:
        return mapped(lambda tensor: tensor.to(self._station.device), inputs)  # type: ignore[no-any-return]

    def _loss(self, task: Task | None, output: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs that the loss depends on, and their gradients, in every process."""
        ends, held, letter = tensors_in(output), self._shares.tensors, None
        for end in ends:
            self._team.expect_alike("the model's output", end)
        if task is not None:
            start = time.perf_counter()
            leaves = mapped(lambda t: t.detach().requires_grad_(t.requires_grad), output)
            task.backward(leaves, 0, task.size)
            if any(held[layer.dense.weight].grad is not None for layer in self._layers.values()):
                raise UsageError(
                    "loss_fn uses an activation that is not among the model's outputs, which the "
                    "other processes cannot follow. Return it from the model."
                )
            letter = copied([leaf.grad for leaf in tensors_in(leaves)])
            self._station.actions.append(Action("loss", LEAD, 0, start, time.perf_counter()))
        gradients = self._team.from_lead("the loss", letter)
        used = [(end, g) for end, g in zip(ends, gradients, strict=True) if g is not None]
        return [end for end, _ in used], [g.to(end.device, copy=True) for end, g in used]

    def _finish(self) -> None:
        for parameter in self._shares.tensors.values():
            if isinstance(parameter.grad, Sharded):
                parameter.grad = plain(parameter.grad)
        self._team.confirm_alike()

    @contextmanager
    def _computing(self, kind: str) -> Iterator[None]:
        """Backward needs the split layers too, since a model may repeat its forward there."""
        station, team = self._station, self._team
        start, waited = time.perf_counter(), team.waited
        with team.together(), overridden(self._forwards):
            yield
        station.stalled += team.waited - waited
        if station.pace:
            station.pace(time.perf_counter() - start - (team.waited - waited))
        station.actions.append(Action(kind, team.position, 0, start, time.perf_counter()))


def copied(nest: Any) -> Any:
    """To be posted, while the original may be written to."""
    return mapped(lambda tensor: tensor.detach().to("cpu", copy=True), nest)
