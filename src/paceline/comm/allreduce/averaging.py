"""The means of a sync point under the plain allreduce, by the quickest way that applies.

- Small terms go inside the headers.
- Two workers that share memory read each other's terms.
- Between hosts, gradients leave during backward if the last batches tell which there will be.
- Otherwise the sum begins once the headers have shown which tensors the workers have.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from paceline.comm.allreduce.generation import AllreduceGroup
from paceline.comm.averaging import Part, Terms, total_weight, union
from paceline.comm.base import TrainContext
from paceline.comm.overlapping import OverlappingAverager
from paceline.comm.protocol import Abandoned, Steps
from paceline.comm.spmd import SpmdProtocol
from paceline.coordinator.rounds import Reduce
from paceline.state.devices import Later, copy_all
from paceline.state.optimizers import scale_all_


class PlainAverager(OverlappingAverager):
    """Args:
    group: gives that of the present generation.
    is_small: whether an attempt's terms are to go inside a header.
    """

    def __init__(
        self,
        context: TrainContext,
        protocol: SpmdProtocol,
        group: Callable[[], AllreduceGroup],
        is_small: Callable[[Reduce], bool],
    ) -> None:
        super().__init__(context.replica, context.overlap and len(group().regroup.hosts) > 1)
        self._protocol, self._group, self._is_small = protocol, group, is_small
        self._on_cpu = all(device.type == "cpu" for device in context.replica.devices)
        # All workers have the same of these four, since they follow from the headers.
        self._crossing = 0
        self._divisor = 0.0  # the last total weight, so that no term is scaled far from its mean
        self._last: tuple[int, ...] = ()
        self._following: dict[tuple[int, ...], list[int] | None] = {}  # None if it has varied
        self._early: tuple[AllreduceGroup, Future[None]] | None = None

    def describe(self, terms: Terms, unit: float, weight: float) -> Part:
        group, part = self._group(), Part(sorted(terms), unit, weight)
        attempt = self._attempt(part.indices)
        if self._early and self._early[0] is not group:
            self._early, self._sent = None, {}
        if self._early:
            sent = self._sent
            part.early, part.spoiled = True, bool(weight and self._changed(terms))
            self._stage({i: term for i, term in terms.items() if i not in sent}, unit, weight)
            group.all_produced()
        elif terms and group.reducer and self._divisor and self._is_small(attempt):
            self._stage(terms, unit, weight)
            part.packed = group.pack(attempt)
        elif self._in_pair(group):
            self._stage(terms, unit, weight)
            part.staged = True
        return part

    def average(self, terms: Terms, parts: dict[int, Part]) -> Steps[None]:
        group, indices, total = self._group(), union(parts), total_weight(parts)
        own, expected = parts[group.host.rank], self._following.get(self._last)
        alike = all(part.indices == indices for part in parts.values())
        early = alike and indices == expected
        early &= all(part.early and not part.spoiled for part in parts.values())
        if not early:
            yield from self.skip(parts, again=False)
        if not group.reducer:
            scale_all_(self._gradients(terms), own.unit / total)
        elif early:
            assert self._early
            summing, self._early, self._sent = self._early[1], None, {}
            yield from self._protocol.finish_sum(lambda: summing, group.confirms)
            self._deliver(terms, indices, group.host.leader.total.tensors, self._divisor / total)
        elif alike and all(part.packed for part in parts.values()):
            group.sum_packed(self._attempt(indices), [part.packed for part in parts.values()])
            self._deliver(terms, indices, group.host.mine.total.tensors, self._divisor / total)
        elif alike and all(p.staged and p.unit == p.weight for p in parts.values()):
            yield from self._read_in_place(terms, parts[self._protocol.members[1]].weight / total)
        else:
            start = partial(self._start, terms, indices, own, total)
            yield from self._protocol.finish_sum(start, group.confirms)
            self._deliver(terms, indices, group.host.leader.total.tensors, 1.0)
        if self._following.setdefault(self._last, indices) != indices:
            self._following[self._last] = None
        self._last, self._divisor, self._crossing = tuple(indices), total, self._protocol.crossing

    def skip(self, parts: dict[int, Part], again: bool) -> Steps[None]:
        """A sum that any worker has begun must be finished by all."""

        def finish() -> Future[None]:
            future = early[1] if early else self._begin_early()
            self._group().all_produced()
            return future

        early, self._early, self._sent = self._early, None, {}
        if any(part.early for part in parts.values()):
            yield from self._protocol.finish_sum(finish, confirms=True)

    def _in_pair(self, group: AllreduceGroup) -> bool:
        return self._on_cpu and [len(host) for host in group.regroup.hosts] == [2]

    def _read_in_place(self, terms: Terms, share_of_second: float) -> Steps[None]:
        host = self._group().host
        first, second = (host.workspaces[w].gradients.tensors for w in self._protocol.members)

        def read() -> None:
            for index, term in terms.items():
                torch.lerp(first[index], second[index], share_of_second, out=term)

        try:
            yield from self._protocol.finish_sum(read, confirms=True)
        except Abandoned:
            copy_all(list(terms.values()), [host.mine.gradients.tensors[i] for i in terms])
            raise

    def _attempt(self, indices: list[int], divisor: float = 0.0, early: bool = False) -> Reduce:
        members, divisor = self._protocol.members, divisor or self._divisor
        return Reduce(0, members, indices, divisor, early, crossing=self._crossing)

    def _begin_early(self) -> Future[None]:
        expected = self._following[self._last]
        assert expected
        return self._group().reduce(self._attempt(expected, early=True))

    def _start(self, terms: Terms, indices: list[int], own: Part, total: float) -> Future[None]:
        group = self._group()
        self._stage(terms, own.unit, own.weight)
        for index in set(indices).difference(terms):
            group.host.mine.gradients.tensors[index].zero_()
        return group.reduce(self._attempt(indices, total))

    def _can_overlap(self) -> bool:
        expected = self._following.get(self._last)
        usable = expected and self._protocol.formed and not self._is_small(self._attempt(expected))
        return bool(usable and self._group().reducer)

    def _home(self, index: int) -> Tensor:
        return self._group().host.mine.gradients.tensors[index]

    def _depart(self, weight: Later[float], index: int, gradient: Tensor) -> None:
        group = self._group()
        if not self._early:
            group.weigh(weight(), weight())
            self._early = group, self._begin_early()
        if not weight():
            self._home(index).zero_()
        group.produced(index, gradient)

    def _stage(self, terms: Terms, unit: float, weight: float) -> None:
        group = self._group()
        homes = group.host.mine.gradients.tensors
        copy_all([homes[index] for index in terms], list(terms.values()))
        group.weigh(unit, weight)

    def _deliver(self, terms: Terms, indices: list[int], sums: list[Tensor], factor: float) -> None:
        for index in set(indices).difference(terms):
            terms[index] = torch.empty_like(self._replica.live(index))
        means = [terms[index] for index in indices]
        copy_all(means, [sums[index] for index in indices])
        scale_all_(means, factor)

    def _gradients(self, terms: Terms) -> list[Tensor]:
        return [term for index, term in terms.items() if index not in self._replica.buffers]
