import math
import statistics
import subprocess
import sys
from random import Random

import msgspec
import pytest

from paceline.cluster.description import LONGEST, Cluster, Delay, Machine, NetworkLink

DRAWS = 40_000


def draws(delay, seed=0, n=DRAWS):
    random = Random(seed)
    return [delay.draw(random) for _ in range(n)]


# Each delay with its closed-form mean and mean square.
MOMENTS = [
    (Delay.constant(0.05), 0.05, 0.05**2),
    (Delay.constant(2, probability=0.1), 0.2, 0.4),
    (Delay.normal(1, 0.1), 1, 1.01),
    (Delay.normal(0, 0.25), 0.25 / math.sqrt(2 * math.pi), 0.25**2 / 2),
    (Delay.exponential(0.2), 0.2, 2 * 0.2**2),
    (Delay.exponential(0.2, probability=0.5), 0.1, 0.2**2),
    (Delay.exponential(0), 0, 0),
    (Delay.uniform(1, 4), 2.5, 7),
    (Delay.lognormal(0.1, 0.5), 0.1 * math.exp(0.5**2 / 2), 0.1**2 * math.exp(2 * 0.5**2)),
    (Delay.pareto(0.1, 6), 0.1 * 6 / 5, 0.1**2 * 6 / 4),
    (Delay.uniform(1, 4, probability=0), 0, 0),
]


@pytest.mark.parametrize(("delay", "mean", "square"), MOMENTS, ids=str)
def test_draws_have_the_closed_form_moments(delay, mean, square):
    sample = draws(delay)
    assert min(sample) >= 0
    for values, expected in [(sample, mean), ([x * x for x in sample], square)]:
        error = statistics.pstdev(values) / math.sqrt(DRAWS)
        assert statistics.fmean(values) == pytest.approx(expected, abs=4 * error + 1e-12)


@pytest.mark.parametrize("delay", [row[0] for row in MOMENTS], ids=str)
def test_the_generator_alone_decides_the_draws(delay):
    assert draws(delay, seed=3, n=20) == draws(delay, seed=3, n=20)


@pytest.mark.parametrize("delay", [Delay.pareto(1, 1e-4), Delay.lognormal(1, 1000)], ids=str)
def test_a_heavy_tail_does_not_overflow(delay):
    assert max(draws(delay, n=200)) == LONGEST


def test_a_link():
    assert NetworkLink(1000, 5).seconds(250) == 0.25
    assert NetworkLink(None, 5).seconds(250) == 0
    assert [link.free for link in (NetworkLink(), NetworkLink(1), NetworkLink(None, 1))] == [
        True,
        False,
        False,
    ]


def test_founders_and_measured():
    equal = Cluster.equal(3)
    assert (len(equal.workers), equal.founders, equal.measured) == (3, 3, True)
    stated = Cluster((Machine("a", 0.1), Machine("b", 0.1, join=5)))
    assert (stated.founders, stated.measured) == (1, False)


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_a_cluster_survives_a_round_trip(codec):
    workers = [Machine("a", 0.1, 2, delay, NetworkLink(1e6, 0.02), 1, 9) for delay, _, _ in MOMENTS]
    cluster = Cluster((Machine("plain"), *workers), NetworkLink(None, 0.001))
    assert codec.decode(codec.encode(cluster), type=Cluster) == cluster


def test_reading_a_cluster_does_not_import_torch():
    code = "import sys, paceline.cluster.file; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
