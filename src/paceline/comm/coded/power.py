"""PowerSGD in two allreduces: the P of every matrix with all that stays dense, then every Q.

A worker that has no share in a round still takes part, with the error that it carries.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.codecs.collective import PowerSGD
from paceline.comm.base import TrainContext
from paceline.comm.coded.method import Delivery, Method, Round
from paceline.comm.coded.peers import Peers, Sums, SumTerm
from paceline.coordinator.exchange_time import ring_bytes
from paceline.coordinator.messages import Contribution
from paceline.coordinator.rounds import Reduce
from paceline.optim.low_rank import LowRank, Matrix, orthonormal, products_for, wire_bytes


class Power(Method):
    def __init__(self, context: TrainContext, rank: int, options: PowerSGD) -> None:
        super().__init__(context, rank)
        self._options = options
        self._low_rank = LowRank(options)
        for parameter in context.replica.parameters:
            products_for(parameter, options.rank)  # so that no step waits for the compiler

    def own_state(self) -> dict[str, Any]:
        return {"low_rank_errors": {i: m.error for i, m in self._low_rank.matrices.items()}}

    def restore_own(self, state: dict[str, Any]) -> None:
        for matrix, error in self._with_matrices(state.get("low_rank_errors", {})):
            matrix.error.copy_(error)

    def common_state(self) -> dict[str, Any]:
        return {"low_rank_q": {i: m.q for i, m in self._low_rank.matrices.items()}}

    def restore_common(self, state: dict[str, Any]) -> None:
        for matrix, q in self._with_matrices(state.get("low_rank_q", {})):
            matrix.q.copy_(q)

    def take(self, contribution: Contribution, workers: int) -> tuple[list[int], int]:
        held = self._context.gradients.held.values()
        size = sum([wire_bytes(self._options, [g.shape], g.element_size()) for g in held])
        return [], ring_bytes(size, workers)

    def begin(self, attempt: Reduce, indices: list[int], workers: int) -> Round:
        round_ = _PowerRound()
        for index in indices:
            part = self._held(attempt, index)
            if matrix := self._low_rank.matrix(index, part.like):
                round_.matrices[index] = matrix
                p = matrix.left(part.value, part.factor)
                part = SumTerm(p, p)
            round_.parts[index] = part
        return round_

    def replay(self, delivery: Delivery) -> dict[int, Tensor]:
        """The update depends on P and Q alone. The errors that this leaves mean nothing."""
        means = dict(delivery["sums"])
        for index, (p, q) in delivery["factors"].items():
            matrix = self._low_rank.matrix(index, self._context.replica.live(index))
            assert matrix
            means[index] = matrix.commit(p, torch.zeros_like(q).to(matrix.q), q)
        return means

    def _with_matrices(self, saved: dict[int, Tensor]) -> Iterator[tuple[Matrix, Tensor]]:
        for index, value in saved.items():
            if matrix := self._low_rank.matrix(index, self._context.replica.live(index)):
                yield matrix, value


class _PowerRound(Round):
    def __init__(self) -> None:
        super().__init__()
        self.matrices: dict[int, Matrix] = {}
        self._p: dict[int, Tensor] = {}
        self._own_q: dict[int, Tensor] = {}
        self._q = Sums()

    def travel(self, peers: Peers, sums: dict[int, Tensor]) -> None:
        for index, matrix in self.matrices.items():
            self._p[index] = orthonormal(sums[index])
            self._own_q[index] = matrix.right(self._p[index])
        self._q.load({index: SumTerm(q, q) for index, q in self._own_q.items()})
        self._q.travel(peers)

    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        means = {index: sums[index] for index in self.parts}
        for index, matrix in self.matrices.items():
            means[index] = matrix.commit(self._p[index], self._own_q[index], self._q.tensors[index])
        return means

    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        return {
            "sums": {i: None if i in self.matrices else sums[i] for i in self.parts},
            "factors": {i: (self._p[i], self._q.tensors[i]) for i in self.matrices},
        }
