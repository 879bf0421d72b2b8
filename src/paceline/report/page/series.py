"""Turns long curves into short ones, and the curves of several seeds into one band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.report.records import Array

POINTS = 160
"""The most points in a line."""

BINS = 100

_LARGEST = 1e100  # beyond this, the arithmetic of a mean or an axis could overflow


class Series(NamedTuple):
    x: Array
    y: Array


class Band(NamedTuple):
    """The mean over seeds, between the lowest and the highest."""

    x: Array
    mean: Array
    low: Array
    high: Array


def bin_means(*columns: Array) -> list[Array]:
    """Cut the rows into at most `BINS` stretches, and average each one's finite values."""
    count = columns[0].size
    bins = min(count, BINS)
    index = np.arange(count) * bins // max(count, 1)
    means = []
    for column in columns:
        finite = np.isfinite(column)
        total = np.bincount(index[finite], column[finite], bins)
        known = np.bincount(index[finite], minlength=bins)
        means.append(np.divide(total, known, out=np.full(bins, np.nan), where=known > 0))
    return means


def thin(values: Array) -> Array:
    """At most `POINTS` of the values, with the first and the last."""
    return values[np.linspace(0, values.size - 1, min(values.size, POINTS)).round().astype(int)]


def band(seeds: Sequence[Series]) -> Band | None:
    """A seed that ends early holds its last value. Where one is NaN, so is the band."""
    seeds = [seed for seed in seeds if seed.x.size]
    if not seeds:
        return None
    x = thin(np.unique(np.concatenate([seed.x for seed in seeds])))
    y = np.array([np.interp(x, seed.x, seed.y.clip(-_LARGEST, _LARGEST)) for seed in seeds])
    return Band(x, y.mean(axis=0), y.min(axis=0), y.max(axis=0))
