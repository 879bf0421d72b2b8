"""Which values pass between the stages of a graph."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from paceline.parallel.graph import Graph, Layer
from paceline.parallel.placement.costs import DATA, LOSS, StagePlacement


@dataclass(frozen=True)
class PipelineNode:
    """A stage or an end. Each value goes straight from its maker to every reader."""

    reads: dict[int, list[int]]  # values, by the stage that makes them
    gives: dict[int, list[int]]  # by the stage that reads them
    layers: list[tuple[Layer, list[int]]]  # each with the values that nothing needs after it

    def compute(self, values: dict[int, Any]) -> None:
        """Turn what it reads into what it gives."""
        for layer, spent in self.layers:
            values.update(
                zip(layer.outputs, layer(*(values[v] for v in layer.inputs)), strict=True)
            )
            for value in spent:
                del values[value]


def wire(graph: Graph, placement: StagePlacement) -> dict[int, PipelineNode]:
    layers = {s: graph.layers[start:stop] for s, (start, stop, _) in enumerate(placement.stages)}
    maker = dict.fromkeys(graph.inputs, DATA)
    maker |= {v: s for s, own in layers.items() for layer in own for v in layer.outputs}
    wanted = {s: [v for layer in own for v in layer.inputs] for s, own in layers.items()}
    parts = {s: PipelineNode({}, {}, []) for s in (DATA, *layers, LOSS)}
    for reader, values in (wanted | {LOSS: list(graph.outputs)}).items():
        for value in dict.fromkeys(values):
            if (source := maker[value]) != reader:
                parts[reader].reads.setdefault(source, []).append(value)
                parts[source].gives.setdefault(reader, []).append(value)
    for s, own in layers.items():
        given = {v for values in parts[s].gives.values() for v in values}
        last = {v: n for n, layer in enumerate(own) for v in (*layer.inputs, *layer.outputs)}
        spent = defaultdict(list)
        for value in last.keys() - given:
            spent[last[value]].append(value)
        parts[s].layers.extend((layer, spent[n]) for n, layer in enumerate(own))
    return parts


def needs(parts: dict[int, PipelineNode]) -> list[list[int]]:
    """For each stage, those that it reads from."""
    return [[s for s in part.reads if s != DATA] for stage, part in parts.items() if stage >= 0]
