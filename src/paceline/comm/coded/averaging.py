"""The means of a sync point under a codec. Terms are encoded once, however often it begins."""

from typing import TYPE_CHECKING

import torch

from paceline.comm.averaging import Averager, Part, Terms, total_weight, union
from paceline.comm.base import TrainContext
from paceline.comm.protocol import Steps
from paceline.comm.spmd import SpmdProtocol
from paceline.coordinator.rounds import Reduce
from paceline.state.devices import copy_all

if TYPE_CHECKING:
    from paceline.comm.coded.worker import CodedExchange


class CodedAverager(Averager):
    def __init__(
        self, context: TrainContext, protocol: SpmdProtocol, exchange: "CodedExchange"
    ) -> None:
        self._replica, self._protocol, self._exchange = context.replica, protocol, exchange
        self._traffic = 0  # of the last sum

    def describe(self, terms: Terms, unit: float, weight: float) -> Part:
        part = Part(sorted(terms), unit, weight)
        if terms and weight:
            part.sizes = self._exchange.take_terms(terms, part, max(1, self.rows), self.share)
        return part

    def average(self, terms: Terms, parts: dict[int, Part]) -> Steps[None]:
        protocol, exchange = self._protocol, self._exchange
        taken = {worker: part for worker, part in parts.items() if part.indices and part.weight}
        sizes = [part.sizes for part in taken.values()]
        attempt = Reduce(0, list(taken), union(parts), total_weight(parts), False, sizes)
        attempt.root, attempt.crossing = protocol.root, protocol.crossing
        confirms = len(protocol.members) > 2 or exchange.on_nccl
        yield from protocol.finish_sum(lambda: exchange.start(attempt), confirms)
        self._traffic = max(exchange.traffic())
        means = exchange.means(attempt.indices)
        for index in means.keys() - terms.keys():
            terms[index] = torch.empty_like(self._replica.live(index))
        copy_all([terms[index] for index in means], list(means.values()))
        exchange.forget()

    def traffic(self, terms: Terms) -> int:
        return self._traffic

    def skip(self, parts: dict[int, Part], again: bool) -> Steps[None]:
        if not again:
            self._exchange.forget()
        yield from ()
