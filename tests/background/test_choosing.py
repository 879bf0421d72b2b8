"""`auto`'s choices, against a model of one queue that knows nothing of how it chooses."""

import random
from collections import deque

import pytest

from paceline.strategies import as_strategy
from paceline.strategies.auto import MeasuringChooser, flags_for
from paceline.strategies.background import Timings, Workload

MBIT = 1e6 / 8 / 1.5  # bytes of payload a second, for four workers


class Link:
    """Runs batches in virtual time, and tells the chooser what a worker would measure."""

    def __init__(self, entries, step, latency, mbit, probed=1.0, noise=0.0):
        self.load = Workload(entries, 4 * entries, hosts=[1] * 4, relayed=False)
        self.step, self.latency, self.bandwidth = step, latency, mbit * MBIT
        self.chooser, self.said = MeasuringChooser(), []
        self.random, self.noise = random.Random(0), noise
        self.now = self.free = 0.0
        self.travelling = deque()
        probe = (1 << 20, latency + (1 << 20) / (probed * self.bandwidth))
        self.tell(Timings([3 * step], [0.0], latency, [probe]))  # a first step is slow

    def tell(self, timings):
        self.chooser.observe([timings, timings], self.load)
        self.said += filter(None, [self.chooser.news(closing=False)])

    def run(self, batches):
        """Returns the part of the time that the last half of them have spent computing."""
        waits = [self.batch() for _ in range(batches)][batches // 2 :]
        return self.step / (self.step + sum(waits) / len(waits))

    def batch(self):
        plan, timings = self.chooser.plan, Timings([self.step])
        self.now = began = self.now + self.step
        if not plan:
            self.travelling.clear()
            self.now += self.latency / 2 + max(0, self.load.dense / self.bandwidth - self.step / 2)
        else:
            size = self.load.entries * (plan.bits + 0.125) / 8 / plan.steps
            self.free = max(self.free, began) + size / self.bandwidth
            end = self.free + self.latency * (1 + self.noise * self.random.random())
            self.travelling.append((size, began, end))
            while len(self.travelling) > plan.delay:
                size, start, end = self.travelling.popleft()
                timings.exchanges.append((size, end - start))
                self.now = max(self.now, end)
        timings.waits = [self.now - began]
        self.tell(timings)
        return self.now - began


@pytest.mark.parametrize(
    ("entries", "step", "latency", "mbit", "method"),
    [
        (3_000_000, 0.5, 0.0005, 1000, "sync"),
        (10_000, 0.001, 0.0005, 1000, "sync"),  # any exchange is long beside such a step
        (1_000_000, 30.0, 0.08, 100, "sync"),
        (10_000, 0.025, 0.08, 100, "delayed:delay=4,bits=8"),
        (1_000_000, 0.1, 0.02, 100, "delayed:delay=1,bits=4"),
        (1_000_000, 0.025, 0.08, 100, "streaming-diloco:steps=5,delay=4,bits=4"),
        (25_000_000, 0.05, 0.001, 1000, "streaming-diloco:steps=17,delay=1,bits=4"),  # arithmetic
        (10_000, 0.1, 0.05, 100, "delayed:delay=1,bits=8"),
        (30_000_000, 0.025, 0.08, 100, "streaming-diloco:steps=46,delay=5,bits=2"),
    ],
)
def test_it_takes_the_mildest_method_that_keeps_workers_busy(entries, step, latency, mbit, method):
    link = Link(entries, step, latency, mbit)
    busy = link.run(600)
    assert flags_for(link.chooser.plan) == f"--strategy {method}"
    assert busy > 0.95 or method == "sync"
    assert len(link.said) == 1 and f"auto has chosen --strategy {method}, since" in link.said[0]
    if link.chooser.plan:
        assert as_strategy(method)._chooser().plan == link.chooser.plan


@pytest.mark.parametrize("probed", [0.25, 4.0])
@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_a_wrong_first_measure_is_corrected(probed, noise):
    right, wrong = (Link(2_000_000, 0.025, 0.08, 100, each, noise) for each in (1.0, probed))
    assert right.run(1500) > 0.95 and wrong.run(1500) > 0.95
    plans = [each.chooser.plan for each in (right, wrong)]
    one, other = (plan.delay + 2 * plan.steps / plan.bits for plan in plans)
    assert 2 / 3 < one / other < 3 / 2


def test_what_it_knows_of_a_slow_link_stands_in_for_a_probe():
    slow, fast = (Link(2_000_000, 0.025, 0.08, 100), Link(10_000, 1.0, 0.001, 1000))
    slow.run(600)
    plan, known = slow.chooser.plan, slow.chooser.links()
    slow.chooser.forget()
    slow.tell(Timings([slow.step], [0.0], known.latency, known.exchanges))
    assert slow.chooser.plan == plan and fast.chooser.links() is None


def test_it_follows_a_link_that_changes():
    link = Link(1_000_000, 0.1, 0.001, 1000)
    link.run(100)
    assert link.chooser.plan is None
    link.bandwidth = 20 * MBIT
    assert link.run(200) > 0.95 and link.chooser.plan.steps > 1
    link.latency = 0.5
    assert link.run(300) > 0.95 and 6 <= link.chooser.plan.delay < link.chooser.plan.steps < 10
    link.bandwidth, link.latency = 1000 * MBIT, 0.001
    link.run(1000)
    assert link.chooser.plan is None
    assert "changed to --strategy sync" in link.said[-1]
