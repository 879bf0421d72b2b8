"""The means of a sync point under a codec."""

import math
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from paceline.comm.averaging import Part, Terms, total_weight, union
from paceline.comm.base import TrainContext
from paceline.comm.overlapping import OverlappingAverager
from paceline.comm.protocol import Steps
from paceline.coordinator.rounds import Reduce
from paceline.state.devices import Later, copy_all
from paceline.state.gradients import all_finite
from paceline.state.optimizers import scale_all_

if TYPE_CHECKING:
    from paceline.comm.coded.worker import CodedExchange


class CodedAverager(OverlappingAverager):
    """Terms are encoded once, however often the sync point begins.

    A codec would round an infinity to a large number, or keep it in its error for ever. So if any
    worker's gradient is not finite, none travels and all means are NaN, which a scaler skips.
    """

    def __init__(self, context: TrainContext, exchange: "CodedExchange", overlaps: bool) -> None:
        super().__init__(context.replica, overlaps)
        self._unscales = bool(context.codec and not context.codec._dense)
        self._protocol, self._exchange = exchange.protocol, exchange
        self._traffic = 0  # of the last sum

    def describe(self, terms: Terms, unit: float, weight: float) -> Part:
        part = Part(sorted(terms), unit, weight, early=self._exchange.end_advance())
        compressor = self._exchange.compressor
        compressor.drop_drafts(self._changed(terms) if unit == weight else self._sent)
        if terms and weight:
            buffers = {index: terms[index] for index in terms if index in self._replica.buffers}
            part.finite = all_finite(terms[index] for index in terms if index not in buffers)
            taken, scale = terms if part.finite else buffers, self._scale()
            part.sizes = self._exchange.take_terms(taken, part, self.rows or 1, self.share, scale)
        compressor.drop_drafts()
        self._sent = {}
        return part

    def average(self, terms: Terms, parts: dict[int, Part]) -> Steps[None]:
        protocol, exchange = self._protocol, self._exchange
        taken = {worker: part for worker, part in parts.items() if part.indices and part.weight}
        sizes = [part.sizes for part in taken.values()]
        indices, finite = union(parts), all(part.finite for part in parts.values())
        gradients = [index for index in indices if index not in self._replica.buffers]
        travelling = indices if finite else indices[len(gradients) :]
        attempt = Reduce(0, list(taken), travelling, total_weight(parts), False, sizes)
        attempt.root, attempt.crossing = protocol.root, protocol.crossing
        confirms = len(protocol.members) > 2 or exchange.on_nccl

        def start() -> Future[Any]:
            if any(part.early for part in parts.values()):
                exchange.follow_advance()
            return exchange.start(attempt)

        yield from protocol.finish_sum(start, confirms)
        self._traffic = max(exchange.traffic())
        means = exchange.means(attempt.indices)
        for index in set(means if finite else indices) - terms.keys():
            terms[index] = torch.empty_like(self._replica.live(index))
        copy_all([terms[index] for index in means], list(means.values()))
        scale_all_(
            [terms[i] for i in gradients if i in terms], self._scale() if finite else math.nan
        )
        exchange.forget()

    def traffic(self, terms: Terms) -> int:
        return self._traffic

    def skip(self, parts: dict[int, Part], again: bool) -> Steps[None]:
        if not again:
            self._exchange.forget()
        if any(part.early for part in parts.values()):
            self._sent = {}
            yield from self._protocol.finish_sum(self._exchange.give_up_advance, confirms=True)

    def _scale(self) -> float:
        """A codec's thresholds and errors are in the units of the loss, whatever its scale."""
        return self.loss_scale() if self._unscales else 1.0

    def _can_overlap(self) -> bool:
        return self._protocol.formed and len(self._protocol.members) > 1

    def _depart(self, weight: Later[float], index: int, gradient: Tensor) -> None:
        if weight():
            self._exchange.send_ahead(index, gradient)
