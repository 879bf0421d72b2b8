"""Picks a pipeline's placement."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from paceline.errors import UsageError
from paceline.parallel.placement import spelling
from paceline.parallel.placement.chain import Chain
from paceline.parallel.placement.costs import Device, ModelProfile, Regime, StagePlacement
from paceline.parallel.placement.prediction import Prediction, predict
from paceline.parallel.placement.search import Landscape, anneal
from paceline.parallel.splits import Pipeline
from paceline.sim.cluster.units import show_size

_TIE = 1.02  # timings are no better than this
_TRIALS = 1000  # of the general search, at most
# What a search may spend, counted in steps and layers and not by the clock, so that it repeats.
_POLISHING, _SEARCHING = 20_000, 600_000


def regime_of(split: Pipeline, state_factor: float, micro_batches: int) -> Regime:
    return Regime(
        schedule=split.schedule,
        micro_batches=micro_batches,
        recompute=split.recompute,
        state_factor=state_factor,
    )


def choose(
    profile: ModelProfile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> StagePlacement:
    """For a live run, whatever the split's `cut`. Only auto reads the profile's times."""
    if split.cut not in spelling.CHOSEN:
        return spelling.read(split, profile.names)
    holders = spelling.read_holders(split)
    if split.cut == "even":
        return even([layer.parameters for layer in profile.layers], holders)
    best = _best_chain(profile, devices, split, regime, replicate=False)
    require_fit(profile, devices, split, regime, best)
    return best.placement


def explore(
    profile: ModelProfile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> Prediction:
    """As `choose`, but auto may also replicate stages, or give a device several. It may not fit."""
    if split.cut != "auto":
        return predict(profile, devices, choose(profile, devices, split, regime), regime)
    best = plain = _best_chain(profile, devices, split, regime, replicate=False)
    if split.on or len(devices) == 1 or regime.schedule == "pipedream":
        return best
    replicated = _best_chain(profile, devices, split, regime, replicate=True)
    trials = min(_TRIALS, _SEARCHING // _effort(profile, plain.placement, regime))
    general = anneal(Landscape(profile, devices, regime, plain.placement), trials)
    for other in (replicated, general):
        best = other if other and _beats(other, best, _TIE) else best
    return best


def require_fit(
    profile: ModelProfile,
    devices: Sequence[Device],
    split: Pipeline,
    regime: Regime,
    best: Prediction,
) -> None:
    if not best.excess:
        return
    limits = [device.memory or np.inf for device in devices]
    fullest = max(range(len(devices)), key=lambda n: best.memory[n] / limits[n])
    weights, trained = profile.weights(profile.layers)
    state = weights + trained * (1 + regime.state_factor)
    sizes = [(profile.weights([layer]), layer) for layer in profile.layers]
    alone = [(a + b * (1 + regime.state_factor) + x.activations, x.name) for (a, b), x in sizes]
    largest, name = max(alone, key=lambda each: each[0])
    if largest > max(limits):
        remedy = f"No process can hold {name}, so try parallel='tensor', which splits dense layers"
    elif state > sum(limits):
        remedy = "Try more stages, or an optimizer with less state"
    else:
        remedy = f"Try {_remedies(profile, devices, split, regime)}"
    in_all = f", and the processes have {show_size(sum(limits))}" if sum(limits) < np.inf else ""
    raise UsageError(
        f"the model does not fit: under {'the best' if split.cut == 'auto' else 'this'} cut, "
        f"process {fullest} needs {show_size(best.memory[fullest])} and has "
        f"{show_size(limits[fullest])}. Weights, gradients and optimizer state take "
        f"{show_size(state)} in all{in_all}. A micro-batch's activations take "
        f"{show_size(sum(layer.activations for layer in profile.layers))}, and the largest layer, "
        f"{name}, needs {show_size(largest)}. {remedy}."
    )


def _remedies(
    profile: ModelProfile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> str:
    """Settings are named only if the model would then fit."""
    free = replace(split, cut="auto", on=None)
    changes = {
        "cut=auto without on=": regime,
        "schedule=1f1b": structs.replace(regime, schedule="1f1b"),
        "recompute=true": structs.replace(regime, recompute=regime.schedule != "pipedream"),
        "schedule=1f1b,recompute=true": structs.replace(regime, schedule="1f1b", recompute=True),
    }
    for words, other in changes.items():
        untried = (other, free) != (regime, split) and len(profile.layers) >= len(devices)
        if untried and not _best_chain(profile, devices, free, other, replicate=False).excess:
            return f"{words}, with which it fits"
    return "more stages, more micro_batches or a smaller batch"


def _best_chain(
    profile: ModelProfile,
    devices: Sequence[Device],
    split: Pipeline,
    regime: Regime,
    replicate: bool,
) -> Prediction:
    """The partitioner knows only the bottleneck, so the cost model has the last word."""
    holders = spelling.read_holders(split)
    _require_layers(len(profile.layers), len(holders))
    chain = Chain(profile, devices, regime, replicate, holders if split.on else None)
    found = []
    for lead_last in (True, False):
        if start := chain.fastest(lead_last) or chain.leanest(lead_last):
            found.append(_polished(profile, devices, start[1], regime))
    if not found:  # nearly as many stages as the partitioner has edges
        fallback = even([layer.parameters for layer in profile.layers], holders)
        return _polished(profile, devices, fallback, regime)
    return found[-1] if _beats(found[-1], found[0], _TIE) else found[0]


def _polished(
    profile: ModelProfile, devices: Sequence[Device], start: StagePlacement, regime: Regime
) -> Prediction:
    """Move one cut at a time, while that helps."""
    best, tried = predict(profile, devices, start, regime), {start}
    for _ in range(_POLISHING // _effort(profile, start, regime)):
        if not (near := next((p for p in _nearby(best.placement) if p not in tried), None)):
            break
        tried.add(near)
        other = predict(profile, devices, near, regime)
        best = other if _beats(other, best, 1.002) else best
    return best


def _nearby(placement: StagePlacement) -> Iterator[StagePlacement]:
    edges = placement.edges
    for shift in (1, -1, 2, -2, 4, -4, 8, -8):
        for n in range(1, len(edges) - 1):
            if edges[n - 1] < (moved := edges[n] + shift) < edges[n + 1]:
                yield StagePlacement.of([*edges[:n], moved, *edges[n + 1 :]], placement.holders)


def _beats(one: Prediction, other: Prediction, margin: float) -> bool:
    return (one.excess, one.seconds * margin) < other.rank


def _effort(profile: ModelProfile, placement: StagePlacement, regime: Regime) -> int:
    """Of one prediction."""
    stages, count = len(placement.stages), regime.micro_batches
    count = 4 * stages + 8 * count if regime.schedule == "pipedream" else count
    return len(profile.layers) + (2 * stages + 1) * count


def even(
    parameters: Sequence[dict[str, int]], holders: Sequence[tuple[int, ...]]
) -> StagePlacement:
    """Stages as nearly equal as can be, given the sizes of each layer's parameters."""
    _require_layers(len(parameters), len(holders))
    sizes = np.array([sum(layer.values()) for layer in parameters], float)
    # Among equal cuts, the slight extra picks that with equal numbers of layers.
    totals = np.concatenate([[0], np.cumsum(sizes / max(sizes.sum(), 1) + 1e-6 / len(sizes))])
    best, starts = np.where(np.arange(len(totals)) == 0, 0.0, np.inf), []
    for _ in holders:  # the least sum of squares
        rows = (best[:stop] + (totals[stop] - totals[:stop]) ** 2 for stop in range(1, len(totals)))
        found = [(np.inf, 0), *((row.min(), int(row.argmin())) for row in rows)]
        best = np.array([value for value, _ in found])
        starts.append([start for _, start in found])
    edges = [len(parameters)]
    for start in reversed(starts):
        edges.append(start[edges[-1]])
    return StagePlacement.of(edges[::-1], holders)


def _require_layers(layers: int, stages: int) -> None:
    if layers < stages:
        raise UsageError(
            f"the model has {layers} layer{'s' * (layers != 1)}, which is too few for {stages} "
            "stages. Use fewer stages, or split its layers with parallel='tensor'."
        )
