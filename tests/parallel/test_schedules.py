"""The orders against the textbook, and against a replay in which forward takes 1 and backward 2."""

import random

import pytest

from paceline.parallel.pipeline.schedules import PipelineStep, halved, holder, in_flight, schedule


def chain(kind, stages, micro_batches, ahead=()):
    """By stage."""
    holders = [((s + 1) % stages,) for s in range(stages)]
    needs = [[s - 1] if s else [] for s in range(stages)]
    steps = schedule(kind, holders, needs, micro_batches, ahead=ahead)
    return [steps[process] for (process,) in holders], needs


def makespan(processes, needs, cost=lambda step: 1, latency=0):
    """`latency` is that between any two processes."""
    last, done = len(needs) - 1, {}
    where = {step: p for p, steps in enumerate(processes) for step in steps}
    left, free = [list(steps) for steps in processes], [0] * len(processes)

    def awaited(kind, stage, m):
        if kind == "forward":
            return [PipelineStep(kind, s, m) for s in needs[stage]]
        if kind == "loss":
            return [PipelineStep("forward", s, m) for s in range(last + 1)]
        readers = [PipelineStep(kind, s, m) for s in range(last + 1) if stage in needs[s]]
        return [PipelineStep("loss", last, m), *readers]

    while any(left):
        ready = [p for p, own in enumerate(left) if own and set(awaited(*own[0])) <= done.keys()]
        assert ready, "deadlock"
        for p in ready:
            step = left[p].pop(0)
            start = max([free[p], *(done[x] + latency * (where[x] != p) for x in awaited(*step))])
            free[p] = done[step] = start + cost(step) * {"f": 1, "b": 2, "l": 0}[step.kind[0]]
    return max(free)


@pytest.mark.parametrize("kind", ["gpipe", "1f1b"])
def test_a_chain_has_the_textbook_order_idle_time_and_memory(kind):
    for stages in range(1, 6):
        for m in range(1, 10):
            processes, needs = chain(kind, stages, m)
            for s, steps in enumerate(processes):
                warm = m if kind == "gpipe" else min(stages - s - 1, m)
                expected = [("forward", n) for n in range(warm)]
                for n in range(m):
                    expected += [("forward", n + warm)] * (n + warm < m) + [("backward", n)]
                assert [(k, n) for k, _, n in steps if k != "loss"] == expected
                assert in_flight(steps, s) == (m if kind == "gpipe" else min(stages - s, m))
            idle = 1 - 3 * m / makespan(processes, needs)
            assert idle == pytest.approx((stages - 1) / (m + stages - 1))


@pytest.mark.parametrize("kind", ["gpipe", "1f1b"])
def test_no_placement_deadlocks_and_each_step_is_made_once(kind):
    draw = random.Random(0)
    for _ in range(300):
        stages, m = draw.randint(1, 6), draw.randint(1, 7)
        holders = [tuple(draw.sample(range(4), draw.choice([1, 1, 2, 3]))) for _ in range(stages)]
        needs = [draw.sample(range(s), draw.randint(0, s)) for s in range(stages)]
        ahead = [draw.choice([0, 0, 1, 4]) * (kind == "1f1b") for _ in range(stages)]
        processes = schedule(kind, holders, needs, m, 4, ahead, draw.choice([0, 1, 3]))
        for steps in processes:
            assert all(
                steps.index(x) < steps.index(x._replace(kind="weights")) for x in halved(steps)
            )
        processes = [[step for step in steps if step.kind != "weights"] for steps in processes]
        makespan(processes, needs)
        expected = [(0, "loss", stages - 1, n) for n in range(m)]
        for way in ("forward", "backward"):
            expected += [(holder(h, n), way, s, n) for s, h in enumerate(holders) for n in range(m)]
        made = [(p, *step) for p, steps in enumerate(processes) for step in steps]
        assert sorted(made) == sorted(expected)


@pytest.mark.parametrize(
    ("holders", "costs"),
    [([(1, 2), (0,)], [2, 1]), ([(0,), (1,)], [1, 1]), ([(0,), (1,), (0,)], [1, 2, 1])],
)
def test_other_placements_are_busy_between_filling_and_draining(holders, costs):
    needs = [[s - 1] if s else [] for s in range(len(holders))]
    short, long = (
        makespan(schedule("1f1b", holders, needs, m), needs, lambda step: costs[step.stage])
        for m in (12, 24)
    )
    assert long - short == 12 * 3 * sum(costs) / (1 + max(map(max, holders)))


def test_a_stage_that_runs_ahead_keeps_that_many_more_as_do_those_before_it():
    processes, _ = chain("1f1b", 4, 16, ahead=(2, 0, 3, 0))
    assert [in_flight(steps, s) for s, steps in enumerate(processes)] == [4 + 5, 3 + 3, 2 + 3, 1]


@pytest.mark.parametrize("order", [(1, 2, 0), (0, 1, 2), (1, 0, 2)])
def test_running_ahead_by_a_round_trip_leaves_no_wait_between_filling_and_draining(order):
    def twelve_more(ahead):
        holders, needs = [(process,) for process in order], [[], [0], [1]]
        orders = (schedule("1f1b", holders, needs, m, ahead=[ahead] * 3) for m in (36, 48))
        short, long = (makespan(each, needs, latency=3) for each in orders)
        return long - short

    assert twelve_more(2) == 12 * 3 < twelve_more(1) < twelve_more(0)
