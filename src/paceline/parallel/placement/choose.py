"""Picks a pipeline's placement."""

from collections.abc import Sequence

import numpy as np

from paceline.errors import UsageError
from paceline.parallel.placement import spelling
from paceline.parallel.placement.chain import Chain
from paceline.parallel.placement.costs import Device, Placement, Profile, Regime
from paceline.parallel.splits import Pipeline

_TIE = 1.02  # timings are no better than this


def regime_of(split: Pipeline, state_factor: float, micro_batches: int) -> Regime:
    return Regime(
        schedule=split.schedule,
        micro_batches=micro_batches,
        recompute=split.recompute,
        state_factor=state_factor,
    )


def choose(
    profile: Profile, devices: Sequence[Device], split: Pipeline, regime: Regime
) -> Placement:
    """For a live run, whatever the split's `cut`. Only auto reads the profile's times."""
    if split.cut not in spelling.CHOSEN:
        return spelling.read(split, profile.names)
    holders = spelling.read_holders(split)
    if split.cut == "even":
        return even([layer.parameters for layer in profile.layers], holders)
    _require_layers(len(profile.layers), len(holders))
    chain = Chain(profile, devices, regime, holders=holders if split.on else None)
    last, free = chain.fastest(lead_last=True), chain.fastest()
    if not free:
        raise UsageError("the model does not fit in the devices' memory.")
    return last[1] if last and last[0] <= free[0] * _TIE else free[1]


def even(parameters: Sequence[dict[str, int]], holders: Sequence[tuple[int, ...]]) -> Placement:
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
    return Placement.of(edges[::-1], holders)


def _require_layers(layers: int, stages: int) -> None:
    if layers < stages:
        raise UsageError(
            f"the model has {layers} layer{'s' * (layers != 1)}, which is too few for {stages} "
            "stages. Use fewer stages, or split its layers with parallel='tensor'."
        )
