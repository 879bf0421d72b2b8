"""Every process runs the whole model on the whole piece, with its shards of the dense layers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.functional import linear

from paceline.errors import UsageError
from paceline.parallel.base import LEAD, Action, Arrangement, HeldParameters, Runner, Station, Task
from paceline.parallel.splits import Hybrid, TensorSplit
from paceline.parallel.tensor.dense import Dense, Style, dense_layers, overridden
from paceline.parallel.tensor.plans import TensorPlan, named_styles, plan_for
from paceline.parallel.tensor.sharded import Sharded, joined, part_of, plain
from paceline.parallel.tensor.team import TensorGroup
from paceline.parallel.values import Inputs, map_nest, nest_tensors
from paceline.state.absent import made_up


@dataclass
class SplitLayer:
    """The forward pass of a split layer, on DTensor.

    column   Replicate @ Shard -> Shard                    backward sums the input's gradient
    row      Shard @ Shard     -> Partial -> Replicate     forward sums the output
    """

    name: str
    dense: Dense
    style: Style
    paired: bool  # a column layer whose output stays in shards, for a row layer
    team: TensorGroup
    shares: HeldParameters

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Sharded):
            self.team.expect_alike(f"the input of {self.name}", x)
        return self._column(plain(x)) if self.style == "column" else self._row(x)

    def unsummed(self, x: Tensor) -> Tensor:
        """A column layer that leaves `x` only this process's term of its gradient."""
        weight = self.shares.tensors[self.dense.weight]
        part = linear(x, weight.t() if self.dense.transposed else weight, self._bias())
        return joined(part, self.team, self.dense.outputs, self.paired)

    def _column(self, x: Tensor) -> Tensor:
        width, rows = self.dense.outputs, x.reshape(-1, x.shape[-1])
        whole = DTensor.from_local(rows, self.team.mesh, [Replicate()], run_check=False)
        columns: DTensor = linear(whole, self._weight())  # type: ignore[assignment]
        return joined(self._finished(columns.to_local(), x), self.team, width, self.paired)

    def _row(self, x: Tensor) -> Tensor:
        part = part_of(x, self.team)
        rows = self._spread(part.reshape(-1, part.shape[-1]), 1, x.shape[-1])
        terms: DTensor = linear(rows, self._weight())  # type: ignore[assignment]
        return self._finished(terms.redistribute(placements=[Replicate()]).to_local(), x)

    def _finished(self, product: Tensor, x: Tensor) -> Tensor:
        """Not a view of what `to_local` gave, since the model may write to it."""
        product, bias = product.view(*x.shape[:-1], product.shape[-1]), self._bias()
        return product.clone() if bias is None else product + bias.to(product.dtype)

    def _bias(self) -> Tensor | None:
        return self.shares.tensors[self.dense.bias] if self.dense.bias else None

    def _weight(self) -> Tensor:
        dense, style = self.dense, self.style
        weight = self._spread(
            self.shares.tensors[dense.weight], dense.dim(style), dense.width(style)
        )
        return weight.t() if dense.transposed else weight

    def _spread(self, part: Tensor, dim: int, length: int) -> DTensor:
        shape = torch.Size((length, part.shape[1]) if dim == 0 else (part.shape[0], length))
        return DTensor.from_local(
            part, self.team.mesh, [Shard(dim)], run_check=False, shape=shape, stride=(shape[1], 1)
        )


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
        with self._station.autocast(), made_up(model.parameters(), dense=False):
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
            output = map_nest(plain, self._station.model(*args, **kwargs))
        ends, gradients = self._loss(task, output)
        with self._computing("backward"):
            torch.autograd.backward(ends, gradients)
            self._finish()

    def _inputs(self, task: Task | None) -> Inputs:
        """Alike in layout, which decides dropout's mask, and in whether they need a gradient."""
        if task is None:
            inputs, attached = self._team.from_lead("the inputs", None)
            flags = iter(attached)
            return map_nest(lambda t: t.requires_grad_(next(flags)), self._placed(inputs))  # type: ignore[no-any-return]
        inputs = map_nest(Tensor.contiguous, task.inputs(0, task.size))
        attached = [tensor.requires_grad for tensor in nest_tensors(inputs)]
        self._team.from_lead("the inputs", (copied(inputs), attached))
        return self._placed(inputs)

    def _placed(self, inputs: Inputs) -> Inputs:
        return map_nest(lambda tensor: tensor.to(self._station.device), inputs)  # type: ignore[no-any-return]

    def _loss(self, task: Task | None, output: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs that the loss depends on, and their gradients, in every process."""
        ends, held, letter = nest_tensors(output), self._shares.tensors, None
        for end in ends:
            self._team.expect_alike("the model's output", end)
        if task is not None:
            start = time.perf_counter()
            leaves = map_nest(lambda t: t.detach().requires_grad_(t.requires_grad), output)
            counts = dict(zip(nest_tensors(leaves), map(self._station.count, ends), strict=True))
            task.backward(leaves, 0, task.size, counts=counts)
            if any(held[layer.dense.weight].grad is not None for layer in self._layers.values()):
                raise UsageError(
                    "loss_fn uses an activation that is not among the model's outputs, which the "
                    "other processes cannot follow. Return it from the model."
                )
            letter = copied([leaf.grad for leaf in nest_tensors(leaves)])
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
    return map_nest(lambda tensor: tensor.detach().to("cpu", copy=True), nest)
