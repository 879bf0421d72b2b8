"""PipeDream's partitioner (Narayanan et al., 2019, section 3.1), for unequal devices.

It cuts the layers into runs, gives each device to exactly one, and minimises the *load* of the
busiest device: its time for a step if it never had to wait. With r replicas, that is

    max(its turns x (compute + copying), its turns x bytes across its edges / its bandwidth)
        + the summing of shared gradients + the optimizer's step

where a replica has ceil(micro-batches / r) turns. The paper takes the larger of compute and
summing, but here summing follows the flush. The lead also computes every loss, and serves the
inputs and outputs of other stages.

The paper's state is a number of machines. Here it is how many of each kind, and the table is filled
from the last layer, because a stage's memory depends on how many devices come after it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from math import ceil, prod

import numpy as np
from numpy.typing import NDArray

from paceline.cluster.description import NetworkLink
from paceline.parallel.placement.costs import (
    LEAD,
    Device,
    ModelProfile,
    Regime,
    StagePlacement,
    pooled,
)

Table = NDArray[np.float64]  # by a stage's first edge and its last
_Used = tuple[int, ...]
_Moves = Callable[[_Used], Iterable[tuple[_Used, tuple[int, ...]]]]

_MOST_MOVES = 7000  # all for 8 different devices with replicas, or for 10 without
_MOST_WORK = 6e7  # entries of tables, beyond which not every edge is tried
_MOST_EDGES = 500


class LayerTotals:
    """The totals of every run of layers between two of `edges`."""

    def __init__(self, profile: ModelProfile, edges: Sequence[int]) -> None:
        self.edges = list(edges)
        self._block = np.searchsorted(edges, range(len(profile.layers)), side="right") - 1
        self.empty = np.tri(len(edges), dtype=bool)
        users: dict[int | str, list[int]] = defaultdict(list)
        sizes: dict[str, int] = {}
        for n, layer in enumerate(profile.layers):
            sizes |= layer.parameters
            keys: list[int | str] = [*layer.inputs, *layer.outputs, *layer.parameters]
            for key in keys:
                users[key].append(n)
        self.forward = self._sums([layer.forward for layer in profile.layers])
        self.backward = self._sums([layer.backward for layer in profile.layers])
        self.activations = self._sums([layer.activations for layer in profile.layers])
        self.weights, _ = self._shares((users[name], size) for name, size in sizes.items())
        self.trained, own = self._shares(
            (users[name], size) for name, size in sizes.items() if name not in profile.frozen
        )
        self.tied = self.trained - own
        outer = {*profile.inputs, *profile.outputs}
        values = [(v in outer, users[v], n) for v, n in profile.value_bytes.items() if users[v]]
        touched, inside = self._shares((at, n) for ends, at, n in values if not ends)
        ends, ends_inside = self._shares((at, n) for ends, at, n in values if ends)
        self.crossing = touched - inside + ends
        self.lead_crossing = touched - inside + ends[0, -1] - ends_inside

    def _sums(self, amounts: Sequence[float]) -> Table:
        totals = np.concatenate([[0.0], np.cumsum(amounts)])[self.edges]
        return np.asarray(totals[None, :] - totals[:, None])

    def _shares(self, items: Iterable[tuple[list[int], int]]) -> tuple[Table, Table]:
        """The sizes of those with some of their layers in a run, and of those with all."""
        some, whole = np.zeros((2, len(self.edges), len(self.edges)))
        for layers, size in items:
            blocks = sorted({int(self._block[n]) for n in layers})
            for before, block in zip([-1, *blocks], blocks, strict=False):
                some[before + 1, block + 1] += size
                some[block + 1, block + 1] -= size
            whole[0, blocks[-1] + 1] += size
            whole[blocks[0] + 1, blocks[-1] + 1] -= size
        return some.cumsum(0).cumsum(1), whole.cumsum(0).cumsum(1)


class Chain:
    """`holders`, if given, fix who holds each stage, and leave only the cut to be found."""

    def __init__(
        self,
        profile: ModelProfile,
        devices: Sequence[Device],
        regime: Regime,
        replicate: bool = False,
        holders: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        devices = _apart(devices, regime.fill)
        self._profile, self._devices, self._regime = profile, devices, regime
        self._widest = min(len(devices), regime.micro_batches) if replicate else 1
        self._holders = holders
        kinds: dict[Device | None, list[int]] = defaultdict(list)
        for n, device in enumerate(devices):
            kinds[None if n == LEAD else device].append(n)
        self._kinds = list(kinds.values())  # the lead's comes first
        counts = [len(kind) + 1 for kind in self._kinds]
        moves = prod(n * (n + 1) // 2 for n in counts) if replicate else prod(counts) * len(counts)
        moves = moves if replicate else moves // 2
        self._exact = holders is None and moves <= _MOST_MOVES
        work = moves if self._exact else 8 * len(devices) * self._widest
        most = min(_MOST_EDGES, int((_MOST_WORK / max(work, 1)) ** 0.5))
        self._spans = LayerTotals(profile, some_edges(profile, max(most, 4 * len(devices))))

    def fastest(self, lead_last: bool) -> tuple[float, StagePlacement] | None:
        """The least load and its placement, within each device's memory.

        `lead_last` is whether the lead, and only it, holds the last stage.
        """
        load, usage = cache(self._load), cache(self._usage)

        @cache
        def fits(device: int, flying: int) -> NDArray[np.bool_]:
            return usage(device, flying) <= 1

        def cost(held: tuple[int, ...], flying: int) -> Table:
            table = load(held[0], len(held))
            for device in held[1:]:
                table = np.maximum(table, load(device, len(held)))
            for device in held:
                if self._devices[device].memory is not None:
                    table = np.where(fits(device, flying), table, np.inf)
            return table

        return self._best(cost, lead_last)

    def leanest(self, lead_last: bool) -> tuple[float, StagePlacement] | None:
        """The least fraction to which the fullest device can be filled, and its placement."""
        usage = cache(self._usage)
        return self._best(lambda held, n: np.maximum.reduce([usage(d, n) for d in held]), lead_last)

    def _load(self, index: int, replicas: int) -> Table:
        spans, regime, device = self._spans, self._regime, self._devices[index]
        turns = ceil(regime.micro_batches / replicas)
        traffic = turns * (spans.lead_crossing if index == LEAD else spans.crossing)
        traffic *= regime.rounding
        compute = turns * (spans.forward * (1 + regime.recompute) + spans.backward)
        compute += 2 * regime.copying * traffic
        compute += regime.micro_batches * self._profile.loss * (index == LEAD)
        summed = spans.tied + 2 * (replicas - 1) / replicas * spans.trained
        slowness = device.link.seconds(1)
        load = np.maximum(compute / device.speed, traffic * slowness) + summed * slowness
        load += (2 * regime.copying * summed + self._profile.update * spans.trained) / device.speed
        return np.where(spans.empty, np.inf, load)

    def _usage(self, index: int, flying: int) -> Table:
        """As a fraction of its memory."""
        spans, regime = self._spans, self._regime
        need = spans.weights + spans.trained * (1 + regime.state_factor) + flying * spans.crossing
        need += spans.activations * (1 if regime.recompute else flying)
        if regime.schedule == "pipedream":
            need += (flying - 1) * spans.trained
        return np.where(spans.empty, np.inf, need / (self._devices[index].memory or np.inf))

    def _flying(self, replicas: int, devices: int, lead_last: bool) -> int:
        """A replica's micro-batches in flight, with so many devices in its and the later stages."""
        regime = self._regime
        most = {"gpipe": regime.micro_batches, "pipedream": devices}
        depth = devices + (not lead_last)  # the loss is then one hop further
        return ceil(most.get(regime.schedule, min(depth, regime.micro_batches)) / replicas)

    def _best(
        self, cost: Callable[[tuple[int, ...], int], Table], lead_last: bool
    ) -> tuple[float, StagePlacement] | None:
        found = [self._fill(moves, cost, lead_last) for moves in self._ways(lead_last)]
        return min(filter(None, found), key=lambda each: each[0], default=None)

    def _fill(
        self, moves: _Moves, cost: Callable[[tuple[int, ...], int], Table], lead_last: bool
    ) -> tuple[float, StagePlacement] | None:
        """best[used][i] is the least bottleneck of the layers from edge i on, on those devices."""
        edges, start = self._spans.edges, (0,) * len(self._kinds)
        best = {start: np.where(np.arange(len(edges)) == len(edges) - 1, 0.0, np.inf)}
        ways: dict[_Used, list[tuple[_Used, tuple[int, ...]]]] = defaultdict(list)
        total = sum(map(len, self._holders)) if self._holders else len(self._devices)

        def bottlenecks(used: _Used, held: tuple[int, ...], rows: int | slice) -> Table:
            table = cost(held, self._flying(len(held), sum(used) + len(held), lead_last))
            return np.asarray(np.maximum(table[rows], best[used]))

        for count in range(total):
            for used in [used for used in best if sum(used) == count]:
                for more, held in moves(used):
                    ways[more].append((used, held))
                    least = bottlenecks(used, held, slice(None)).min(axis=1)
                    best[more] = np.minimum(best[more], least) if more in best else least
        used = next((used for used in best if sum(used) == total), start)
        if (value := float(best[used][0])) == np.inf:
            return None
        cuts, holders = [0], []
        while used != start:
            options = [(bottlenecks(*way, cuts[-1]), *way) for way in ways[used]]
            row, used, held = min(options, key=lambda option: option[0].min())
            cuts.append(int(row.argmin()))
            holders.append(held)
        return value, StagePlacement.of([edges[cut] for cut in cuts], holders)

    def _ways(self, lead_last: bool) -> Iterator[_Moves]:
        if self._holders:
            if lead_last == (self._holders[-1] == (LEAD,)):
                yield self._in_order(self._holders[::-1], 1)
        elif self._exact:
            yield lambda used: self._any_order(used, lead_last)
        else:  # a few orders, from the last stage to the first
            rest = [n for n in range(len(self._devices)) if n != LEAD]
            speed = sorted(rest, key=lambda n: self._devices[n].speed)
            memory = sorted(rest, key=lambda n: self._devices[n].memory or np.inf)
            link = sorted(rest, key=lambda n: self._devices[n].link.seconds(1))
            for order in dict.fromkeys(map(tuple, (speed, speed[::-1], memory, link))):
                each = (LEAD, *order) if lead_last else (*order, LEAD)
                yield self._in_order([(n,) for n in each], self._widest)

    def _any_order(self, used: _Used, lead_last: bool) -> Iterator[tuple[_Used, tuple[int, ...]]]:
        # Later stages take the higher numbers, so that like devices hold stages in their order.
        free = [kind[: len(kind) - n] for kind, n in zip(self._kinds, used, strict=True)]
        takes: Iterable[Sequence[int]] = product(*(range(len(kind) + 1) for kind in free))
        if self._widest == 1:
            takes = [[int(k == n) for k in range(len(free))] for n in range(len(free)) if free[n]]
        for take in takes:
            suits = any(used) or lead_last == (take[0] == sum(take))
            if 0 < sum(take) <= self._widest and suits:
                held = (d for kind, n in zip(free, take, strict=True) for d in kind[::-1][:n])
                yield tuple(a + b for a, b in zip(used, take, strict=True)), tuple(sorted(held))

    def _in_order(self, order: Sequence[tuple[int, ...]], widest: int) -> _Moves:
        starts = {sum(map(len, order[:n])): n for n in range(len(order))}

        def moves(used: _Used) -> Iterator[tuple[_Used, tuple[int, ...]]]:
            first = starts[used[0]]
            alone = first == 0 and order[0] == (LEAD,)
            for stop in range(first + 1, min(first + (1 if alone else widest), len(order)) + 1):
                held = tuple(sorted(device for each in order[first:stop] for device in each))
                yield (used[0] + len(held), *used[1:]), held

        return moves


