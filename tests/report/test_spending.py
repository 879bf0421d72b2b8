"""Where a run's time went: against closed forms in virtual time, and the advice for each case."""

import re

import pytest
from sim.simulating import cluster, machines, simulate
from sim.test_time import link, train

from paceline.coordinator.exchange_time import Wire
from paceline.coordinator.status import Status, Times, WorkerStatus
from paceline.report.spending import spending
from paceline.strategies import STRATEGIES

EVEN = "sync:balance=false"


@pytest.mark.parametrize(
    ("workers", "strategy", "shares", "advice"),
    [
        (machines(2), "sync", "100% compute", None),
        (cluster({}, {"speed": 0.2}), EVEN, "60% compute, 40% waiting for", "--strategy sync,"),
        (cluster({}, {"speed": 0.2}), "ssp:bound=0", "60% compute, 40% waiting", "larger batch"),
        (machines(2, link=link(1.5)), EVEN, "25% compute, 75% exchange", "--strategy auto"),
        (machines(2, link=link(0.5)), "async", "50% compute, 50% exchange", "--strategy auto"),
    ],
)
def test_simulated_runs(tmp_path, workers, strategy, shares, advice):
    lines = simulate(tmp_path, lambda: train(240), workers, strategy).finished().lines
    at = next(n for n, line in enumerate(lines) if "the workers' time" in line)
    assert lines[at].startswith(f"paceline: the workers' time: {shares}")
    assert (advice or "the run is in") in lines[at + 1]


def said(strategy="sync", steps=100, cores=None, facts=(), **times):
    workers = [WorkerStatus(rank, 0, 0, 0, False, False, None) for rank in range(4)]
    facts = {"exchange": "allreduce", "linked": True} | dict(facts)
    status = Status(1, strategy, workers, steps=steps, times=Times(compute=50, **times), **facts)
    return spending(status, cores)[1:]


ONE_HOST, SERVED = {"linked": False}, {"exchange": "server"}
# In the 100 steps, four workers would spend 16 s on a plain sum of the one and 600 s on the other.
SMALL, LARGE = ({"wire": Wire(12.5e6, 0.04), "size": size} for size in (1000, 12_000_000))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"exchange": 50, "facts": ONE_HOST}, "Try a larger batch"),
        ({"exchange": 50, "facts": ONE_HOST | {"codec": "fp16"}}, "--compress none"),
        ({"codec": 50, "facts": ONE_HOST | {"codec": "fp16"}}, "--compress none"),
        (
            {"codec": 50, "facts": SMALL | {"codec": "factors"}},
            "Try --strategy sync --compress none",
        ),
        ({"codec": 50, "facts": LARGE | {"codec": "factors"}}, "codec. Try --strategy auto"),
        ({"codec": 50, "facts": {"codec": "factors"}}, "codec. Try --strategy auto"),
        ({"exchange": 50, "facts": LARGE}, "(100 Mbit/s with a round trip of 80 ms). Try --str"),
        ({"exchange": 50, "facts": LARGE | {"codec": "fp16"}}, "auto --compress none. paceline"),
        ({"exchange": 50, "facts": SMALL | {"codec": "powersgd"}}, "none is exact, and would be"),
        ({"exchange": 50, "facts": LARGE | {"only_sync": True}}, "Try a larger batch"),
        ({"exchange": 30, "waiting": 60, "facts": SERVED}, "--strategy auto"),
        ({"strategy": "auto", "exchange": 50}, "Try a larger batch"),
        ({"strategy": "diloco", "exchange": 50, "facts": SERVED}, "--strategy auto"),
        ({"strategy": "diloco", "exchange": 50, "facts": ONE_HOST}, "diloco:steps="),
        ({"exchange": 50, "facts": {"parallel": "pipeline"}}, "Try a larger batch"),
        ({"stalled": 50, "facts": {"parallel": "pipeline"}}, "micro_batches="),
        ({"waiting": 50, "cores": 2, "facts": ONE_HOST}, "Try -n 2"),
        # A script's own, which the launcher does not know:
        ({"strategy": "own:k=3", "exchange": 50, "facts": SERVED}, "Try --strategy auto"),
        ({"exchange": 50, "facts": {"codec": "own:times=3"}}, "--strategy auto"),
        ({"waiting": 45, "aside": 15}, "evaluates or saves"),
    ],
)
def test_advice(case, words):
    [line] = said(**case)
    assert words in line


@pytest.mark.parametrize("facts", [ONE_HOST, SMALL, LARGE | SERVED, LARGE | {"only_sync": True}])
@pytest.mark.parametrize("part", ["waiting", "exchange", "codec"])
def test_a_strategy_that_is_not_advisable_is_never_advised(part, facts):
    [line] = said(facts=facts | {"codec": "top-k"}, **{part: 50})
    assert all(STRATEGIES[name]._advisable for name in re.findall(r"--strategy ([\w-]+)", line))


def test_no_advice_when_all_is_well_or_the_run_is_short():
    assert not said(exchange=10, waiting=10, codec=5, outside=5)
    assert not said(steps=5, exchange=500)
    assert not spending(Status(0, "sync", []))
