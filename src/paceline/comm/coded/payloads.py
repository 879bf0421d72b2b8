"""Codecs with an encoder: every worker gets every payload, and decodes them in rank order.

Payloads cannot be summed on the way, so their bytes grow with the number of workers. Once they
would exceed a plain allreduce's, each worker decodes its own and those are summed instead.
Sliceable codecs have a better way, in `slices`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch
from torch import Tensor

from paceline.codecs import decoding
from paceline.comm.base import TrainContext
from paceline.comm.coded.advance import Advance, Coded, pack
from paceline.comm.coded.method import Delivery, Method, Round
from paceline.comm.coded.peers import Peers, SumTerm
from paceline.comm.coded.slices import Sliced, SliceErrors, Stretch, cut, decode, is_sliced
from paceline.comm.compression import Compressor
from paceline.coordinator.exchange_time import outgrows, ring_bytes
from paceline.coordinator.messages import Contribution
from paceline.coordinator.rounds import Reduce


class Payloads(Method):
    def __init__(self, context: TrainContext, rank: int, compressor: Compressor) -> None:
        super().__init__(context, rank)
        assert context.codec
        self._codec = context.codec
        self._compressor = compressor
        self._leases: list[Coded] = []
        self._packed = bytearray()
        self._entries = [parameter.numel() for parameter in context.replica.parameters]
        self._advance: Advance | None = None
        self._errors: SliceErrors = {}

    def advance(self, indices: Iterable[int]) -> Advance:
        """For a dense codec to send these gradients ahead of the next `begin` in this group."""
        entries = self._context.replica.layout.entries
        self._advance = Advance(self._share, {index: entries[index].size for index in indices})
        return self._advance

    def regrouped(self) -> None:
        self._advance = None

    def forget(self) -> None:
        self._leases, self._packed = [], bytearray()

    def own_state(self) -> dict[str, Any]:
        errors = {"slices": dict(self._errors)} if self._errors else {}
        return self._compressor.state(self._rank) | errors

    def restore_own(self, state: dict[str, Any]) -> None:
        self._compressor.restore(self._rank, state)
        self._errors = dict(state.get("slices", {}))

    def take(self, contribution: Contribution, workers: int) -> tuple[list[int], int]:
        if payloads := self._compressor.encode(contribution):
            self._leases.append((contribution.unit, payloads))
        self._context.gradients.reset()
        if self._codec._sliceable:  # its parcels announce their own sizes
            size = sum([len(data) for _, each in self._leases for data in each.values()])
            return [size], ring_bytes(size, workers)
        if payloads:
            self._packed = pack(self._leases)  # anew, since a wire may still have the last
        size, dense = len(self._packed), self._dense_bytes(payloads)
        return [size], min(size * (workers - 1), ring_bytes(dense, workers))

    def begin(self, attempt: Reduce, indices: list[int], workers: int) -> Round:
        advance, self._advance = self._advance, None
        own = self._leases if self._rank in attempt.workers else []
        if self._codec._sliceable:
            advance = advance or Advance(self._share, {})
            if not is_sliced(self._codec, workers):
                scratch = {index: self.scratch(index) for index in indices}
                return _Swapped(own, attempt.workers, scratch, attempt.divisor, advance)
            shares = [(unit / attempt.divisor, payloads) for unit, payloads in own]
            means = {index: self.scratch(index).contiguous() for index in indices}
            steps = self._context.optimizers.steps
            return Sliced(self._codec, shares, means, steps, advance, self._errors)
        if self._outgrows(attempt, workers):
            return _Summed(self._decoded(own, indices, attempt.divisor))
        packed = torch.frombuffer(self._packed, dtype=torch.uint8) if own else None
        return _GatherRound(own, packed, attempt.workers, indices, attempt.divisor, self._apply)

    def same_course(self, attempt: Reduce, other: Reduce, workers: int) -> bool:
        sliceable = self._codec._sliceable
        return sliceable or self._outgrows(attempt, workers) == self._outgrows(other, workers)

    def _outgrows(self, attempt: Reduce, workers: int) -> bool:
        """Whether the payloads would be more bytes than a plain allreduce."""
        largest = max([size for (size,) in attempt.sizes], default=0)
        parameters = [index for index in attempt.indices if index < len(self._entries)]
        return outgrows(largest, self._dense_bytes(parameters), workers)

    def replay(self, delivery: Delivery) -> dict[int, Tensor]:
        if "sums" in delivery:
            return dict(delivery["sums"])
        if "slices" in delivery:
            results = msgspec.msgpack.decode(delivery["slices"], type=list[tuple[Stretch, bytes]])
            return decode(results, {i: self.scratch(i).contiguous() for i in delivery["indices"]})
        leases = msgspec.msgpack.decode(delivery["leases"], type=list[Coded])
        return self._apply(leases, delivery["indices"], delivery["total"])

    def _share(self, payloads: dict[int, bytes], worker: int, peers: Peers) -> dict[int, bytes]:
        if is_sliced(self._codec, len(peers.members)):
            return cut(payloads, self._entries, peers.members.index(worker), len(peers.members))
        return {} if worker == peers.rank else payloads

    def _dense_bytes(self, indices: Iterable[int]) -> int:
        entries = self._context.replica.layout.entries
        return sum([entries[index].size for index in indices])

    def _decoded(self, leases: list[Coded], indices: list[int], total: float) -> dict[int, Tensor]:
        means = {index: self.scratch(index) for index in indices}
        for index, mean in means.items():
            _add(leases, index, mean.zero_(), 1 / total)
        return means

    def _apply(self, leases: list[Coded], indices: list[int], total: float) -> dict[int, Tensor]:
        context, groups = self._context, self._context.optimizers.groups
        if not self._codec._takes_momentum or any(group["weight_decay"] for group in groups):
            return self._decoded(leases, indices, total)
        for index in indices:  # the step is a plain subtraction, and touches few weights
            rate = float(groups[context.replica.layout.entries[index].group or 0]["lr"])
            _add(leases, index, context.replica.live(index), -rate / total)
        return {}


def _add(leases: list[Coded], index: int, out: Tensor, factor: float) -> None:
    for weight, payloads in leases:
        if index in payloads:
            decoding.add(payloads[index], out, weight * factor)


def _commutes(out: Tensor) -> bool:
    """Whether `_add` gives two terms one sum in either order. 16 bits round only the first."""
    return out.itemsize >= 4


def _delivery(leases: list[Coded], indices: list[int], total: float) -> Delivery:
    return {"leases": msgspec.msgpack.encode(leases), "indices": indices, "total": total}


class _GatherRound(Round):
    def __init__(
        self,
        own: list[Coded],
        packed: Tensor | None,
        workers: list[int],
        indices: list[int],
        total: float,
        apply: Callable[[list[Coded], list[int], float], dict[int, Tensor]],
    ) -> None:
        super().__init__()
        self._own, self._packed, self._workers, self._apply = own, packed, workers, apply
        self._indices, self._total = indices, total
        self._leases: list[Coded] = []

    def travel(self, peers: Peers, sums: dict[int, Tensor]) -> None:
        theirs = peers.gather(self._packed)
        for worker in self._workers:
            if worker == peers.rank:
                self._leases += self._own
            elif len(theirs[worker]):
                data = theirs[worker].numpy().data
                self._leases += msgspec.msgpack.decode(data, type=list[Coded])

    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        return self._apply(self._leases, self._indices, self._total)

    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        return _delivery(self._leases, self._indices, self._total)


class _Swapped(Round):
    """A sliceable codec between two workers. Each decodes its own while the other's travels."""

    def __init__(
        self,
        own: list[Coded],
        workers: list[int],
        means: dict[int, Tensor],
        total: float,
        advance: Advance,
    ) -> None:
        super().__init__()
        self._own, self._workers, self._means, self._total = own, workers, means, total
        self._advance = advance
        self._leases: list[Coded] = []
        self._theirs: list[Coded] = []

    def travel(self, peers: Peers, sums: dict[int, Tensor]) -> None:
        terms = self._advance.complete(peers, self._own) | {peers.rank: self._own}
        self._leases = [lease for worker in self._workers for lease in terms[worker]]
        self._theirs = [lease for w in self._workers if w != peers.rank for lease in terms[w]]

    def prepare(self) -> None:
        for index, mean in self._means.items():
            if _commutes(mean):
                _add(self._own, index, mean.zero_(), 1 / self._total)

    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        for index, mean in self._means.items():
            if len(self._leases) <= 2 and _commutes(mean):
                _add(self._theirs, index, mean, 1 / self._total)
            else:
                _add(self._leases, index, mean.zero_(), 1 / self._total)
        return self._means

    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        return _delivery(self._leases, list(self._means), self._total)


class _Summed(Round):
    def __init__(self, terms: dict[int, Tensor]) -> None:
        super().__init__()
        self.parts = {index: SumTerm(term, term) for index, term in terms.items()}

    def finish(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        return {index: sums[index] for index in self.parts}

    def delivery(self, sums: dict[int, Tensor]) -> Delivery:
        return {"sums": self.finish(sums)}
