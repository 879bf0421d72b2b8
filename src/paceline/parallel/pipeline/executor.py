"""Carries out the steps of any schedule, with or without recomputation."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from paceline.parallel.base import LEAD, Action, Station
from paceline.parallel.graph import Graph, Values
from paceline.parallel.pipeline import halves
from paceline.parallel.pipeline.schedules import Holders, holder
from paceline.parallel.pipeline.wiring import (
    Parcel,
    PipelineNode,
    Slot,
    counts_in,
    entered,
    rounded,
    unwrap,
    wrap,
)
from paceline.parallel.placement.costs import DATA, LOSS
from paceline.parallel.values import forgetting
from paceline.state import randomness
from paceline.state.devices import synchronize

_SMALL = 1 << 16  # elements. A larger buffer that the pass leaves alone is taken for a constant


class Recomputation:
    """A forward pass that keeps nothing, and its exact repetition.

    `buffers` name those that the pass may write.
    """

    def __init__(self, model: nn.Module, buffers: Iterable[str]) -> None:
        paths = (name.rpartition(".") for name in set(buffers))
        places = ((model.get_submodule(path)._buffers, key) for path, _, key in paths)
        self._before: list[tuple[Any, str, Tensor]] = [
            (owner, key, old.detach().clone())
            for owner, key in places
            if (old := owner[key]) is not None
        ]
        self._stream = randomness.capture()

    @contextmanager
    def first(self) -> Iterator[None]:
        """Autograd stays on, so that the same kernels run and `requires_grad` is right."""
        with forgetting():
            yield
        self._before = [(o, key, old) for o, key, old in self._before if not _constant(o[key], old)]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Around forward and backward. What they do to buffers and random streams is undone."""
        present = [(owner, key, owner[key], owner[key].data) for owner, key, _ in self._before]
        for owner, key, old in self._before:
            owner[key].data = old
        try:
            with randomness.preserved():
                randomness.restore(self._stream)
                yield
        finally:
            for owner, key, buffer, data in present:
                owner[key], buffer.data = buffer, data


def _constant(now: Tensor, old: Tensor) -> bool:
    return old.numel() > _SMALL and old.layout == torch.strided and torch.equal(now, old)


@dataclass(frozen=True, eq=False)
class MicroBatch:
    index: int  # within its batch
    graph: Graph
    parts: dict[int, PipelineNode]


@dataclass
class _Flight:
    """What a stage keeps of a micro-batch between forward and backward."""

    slots: dict[int, list[Slot]] = field(default_factory=dict)  # by the stage that awaits them
    edges: dict[int, list[GradientEdge]] = field(default_factory=dict)  # by that which owes them
    replay: tuple[Recomputation, dict[int, Parcel]] | None = None


