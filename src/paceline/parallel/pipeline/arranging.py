"""Between a graph's placement and what the group needs to know of it."""

from collections import defaultdict

import msgspec

from paceline.parallel.base import Arrangement, Holding
from paceline.parallel.graph import Graph
from paceline.parallel.placement import spelling
from paceline.parallel.placement.costs import LayerCost, ModelProfile, StagePlacement
from paceline.parallel.splits import Pipeline


def untimed(graph: Graph) -> ModelProfile:
    """Enough for a cut that is even or spelled out."""
    sizes = {name: p.numel() * p.element_size() for name, p in graph.model.named_parameters()}
    layers = tuple(
        LayerCost(x.name, 0.0, 0.0, {n: sizes[n] for n in x.parameters}, 0, x.inputs, x.outputs)
        for x in graph.layers
    )
    values = (*graph.inputs, *(value for layer in layers for value in layer.outputs))
    return ModelProfile(layers, dict.fromkeys(values, 0), graph.inputs, graph.outputs)


def arrangement(split: Pipeline, graph: Graph, placement: StagePlacement) -> Arrangement:
    members = defaultdict[str, set[int]](set)
    for start, stop, devices in placement.stages:
        for layer in graph.layers[start:stop]:
            for name in layer.parameters:
                members[name].update(devices)
    holdings = {name: Holding(tuple(sorted(held))) for name, held in members.items()}
    spelled = spelling.spell(split, placement, [layer.name for layer in graph.layers])
    return Arrangement(holdings, msgspec.to_builtins(placement), str(spelled))
