"""The arithmetic of averaging in the background. It has no I/O.

All workers have the same *common* weights, which only means change. A worker's own weights are
those, plus its changes that are on their way, plus those that it has yet to send. So what rounding
leaves out of a change stays in the worker's weights, and is sent with the next: error feedback.
"""

import math
import struct
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from paceline.codecs import decoding, dense
from paceline.errors import UsageError
from paceline.strategies.background import AveragingPlan

_LARGEST = 1 << 20  # entries in one exchange, whose mean is taken on the event loop
_NUMBERS = struct.Struct("<ddq")  # before a payload, as in `mean_of`
_REMEMBERED = 0.95  # of the running mean behind `spread`


@dataclass
class Fragment:
    """This worker's, of the entries from `start` to `stop`, with a parcel for each owner."""

    start: int
    stop: int
    parcels: list[bytes]
    plan: AveragingPlan
    last: bool = False  # of the exchange that ends a stretch

    @property
    def size(self) -> int:
        return sum(map(len, self.parcels))


def mean_of(parcels: Sequence[bytes | memoryview], bits: int) -> bytes:
    """What the owner of a slice makes of every worker's parcel.

    A parcel begins with its weight, its squared length and its entries. A mean begins with its own
    squared length, the mean of theirs, and its entries.
    """
    numbers = [_NUMBERS.unpack_from(parcel) for parcel in parcels]
    total, entries = sum([weight for weight, _, _ in numbers]), numbers[0][2]
    mean, squared = torch.zeros(entries, dtype=torch.float32, device="cpu"), 0.0
    for parcel, (weight, length, _) in zip(parcels, numbers, strict=True):
        _add(parcel, mean, weight / total)
        squared += weight / total * length
    return _encode(_squared(mean), squared, mean, bits)


class OuterState:
    """What outlasts a window."""

    def __init__(self) -> None:
        self.indices: list[int] = []  # of the parameters that the vectors are of
        self.momentum: Tensor | None = None
        self.residual = b""  # in 8 bits, what this worker had yet to send when it last ended
        self.spread = 1.0  # a worker's squared change over that of the mean

    def cover(self, indices: list[int]) -> None:
        """For other parameters the vectors begin afresh."""
        if indices != self.indices:
            self.indices, self.momentum, self.residual = indices, None, b""

    def common(self) -> dict[str, Any]:
        return {"indices": self.indices, "momentum": self.momentum, "spread": self.spread}

    def restore_common(self, state: dict[str, Any]) -> None:
        self.indices, self.spread = list(state["indices"]), state["spread"]
        self.momentum = None if state["momentum"] is None else state["momentum"].clone()