class PipelineExecutor:
    """Letters of one label arrive in order, so the batches need no numbers."""

    def __init__(self, station: Station, holders: Holders, bits: int | None) -> None:
        self._station, self._holders, self._bits = station, holders, bits
        self._flights: dict[tuple[int, MicroBatch], _Flight] = {}
        self._forks: dict[tuple[int, MicroBatch], list[halves.Fork]] = {}

    def feed(self, micro: MicroBatch, inputs: Values) -> None:
        """On the lead: send the model's inputs to the stages that read them."""
        flight = self._flights[DATA, micro] = _Flight()
        values = dict(zip(micro.graph.inputs, inputs, strict=True))
        self._post("values", DATA, micro, self._wrap(DATA, micro, values, flight))

    def unfeed(self, micros: Iterable[MicroBatch]) -> None:
        """On the lead: if inputs require a gradient, pass it on into the script's own graph."""
        pairs = [p for m in micros for p in self._owed(DATA, m, self._flights.pop((DATA, m)))]
        halves.backward([edge for edge, _ in pairs], [gradient for _, gradient in pairs])

    def forward(self, stage: int, micro: MicroBatch, recompute: bool = False) -> None:
        part, flight = micro.parts[stage], _Flight()
        parcels = {source: self._take("values", source, stage, micro) for source in part.reads}
        with self._timed("forward", stage, micro):
            if recompute:
                replay = Recomputation(
                    self._station.model, (b for x, _ in part.layers for b in x.buffers)
                )
                flight.replay = replay, dict(parcels)
                with replay.first():
                    results = self._compute(stage, micro, parcels, flight, keep=True)
            else:
                results = self._compute(stage, micro, parcels, flight)
        self._flights[stage, micro] = flight
        self._post("values", stage, micro, results)

    def loss(self, micro: MicroBatch, backward: Callable[..., None]) -> None:
        """On the lead. `backward` is given the model's output, and its `counts`."""
        reads = micro.parts[LOSS].reads
        parcels = {source: self._take("values", source, LOSS, micro) for source in reads}
        values: dict[int, Any] = {}
        leaves: dict[int, list[Tensor]] = {source: [] for source in reads}
        counts: dict[Tensor, Any] = {}
        with self._timed("loss", len(self._holders) - 1, micro):
            for source, numbers in reads.items():
                attach = partial(_leaf, leaves=leaves[source])
                given = unwrap(parcels[source], self._station.device, attach)
                values.update(zip(numbers, given, strict=True))
                counts.update(zip(leaves[source], counts_in(parcels[source]), strict=True))
            output = micro.graph.unflatten([values[number] for number in micro.graph.outputs])
            backward(output, counts=counts)
        self._answer(LOSS, micro, {s: [[leaf.grad] for leaf in own] for s, own in leaves.items()})

    def backward(self, stage: int, micro: MicroBatch, halved: bool = False) -> None:
        """If it is `halved`, the earlier stages get their answer, and `finish` does the rest."""
        flight = self._flights.pop((stage, micro))
        if flight.replay and any(flight.edges.values()):
            replay, parcels = flight.replay
            with replay.again():
                with self._timed("backward", stage, micro):  # while the gradients are on their way
                    self._compute(stage, micro, parcels, flight)
                self._differentiate(stage, micro, flight, halved=False)
        else:
            waiting = {self._process(source, micro) for source, own in flight.slots.items() if own}
            halved &= bool(waiting - {self._station.mail.position})
            self._differentiate(stage, micro, flight, halved)
        self._answer(stage, micro, flight.slots)

    def finish(self, stage: int, micro: MicroBatch) -> None:
        """Make the weights' gradients that `backward` has left."""
        if forks := self._forks.pop((stage, micro), None):
            with self._timed("backward", stage, micro):
                halves.second_half(forks)

    def _compute(
        self,
        stage: int,
        micro: MicroBatch,
        parcels: dict[int, Parcel],
        flight: _Flight,
        keep: bool = False,
    ) -> dict[int, Parcel]:
        """It empties `parcels`, so that each input is freed after its last use."""
        part, values = micro.parts[stage], dict[int, Any]()
        for source, numbers in part.reads.items():
            flight.slots[source] = []
            attach = partial(entered, slots=flight.slots[source])
            # Layers may overwrite their inputs, and a parcel from this process is not a copy.
            copy = keep or self._process(source, micro) == self._station.mail.position
            given = unwrap(parcels.pop(source), self._station.device, attach, copy)
            values.update(zip(numbers, given, strict=True))
            del given
        with self._station.autocast():
            part.compute(values)
        return self._wrap(stage, micro, values, flight)

    def _differentiate(self, stage: int, micro: MicroBatch, flight: _Flight, halved: bool) -> None:
        pairs = self._owed(stage, micro, flight)
        edges, gradients = [edge for edge, _ in pairs], [gradient for _, gradient in pairs]
        with self._timed("backward", stage, micro):
            if halved:
                self._forks[stage, micro] = halves.first_half(edges, gradients)
            else:
                halves.backward(edges, gradients)

    def _wrap(
        self, stage: int, micro: MicroBatch, values: dict[int, Any], flight: _Flight
    ) -> dict[int, Parcel]:
        parcels = {}
        for reader, numbers in micro.parts[stage].gives.items():
            given = [values[number] for number in numbers]
            count = self._station.count if reader == LOSS else None
            parcels[reader], flight.edges[reader] = wrap(given, self._station.device, count)
        return parcels

    def _owed(
        self, stage: int, micro: MicroBatch, flight: _Flight
    ) -> list[tuple[GradientEdge, Tensor]]:
        """An output that the loss does not depend on gets no gradient, as in the plain model."""
        pairs: list[tuple[GradientEdge, Tensor]] = []
        for reader, edges in flight.edges.items():
            if edges:
                parcel = self._take("gradients", reader, stage, micro)
                gradients = unwrap(parcel, self._station.device, Tensor.detach)
                pairs += (
                    pair for pair in zip(edges, gradients, strict=True) if pair[1] is not None
                )
        return pairs

    def _answer(self, stage: int, micro: MicroBatch, slots: dict[int, list[Slot]]) -> None:
        gradients = {source: [slot[0] for slot in own] for source, own in slots.items() if own}
        parcels = {source: wrap(own, self._station.device)[0] for source, own in gradients.items()}
        self._post("gradients", stage, micro, parcels)

    def _post(self, kind: str, stage: int, micro: MicroBatch, parcels: dict[int, Parcel]) -> None:
        name = "the model's input" if stage == DATA else f"what stage {stage} hands on"
        for to, parcel in parcels.items():
            label = kind, stage, to, micro.index
            mail, process = self._station.mail, self._process(to, micro)
            if self._bits and process != mail.position and DATA not in (stage, to):
                parcel = rounded(parcel, self._bits, gradients=kind == "gradients")
            mail.post(process, label, parcel, name)

    def _take(self, kind: str, source: int, stage: int, micro: MicroBatch) -> Any:
        label = kind, source, stage, micro.index
        return self._station.mail.take(self._process(source, micro), label)

    def _process(self, stage: int, micro: MicroBatch) -> int:
        return LEAD if stage < 0 else holder(self._holders[stage], micro.index)

    @contextmanager
    def _timed(self, kind: str, stage: int, micro: MicroBatch) -> Iterator[None]:
        station, start = self._station, time.perf_counter()
        yield
        synchronize([station.device])  # which posting the results would wait for anyway
        if station.pace:
            station.pace(time.perf_counter() - start)
        station.actions.append(Action(kind, stage, micro.index, start, time.perf_counter()))


def _leaf(tensor: Tensor, leaves: list[Tensor]) -> Tensor:
    leaves.append(tensor.requires_grad_())
    return tensor
