"""Picks a pipeline's placement, or says why none fits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from msgspec import structs

from paceline.cluster.units import show_size
from paceline.errors import UsageError
from paceline.parallel.placement import spelling
from paceline.parallel.placement.chain import Chain
from paceline.parallel.placement.costs import (
    LEAD,
    Device,
    LayerCost,
    ModelProfile,
    Regime,
    StagePlacement,
    limits_of,
)
from paceline.parallel.placement.prediction import Prediction, predict
from paceline.parallel.placement.reinforce import reinforce
from paceline.parallel.placement.search import Landscape, anneal
from paceline.parallel.splits import Pipeline

_TIE = 1.02  # timings are no better than this
_TRIALS = 1000  # of the general search, at most
# What a search may spend, counted in steps and layers and not by the clock, so that it repeats.
_POLISHING, _SEARCHING = 20_000, 600_000


class Problem(NamedTuple):
    profile: ModelProfile
    devices: Sequence[Device]
    split: Pipeline
    regime: Regime


def choose(
    profile: ModelProfile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> Prediction:
    """For a live run, whatever the split's `cut`. It may not fit."""
    if split.cut in spelling.SEARCHED:
        best = _best_chain(profile, devices, split, regime, replicate=False)
        if split.cut == "learned" and len(devices) > 1:
            return _searched(reinforce, profile, devices, regime, best)
        return best
    if split.cut == "even":
        sizes = [layer.parameters for layer in profile.layers]
        return predict(profile, devices, even(sizes, spelling.read_holders(split)), regime)
    return predict(profile, devices, spelling.read(split, profile.names), regime)