class CommonWeights:
    """For a stretch of training that begins and ends with the same weights on all workers.

    Args:
        live: gives this worker's own value of a parameter.
        indices: the parameters that are averaged. Together they are one vector.
    """

    def __init__(
        self, live: Callable[[int], Tensor], indices: list[int], outer: OuterState
    ) -> None:
        self._live, self._indices, self._outer = live, indices, outer
        outer.cover(indices)
        self._edges = [0, *accumulate(live(index).numel() for index in indices)]
        self.entries = self._edges[-1]
        wide = any(live(index).dtype == torch.float64 for index in indices)
        self._dtype = torch.float64 if wide else torch.float32
        self._common = self._read(0, self.entries)
        self._sent = self._common.clone()  # with this worker's changes that are on their way
        self._cursor = 0
        self._rows: deque[int] = deque()  # of the latest batches that it has trained on

    def note_rows(self, rows: int, plan: AveragingPlan) -> None:
        self._rows.append(rows)
        while len(self._rows) > plan.steps:
            self._rows.popleft()

    def next_fragment(self, plan: AveragingPlan, owners: int) -> Iterator[Fragment]:
        """What is due after a batch. The fragments follow each other around the vector."""
        start, stop = self._cursor, self._cursor + -(-self.entries // plan.steps)
        self._cursor = stop % self.entries
        yield from self._changes(start, min(stop, self.entries), plan, owners)
        yield from self._changes(0, stop - self.entries, plan, owners)

    def all_changes(self, plan: AveragingPlan, owners: int) -> Iterator[Fragment]:
        """For the last exchange. Its rounds are cut short, so it is a plain mean."""
        plain = plan._replace(outer_lr=1.0, outer_momentum=0.0, mix=0.0)
        return (replace(each, last=True) for each in self._changes(0, self.entries, plain, owners))

    def merge(self, change: Fragment, means: Sequence[bytes | memoryview]) -> None:
        """Take the outer step with the mean, and put that in the place of this worker's change."""
        start, stop, plan, outer = change.start, change.stop, change.plan, self._outer
        step = self._decode(means, stop - start)
        lengths = [_NUMBERS.unpack_from(mean) for mean in means]
        if not change.last and (squared := sum([each[0] for each in lengths])):
            spread = min(sum([each[1] for each in lengths]) / squared, 1e3)
            outer.spread = _REMEMBERED * outer.spread + (1 - _REMEMBERED) * spread
        # No operation is fused, so that all processors round alike.
        if plan.outer_momentum:
            if outer.momentum is None:
                outer.momentum = torch.zeros_like(self._common)
            momentum = outer.momentum[start:stop].mul_(plan.outer_momentum).add_(step)
            step.add_(momentum * plan.outer_momentum)
        if plan.outer_lr != 1:
            step.mul_(plan.outer_lr)
        self._common[start:stop].add_(step)
        _add_slices(change.parcels, step, -1.0)
        sent = self._sent[start:stop]
        for own, place in self._parts(start, stop):
            if plan.mix:  # of what has not been sent
                own.lerp_(sent[place].to(own), plan.mix)
            own.add_(step[place].to(own.device))
        sent.add_(step)

    def forget_sent(self) -> None:
        """No worker will get the means that are on their way, so those changes are sent again."""
        self._sent.copy_(self._common)

    def end(self) -> None:
        """All changes have been merged. The worker takes the common weights."""
        residual = self._read(0, self.entries).sub_(self._common).float()
        self._outer.residual = _encode(0.0, 0.0, residual, 8)
        for own, place in self._parts(0, self.entries):
            own.copy_(self._common[place])

    def _changes(
        self, start: int, stop: int, plan: AveragingPlan, owners: int
    ) -> Iterator[Fragment]:
        if residual := self._outer.residual:  # only now, since the workers may not part at all
            values = self._decode([residual], self.entries)
            for own, place in self._parts(0, self.entries):
                own.add_(values[place].to(own.device))
            self._outer.residual = b""
        weight = sum(self._rows) + 1e-9  # so that workers without rows still have a mean
        for first in range(start, stop, _LARGEST):
            last = min(first + _LARGEST, stop)
            sent, parcels = self._sent[first:last], []
            values = self._read(first, last).sub_(sent).float()
            cuts = [len(values) * n // owners for n in range(1, owners)]
            for part, known in zip(values.tensor_split(cuts), sent.tensor_split(cuts), strict=True):
                if not math.isfinite(squared := _squared(part)):
                    raise UsageError(
                        "this worker's weights are no longer finite, and cannot be averaged. Lower "
                        "the learning rate, clip the gradient, or look at the data."
                    )
                parcels.append(_encode(weight, squared, part, plan.bits))
                _add(parcels[-1], known, 1.0)
            yield Fragment(first, last, parcels, plan)

    def _decode(self, slices: Sequence[bytes | memoryview], entries: int) -> Tensor:
        values = torch.zeros(entries, dtype=torch.float32, device="cpu")
        _add_slices(slices, values, 1.0)
        return values.to(self._dtype)

    def _read(self, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=self._dtype, device="cpu")
        for own, place in self._parts(start, stop):
            values[place].copy_(own)
        return values

    def _parts(self, start: int, stop: int) -> Iterator[tuple[Tensor, slice]]:
        """Views of this worker's entries, and where each lies between `start` and `stop`."""
        edges = self._edges
        for number in range(bisect_right(edges, start) - 1, len(self._indices)):
            if (edge := edges[number]) >= stop:
                return
            first, last = max(start, edge), min(stop, edges[number + 1])
            own = self._live(self._indices[number])  # dense, with the same strides everywhere
            flat = own.as_strided((own.numel(),), (1,))
            yield flat[first - edge : last - edge], slice(first - start, last - start)


def _encode(first: float, second: float, values: Tensor, bits: int) -> bytes:
    numbers = _NUMBERS.pack(first, second, len(values))
    if not len(values):
        return numbers
    return numbers + (dense.fp32(values, 1.0) if bits == 32 else dense.blocks(values, 1.0, bits))


def _add(data: bytes | memoryview, out: Tensor, factor: float) -> None:
    if len(out):
        decoding.add(bytes(memoryview(data)[_NUMBERS.size :]), out, factor)


def _add_slices(slices: Sequence[bytes | memoryview], out: Tensor, factor: float) -> None:
    parts = out.split_with_sizes([_NUMBERS.unpack_from(each)[2] for each in slices])
    for data, part in zip(slices, parts, strict=True):
        _add(data, part, factor)


def _squared(values: Tensor) -> float:
    return float(torch.dot(values, values))
