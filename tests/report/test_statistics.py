import math

import numpy as np
import pytest

from paceline.report import statistics as s
from paceline.report.records import Curve


def curve(times, values):
    times = np.array(times, float)
    return Curve(times, 10 * times, np.array(values, float))


RISING = curve([0, 1, 3], [0.2, 0.6, 0.9])


@pytest.mark.parametrize(
    ("horizon", "mean"), [(0, 0.2), (1, 0.2), (2, 0.4), (3, 1.4 / 3), (10, (1.4 + 6.3) / 10)]
)
def test_mean_over_the_run_holds_each_value(horizon, mean):
    assert s.mean_over_run(RISING, horizon) == pytest.approx(mean)


def test_mean_over_the_run_at_the_edges():
    assert s.mean_over_run(curve([2, 3], [1, 3]), 4) == 2
    assert s.mean_over_run(curve([0, 0, 5], [math.nan, 1, math.nan]), 5) == 1
    for unknown in (curve([], []), curve([9], [1]), curve([0, 1], [1, math.nan])):
        assert math.isnan(s.mean_over_run(unknown, 5))


def test_final_and_best_values():
    assert (s.final_value(RISING), s.final_value(RISING, 1)) == (0.9, 0.6)
    diverged = curve([0, 1, 2], [3, 1, math.nan])
    assert math.isnan(s.final_value(diverged)) and math.isnan(s.final_value(curve([], [])))
    assert (s.best_value(diverged, lower=True), s.best_value(diverged, lower=False)) == (1, 3)


def test_time_to_target():
    assert [s.time_to_target(RISING, x, lower=False) for x in (0, 0.6, 0.7, 1)] == [0, 1, 3, None]
    assert s.time_to_target(curve([0, 1, 2], [3, math.nan, 1]), 2, lower=True) == 2
    names = ("test_loss", "Top1Error", "perplexity", "accuracy")
    assert [s.lower_is_better(name) for name in names] == [True, True, True, False]


def test_critical_values():
    assert s.t_critical(1) == pytest.approx(math.tan(0.475 * math.pi))
    assert s.t_critical(2) == pytest.approx(0.95 * math.sqrt(2 / (1 - 0.95**2)))
    for degrees, t in {3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 1000: 1.962}.items():
        assert s.t_critical(degrees) == pytest.approx(t, abs=5e-4)


def test_intervals():
    interval = s.mean_interval([1, 2, 3, 4, 5])
    assert interval == pytest.approx((3, 2.776445 * math.sqrt(0.5), 5))
    np.testing.assert_equal(tuple(s.mean_interval([4])), (4, math.nan, 1))
    assert math.isnan(s.mean_interval([]).mean) and math.isnan(s.mean_interval([1, math.nan]).mean)