def _apart(devices: Sequence[Device], fill: float) -> list[Device]:
    """Each with an equal part of what it shares. Those that differ only by noise become equal."""
    rooms = [
        min([device.memory or np.inf, *(pool.size / len(pool.members) for pool in device.pools)])
        for device in devices
    ]
    return [
        Device(
            device.speed,
            None if room == np.inf else ceil(room * fill),
            NetworkLink(device.link.bandwidth),
        )
        for device, room in zip(devices, pooled(rooms, 1.03), strict=True)
    ]


def some_edges(profile: ModelProfile, most: int) -> list[int]:
    """All, or so many: the narrowest in each stretch of about equal time and size."""
    count = len(profile.layers)
    if count <= most:
        return list(range(count + 1))
    amounts = np.array(
        [(x.forward + x.backward, sum(x.parameters.values()), 1) for x in profile.layers], float
    )
    progress = np.cumsum((amounts / np.maximum(amounts.sum(0), 1e-30)).mean(1))
    last = {value: n for n, layer in enumerate(profile.layers) for value in layer.inputs}
    width = np.zeros(count + 1)
    for n, layer in enumerate(profile.layers):
        for value in layer.outputs:
            width[n + 1 : last.get(value, n) + 1] += profile.value_bytes.get(value, 0)
    stretches: dict[int, list[int]] = defaultdict(list)
    for edge in range(1, count):
        stretches[int(progress[edge - 1] * most)].append(edge)
    return [0, *(min(edges, key=width.__getitem__) for edges in stretches.values()), count]
