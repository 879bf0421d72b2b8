"""Scenarios and checks that the tests of several strategies use."""

import random
from collections import Counter

from core.harness import run

from paceline.coordinator.messages import Contribution


def one_pass(strategy, batches, **scenario):
    return run(strategy=strategy, sizes=(2,) * batches, passes=1, servers=1, **scenario)


def buffers(cluster):
    return [update["contributions"] for update in cluster.recorded("update")]


def staleness(cluster):
    return [contribution["staleness"] for buffer in buffers(cluster) for contribution in buffer]


def chances(**odds):
    def exit_status(worker, piece, rng):
        return rng.choices([*odds, None], [*odds.values(), 1 - sum(odds.values())])[0]

    return exit_status


def random_deaths(seed, latest=40):
    rng = random.Random(seed)
    return {w: ("any", rng.randint(1, latest)) for w in rng.sample(range(4), rng.randint(1, 3))}


def dropped(cluster):
    return sum((Counter(event["dropped"]) for event in cluster.recorded("epoch")), Counter())


def check_run_state(cluster):
    """The run finished, all saw one log, and the log agrees with the epochs' reports."""
    scenario, log = cluster.scenario, cluster.log
    assert cluster.failure is None
    assert all(replica.log == log for replica in cluster.shards + cluster.survivors)
    assert all(w.log == log[: len(w.log)] for w in cluster.workers if w.log)
    assert all(value > 0 for update in log for value in update.values())  # and so not NaN
    counts = Counter(sample for update in log for sample in update)
    assert set(counts.values()) <= {1}

    def epoch_of(number, batch, _):
        return number * scenario.epochs + (0 if scenario.local else batch // len(scenario.sizes))

    committed = Counter(epoch_of(*sample) for sample in counts)
    epochs = cluster.recorded("epoch")
    assert [event["epoch"] for event in epochs] == list(range(len(epochs)))
    assert sum(event["samples"] for event in epochs) == len(counts)
    for event in epochs:
        assert event["samples"] == committed[event["epoch"]]
        if not scenario.local:
            assert event["samples"] + sum(event["dropped"].values()) == sum(scenario.sizes)

    policy = cluster.strategy._policy()
    for version, update in enumerate(log):
        kept = Counter(sample[:2] for sample in update)
        for sample, coefficient in update.items():
            staleness = version - cluster.computed_on[sample]
            assert policy.max_staleness is None or staleness <= policy.max_staleness
            share = len(update) if policy.averaged else kept[sample[:2]]
            # With four workers, and no inner products to go by, adaptive's factor is 1.
            factor = policy.factor(Contribution(0, 1, 1.0, 1.0, [], {}), staleness)
            assert abs(coefficient - factor / share) < 1e-8
    for worker in cluster.survivors:
        assert worker.states.items() <= cluster.survivors[0].states.items()
        assert worker.dismissed.reason is None
    for shard in cluster.shards:
        assert shard.state.items() <= cluster.survivors[0].state.items()
    assert sum(worker.is_main for worker in cluster.survivors) == 1


def check_whole_batches(cluster):
    sizes = cluster.scenario.sizes
    for update in cluster.log:
        for (_, batch), count in Counter(sample[:2] for sample in update).items():
            assert count == sizes[batch % len(sizes)]