def explore(
    profile: ModelProfile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> Prediction:
    """As `choose`, but auto may also replicate stages, or give a device several."""
    best = plain = choose(profile, devices, split, regime)
    fixed = split.cut != "auto" or split.on or len(regime.ahead or ()) > 1
    if fixed or len(devices) == 1 or regime.schedule == "pipedream":
        return best
    replicated = _best_chain(profile, devices, split, regime, replicate=True)
    for other in (replicated, _searched(anneal, profile, devices, regime, plain)):
        best = other if _beats(other, best, _TIE) else best
    return best


def best_of(
    problems: Iterable[Problem], search: Callable[..., Prediction]
) -> tuple[Problem, Prediction]:
    """The problems have ever more micro-batches, and each costs a profile.

    So the next is asked for only while there are links to cover or memory is short, and while the
    last has helped.
    """
    found = None
    for problem in problems:
        prediction = _behind(problem, search(*problem))
        # Over a network any gain counts, since smaller letters also lose less to TCP's slow start.
        if found and not _beats(prediction, found[1], 1 if is_spread(problem.devices) else _TIE):
            break
        found = problem, prediction
        if not (prediction.crowding or is_spread(problem.devices)):
            break
    assert found
    return found


def chooses_behind(split: Pipeline, devices: Sequence[Device]) -> bool:
    """Within one machine the gain is a few percent, which is not worth the memory unasked."""
    may = split.schedule == "1f1b" and not split.recompute
    return may and split.behind is None and is_spread(devices)


def _behind(problem: Problem, plain: Prediction) -> Prediction:
    """The same placement, with stages as far behind as helps and fits."""
    profile, devices, split, regime = problem
    if not chooses_behind(split, devices):
        return plain
    placement = plain.placement
    ahead = placement.ahead or (0,) * len(placement.stages)
    behind = min(regime.micro_batches - 1, len(ahead) - 1 + sum(ahead))
    while behind:
        other = structs.replace(regime, ahead=ahead, behind=behind)
        if _beats(found := predict(profile, devices, placement, other), plain, _TIE):
            return found
        behind -= 1 + behind // 8
    return plain


def is_spread(devices: Sequence[Device]) -> bool:
    """Whether letters between some of them cross a network."""
    return any(not device.link.free for device in devices)


def require_room(problem: Problem) -> None:
    """From the sizes of the parameters alone, so before any layer is timed or loaded.

    A cut that the user has fixed is refused only if weights and gradients do not fit, since the
    size of an optimizer's state is a guess.
    """
    profile, devices, split, regime = problem
    if all(_state(profile, regime) <= pool.size / len(pool.members) for pool in limits_of(devices)):
        return
    if split.cut == "learned":
        problem = problem._replace(split=replace(split, cut="auto"))
    best = choose(*problem)
    bare = structs.replace(regime, state_factor=0.0)
    if split.cut in spelling.SEARCHED or predict(profile, devices, best.placement, bare).excess:
        require_fit(problem, best)


def require_fit(problem: Problem, best: Prediction) -> None:
    if best.excess:
        raise UsageError(f"the model does not fit: {shortage(problem, best)}")


def shortage(problem: Problem, best: Prediction) -> str:
    """By how much a placement does not fit, and what would help."""
    profile, devices, split, regime = problem
    needs = {pool: sum(best.memory[n] for n in pool.members) for pool in limits_of(devices)}
    fullest = max(needs, key=lambda pool: needs[pool] / pool.size)
    need, (room, members) = needs[fullest], fullest
    state, in_all = _state(profile, regime), _total_memory(devices)
    alone = [(_state(profile, regime, [x]) + x.activations, x.name) for x in profile.layers]
    largest, name = max(alone, key=lambda each: each[0])
    if largest > max(device.memory or np.inf for device in devices):
        remedy = f"No process can hold {name}, so try parallel='tensor', which splits dense layers"
    elif state > in_all:
        more = "machines" if in_all < sum(device.memory or 0 for device in devices) else "stages"
        remedy = f"Try more {more}, or an optimizer with less state, or train fewer weights"
    else:
        remedy = f"Try {_remedies(*problem)}"
    who = f"process {members[0]} needs {show_size(need)} and has {show_size(room)}"
    if members[1:]:
        who = f"processes {', '.join(map(str, members))} need {show_size(need)}"
        who += f" and share {show_size(room)}"
    have = f", and the processes have {show_size(in_all)}" if in_all < np.inf else ""
    saved = sum(layer.activations for layer in profile.layers)
    return (
        f"under {'the best' if split.cut in spelling.SEARCHED else 'this'} cut, {who}, which is "
        f"{show_size(need - room)} too little. Weights, gradients and optimizer state take "
        f"{show_size(state)} in all{have}. "
        + (
            f"A micro-batch's activations take {show_size(saved)}"
            if saved
            else "Activations come on top"
        )
        + f", and the largest layer, {name}, needs {show_size(largest)}. {remedy}."
    )


def _state(profile: ModelProfile, regime: Regime, layers: Sequence[LayerCost] = ()) -> float:
    """The bytes of weights, gradients and optimizer state, of those layers or else of all."""
    weights, trained = profile.weights(layers or profile.layers)
    return weights + trained * (1 + regime.state_factor)


def _total_memory(devices: Sequence[Device]) -> float:
    rooms: dict[tuple[int, ...], float] = {(n,): d.memory or np.inf for n, d in enumerate(devices)}
    for size, members in sorted(limits_of(devices), key=lambda pool: len(pool.members)):
        inner = [rooms.pop(own) for own in list(rooms) if set(own) <= set(members)]
        rooms[members] = min(size, sum(inner))
    return sum(rooms.values())


def _remedies(
    profile: ModelProfile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> str:
    """Settings are named only if the model would then fit."""
    free, usual = replace(split, cut="auto", on=None), structs.replace(regime, ahead=None)
    changes = {
        "without ahead=": (split, usual),
        "cut=auto without on=": (free, usual),
        "schedule=1f1b": (free, structs.replace(usual, schedule="1f1b")),
        "recompute=true": (free, structs.replace(usual, recompute=regime.schedule != "pipedream")),
        "schedule=1f1b,recompute=true": (
            free,
            structs.replace(usual, schedule="1f1b", recompute=True),
        ),
    }
    for words, other in changes.items():
        untried = other != (split, regime) and len(profile.layers) >= len(devices)
        if untried and not choose(profile, devices, *other).excess:
            return f"{words}, with which it fits"
    if any(layer.activations for layer in profile.layers):
        return "more stages, more micro_batches or a smaller batch"
    return "more stages, or an optimizer with less state"


def _searched(
    search: Callable[[Landscape, int], Prediction | None],
    profile: ModelProfile,
    devices: Sequence[Device],
    regime: Regime,
    start: Prediction,
) -> Prediction:
    """It leaves the start only for a gain that is more than noise."""
    trials = min(_TRIALS, _SEARCHING // _effort(profile, start.placement, regime))
    found = search(Landscape(profile, devices, regime, start.placement), trials)
    return found if found and _beats(found, start, _TIE) else start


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
    found, reorder = [], not split.on and any(device.latencies for device in devices)
    for lead_last in (True, False):
        if start := chain.fastest(lead_last) or chain.leanest(lead_last):
            found.append(_polished(profile, devices, start[1], regime, reorder))
    if not found:  # nearly as many stages as the partitioner has edges
        fallback = even([layer.parameters for layer in profile.layers], holders)
        return _polished(profile, devices, fallback, regime, reorder)
    return found[-1] if _beats(found[-1], found[0], _TIE) else found[0]


def _polished(
    profile: ModelProfile,
    devices: Sequence[Device],
    start: StagePlacement,
    regime: Regime,
    reorder: bool,
) -> Prediction:
    """Move one cut at a time while that helps. With `reorder`, also let two stages trade places."""
    best, tried = predict(profile, devices, start, regime), {start}
    for _ in range(_POLISHING // _effort(profile, start, regime)):
        untried = (p for p in _nearby(best.placement, reorder) if p not in tried)
        if not (near := next(untried, None)):
            break
        tried.add(near)
        other = predict(profile, devices, near, regime)
        best = other if _beats(other, best, 1.002) else best
    return best


def _nearby(placement: StagePlacement, reorder: bool) -> Iterator[StagePlacement]:
    edges = placement.edges
    for a, b in combinations(range(len(placement.stages) * reorder), 2):
        holders = placement.holders
        holders[a], holders[b] = holders[b], holders[a]
        if LEAD not in holders[a] + holders[b]:
            yield StagePlacement.of(edges, holders)
    for shift in (1, -1, 2, -2, 4, -4, 8, -8):
        for n in range(1, len(edges) - 1):
            if edges[n - 1] < (moved := edges[n] + shift) < edges[n + 1]:
                yield StagePlacement.of([*edges[:n], moved, *edges[n + 1 :]], placement.holders)


def _beats(one: Prediction, other: Prediction, margin: float) -> bool:
    return (one.excess, one.crowding, one.seconds * margin) < other.rank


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
