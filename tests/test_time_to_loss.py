"""How benchmarks/time_to_loss gets from a few runs to a time, against curves that are known."""

import math

import pytest

from benchmarks.time_to_loss.search import time_to
from benchmarks.time_to_loss.setting import Outcome

SLOPE = 0.25
TARGET = Outcome(300, 2.0, 30.0, 1.0, 0.0)


def searched(times, slope, most):
    """For a contestant that needs `times` the steps, each of 10 ms."""
    lengths = []

    def run(steps):
        lengths.append(steps)
        return Outcome(steps, 2.0 - slope * math.log(steps / (300 * times)), steps / 100, 1.0, 0.0)

    time, first = time_to(TARGET, SLOPE, run, most)
    assert first.steps == 300 and len(lengths) <= most and max(lengths) <= 1200
    return time


@pytest.mark.parametrize("slope", [0.15, 0.25, 0.4])
@pytest.mark.parametrize("times", [0.7, 1, 1.2, 3.5])
def test_it_finds_the_length_that_ends_at_the_loss_whatever_the_contestants_slope(times, slope):
    assert searched(times, slope, 5) == (pytest.approx(3 * times, rel=0.025), "measured")


def test_a_time_that_no_runs_enclose_is_marked():
    assert searched(2, SLOPE, 1) == (pytest.approx(6), "extrapolated")
    assert searched(9, SLOPE, 1) == searched(9, SLOPE, 3) == (pytest.approx(12), "at least")
    assert searched(2, math.nan, 3) == (pytest.approx(12), "at least")
