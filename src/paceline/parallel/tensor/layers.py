"""The forward pass of a split layer, on DTensor.

column   Replicate @ Shard -> Shard                        backward sums the input's gradient
row      Shard @ Shard     -> Partial -> Replicate         forward sums the output
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.functional import linear

from paceline.parallel.base import HeldParameters
from paceline.parallel.tensor.dense import Dense, Style
from paceline.parallel.tensor.sharded import Sharded, joined, part_of, plain
from paceline.parallel.tensor.team import TensorGroup


@dataclass
class SplitLayer:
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
