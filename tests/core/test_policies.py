"""What every strategy promises, whatever goes wrong. A new strategy is one more row."""

from collections import Counter

import pytest
from core.checks import chances, check_run_state, check_whole_batches, dropped, random_deaths
from core.harness import run

from paceline.coordinator.messages import FLUSH
from paceline.coordinator.tally import ENDED, LOST, NON_FINITE, OVERFLOW, SKIPPED, TOO_STALE
from paceline.strategies import STRATEGIES, as_strategy
from paceline.strategies.smooth_switch import SmoothSwitch

SPLIT = {
    "sync, server": {"strategy": "sync:via=server", "clip": True},
    "sync, one host": {"strategy": "sync"},
    "sync, one host, not flat": {"strategy": "sync", "flat": False},
    "sync, two hosts": {"strategy": "sync", "hosts": "abab"},
    "sync, four hosts, no overlap": {"strategy": "sync:overlap=false", "hosts": "abcd"},
    "auto": {"strategy": "auto"},
    "delayed": {"strategy": "delayed", "hosts": "abab"},
    "streaming-diloco": {"strategy": "streaming-diloco", "hosts": "abcd"},
}
UNSPLIT = {
    "unsplit, server": {"strategy": "sync:split=false,via=server"},
    "unsplit, three hosts": {"strategy": "sync:split=false", "hosts": "aabc"},
}
RELAXED = {
    "async": {"strategy": "async", "servers": 3, "clip": True},
    "smooth-switch": {"strategy": "smooth-switch:step=2", "clip": True},
    "smooth-switch, no wait": {"strategy": "smooth-switch:step=2,wait=false,buffer=mean"},
    "smooth-switch, linear": {
        "strategy": "smooth-switch:step=3,schedule=linear,count=updates,cap=3",
        "servers": 1,
    },
    "smooth-switch, function": {"strategy": SmoothSwitch(schedule=lambda t: 9)},
}
RELAXED |= {
    "adaptive": {"strategy": "adaptive", "peeks": True},
    "ssp": {"strategy": "ssp:bound=1", "servers": 1},
    "softsync": {"strategy": "softsync:n=2,look_ahead=true", "peeks": True},
    "dc-asgd": {"strategy": "dc-asgd:adaptive=true", "servers": 1},
    "downpour": {"strategy": "downpour:fetch=3,push=2", "clip": True},
    "local-sgd": {"strategy": "local-sgd:steps=2"},
    "diloco, equal steps": {"strategy": "diloco:steps=2,balance=false", "servers": 1},
    "local-sgd, allreduce": {"strategy": "local-sgd:steps=2,via=allreduce", "hosts": "abac"},
    "easgd": {"strategy": "easgd:steps=2", "peeks": True},
    "easgd, sync": {"strategy": "easgd:mode=sync,steps=2", "servers": 1},
    "easgd, lock-free": {"strategy": "easgd:mode=lock-free,steps=3"},
    "gossip": {"strategy": "gossip"},
    "gossip, pull": {"strategy": "gossip:mode=pull,steps=2"},
    "hogwild": {"strategy": "hogwild"},
    "lbfgs": {"strategy": "lbfgs"},
}
DISCARDING = {
    "backup": {"strategy": "backup"},
    "async, bounded": {"strategy": "async:max_staleness=1", "servers": 1},
    "smooth-switch, bounded": {"strategy": "smooth-switch:step=4,max_staleness=0", "servers": 1},
    "ssp, bounded": {"strategy": "ssp:bound=0,max_staleness=1", "servers": 1},
    "downpour, bounded": {"strategy": "downpour:fetch=2,push=3,max_staleness=1", "servers": 1},
    "hogwild, bounded": {"strategy": "hogwild:max_staleness=1"},
}
ROWS = SPLIT | UNSPLIT | RELAXED | DISCARDING
SERVED = {
    name: row
    for name, row in ROWS.items()
    if as_strategy(row["strategy"])._exchanges()[0] == "server"
}
SEEDS = range(4)
SCALER = {
    "scale": 2.0**40,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 3,
    "_growth_tracker": 0,
}


def rows(table):
    return pytest.mark.parametrize("row", table.values(), ids=table)


def test_every_strategy_has_a_row():
    assert {as_strategy(row["strategy"]).name for row in ROWS.values()} == set(STRATEGIES)


@rows(ROWS)
def test_deaths_cost_no_sample(row):
    for seed in range(2 * len(SEEDS)):
        deaths = random_deaths(seed, latest=22)
        cluster = run(seed, **row, deaths=deaths, prefetch=seed % 2 * 2, epochs=2)
        assert cluster.died.keys() == deaths.keys(), seed
        check_run_state(cluster)
        assert len(cluster.recorded("epoch")) == 4 and not dropped(cluster)


@rows(SERVED)
def test_workers_that_join_take_part(row):
    for seed in SEEDS:
        joins, deaths = (1 + seed % 20, 2 + seed % 7), {seed % 6: ("any", 9 + seed % 11)}
        cluster = run(seed, **row, joins=joins, deaths=deaths, prefetch=seed % 3, epochs=2)
        check_run_state(cluster)
        assert sorted(event["worker"] for event in cluster.recorded("joined")) == [4, 5]
        idle = [worker for worker in cluster.survivors if not worker.grants]
        assert not dropped(cluster)
        assert len(idle) <= (2 if row in UNSPLIT.values() else 0)  # its rounds stay four wide


@rows(SERVED)
def test_a_worker_that_joins_brings_its_local_data(row):
    cluster = run(**row, workers=2, local=(6, 3, 5), joins=(2,))
    check_run_state(cluster)
    for event in cluster.recorded("epoch"):
        assert event["samples"] + event["dropped"].get(TOO_STALE, 0) == 4 * (6 + 3 + 5)


@rows(SPLIT)
def test_sync_is_one_worker_whatever_dies(row):
    alone = run(workers=1, lone=True)
    check_run_state(alone)
    check_whole_batches(alone)
    assert len(alone.log) == 14
    for seed in SEEDS:
        deaths = random_deaths(seed, latest=45)
        cluster = run(seed, **row, deaths=deaths, attends=seed % 2 == 0)
        assert cluster.died.keys() == deaths.keys(), seed
        assert cluster.log == alone.log
        assert cluster.recorded("epoch")[1]["metrics"] == alone.recorded("epoch")[1]["metrics"]


@rows(UNSPLIT)
def test_unsplit_sync_keeps_its_width_after_deaths(row):
    for seed in SEEDS:
        cluster = run(seed, **row, deaths=random_deaths(seed, latest=22))
        batches = [sorted({sample[1] for sample in update}) for update in cluster.log]
        assert cluster.died and batches == [[0, 1, 2, 3], [4, 5, 6]] * 2
        assert cluster.recorded("end")[0]["steps"] == 14


@rows(ROWS)
def test_skipped_samples_are_reported(row):
    cluster = run(**row, exit_status=chances(skip=0.3, half=0.3))
    check_run_state(cluster)
    assert dropped(cluster).keys() == {SKIPPED}


@rows(ROWS)
def test_a_passing_non_finite_gradient_is_redone_by_another_worker(row):
    for seed in SEEDS:
        seen = set()

        def exit_status(worker, piece, rng, seen=seen):
            if piece.span.batch % 3 == 0 and piece.samples[0] not in seen:
                seen.add(piece.samples[0])
                return "nan"

        cluster = run(seed, **row, exit_status=exit_status)
        check_run_state(cluster)
        assert cluster.recorded("non-finite") and not dropped(cluster)


@rows(ROWS)
def test_a_poisoned_sample_costs_its_batch_and_no_more(row):
    for seed in SEEDS:
        cluster = run(
            seed, **row, exit_status=lambda w, piece, _: (0, 2, 7) in piece.samples and "nan"
        )
        check_run_state(cluster)
        assert dropped(cluster) == {NON_FINITE: 16}
        assert not any(sample[:2] == (0, 2) for update in cluster.log for sample in update)


@rows(ROWS)
@pytest.mark.parametrize(("exit_status", "epochs"), [("break", 2), ("stop", 1)])
def test_leaving_the_loop_ends_the_epoch_for_all(row, exit_status, epochs):
    for seed in SEEDS:
        cluster = run(
            seed, **row, exit_status=lambda w, piece, _: (0, 4, 0) in piece.samples and exit_status
        )
        check_run_state(cluster)
        check_whole_batches(cluster)
        reasons = [list(event["dropped"]) for event in cluster.recorded("epoch")]
        assert reasons == [[ENDED], []][:epochs]


@rows(ROWS)
def test_breaks_among_deaths_commit_only_whole_batches(row):
    struck = 0
    for seed in range(2 * len(SEEDS)):
        exit_status = chances(**{"break": 0.25})
        cluster = run(seed, **row, exit_status=exit_status, deaths=random_deaths(seed), passes=4)
        struck += bool(cluster.died and cluster.fired["break"])
        check_run_state(cluster)
        check_whole_batches(cluster)
    assert struck > len(SEEDS)


@rows(ROWS)
def test_everything_at_once(row):
    reasons, deaths = Counter(), 0
    for seed in range(4 * len(SEEDS)):
        cluster = run(
            seed,
            **row,
            exit_status=chances(skip=0.05, half=0.05, nan=0.15, stop=0.005, **{"break": 0.02}),
            deaths=random_deaths(seed, latest=80),
            prefetch=seed % 3,
            epochs=1 + seed % 2,
            scaler=SCALER if seed % 5 == 0 else None,
            joins=(3, 11) if row in SERVED.values() and seed % 4 == 1 else (),
            edits=("model", "groups") if seed % 4 else ("keep",),
        )
        if cluster.failure is None:
            check_run_state(cluster)
        else:
            assert "every batch of epoch" in cluster.failure
        reasons += dropped(cluster)
        deaths += len(cluster.died)
    assert reasons.keys() == {SKIPPED, NON_FINITE, OVERFLOW, ENDED}
    assert deaths > len(SEEDS)


@rows(ROWS)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_local_data_of_unequal_lengths_is_all_used(row, prefetch):
    for seed in range(len(SEEDS) // 2):
        cluster = run(seed, **row, workers=3, local=(10, 7, 0), prefetch=prefetch)
        check_run_state(cluster)
        late = dropped(cluster)[TOO_STALE]
        assert not late or row in DISCARDING.values()
        assert sum(map(len, cluster.log)) + late == 2 * 68
        assert cluster.recorded("end")[0]["steps"] == 34 - late // 4


@rows(ROWS)
def test_local_data_of_the_survivors_is_all_used(row):
    for seed in SEEDS:
        deaths = {seed % 2: ("any", 8 + seed % 15)}
        cluster = run(seed, **row, workers=3, local=(10, 7, 0), deaths=deaths, prefetch=seed % 3)
        assert cluster.died.keys() == deaths.keys()
        check_run_state(cluster)
        used = Counter(sample[1][0] for update in cluster.log for sample in update)
        late = dropped(cluster)[TOO_STALE] if row in DISCARDING.values() else 0
        assert 0 <= 2 * 4 * (7, 10)[seed % 2] - used[1 - seed % 2] <= late
        assert dropped(cluster).keys() <= {LOST, TOO_STALE}


@rows(ROWS)
@pytest.mark.parametrize("sizes", [(), (1,), (3, 3, 1)], ids=str)
def test_fewer_samples_than_workers(row, sizes):
    cluster = run(**row, sizes=sizes, prefetch=1)
    check_run_state(cluster)
    assert sum(map(len, cluster.log)) == 2 * sum(sizes)


@rows(SPLIT | UNSPLIT | RELAXED)
def test_what_a_worker_is_told_to_prefetch_is_what_it_gets(row):
    cluster = run(**row, sizes=(16,) * 24, passes=1, prefetch=2, pace=lambda *_: 1, latency=0)
    for worker in cluster.workers:
        grants = [grant for grant in worker.grants if grant.span != FLUSH]
        spans = [grant.span for grant in grants]
        assert [grant.ahead for grant in grants[:3]] == [spans[1:3], spans[2:4], spans[3:5]]


@rows(ROWS)
def test_a_seed_replays_exactly(row):
    scenario = dict(row, exit_status=chances(skip=0.1, half=0.1), deaths={2: ("computing", 1)})
    first, again, other = run(1, **scenario), run(1, **scenario), run(2, **scenario)
    assert (first.decisions, first.events) == (again.decisions, again.events)
    assert first.decisions != other.decisions


@pytest.mark.parametrize("strategy", ["sync", "sync:split=false", "async", "smooth-switch:step=1"])
def test_a_lone_worker_keeps_the_same_run_state(strategy):
    for seed in range(5):
        exit_status = chances(skip=0.1, half=0.1, nan=0.1, **{"break": 0.03})
        cluster = run(seed, strategy=strategy, workers=1, lone=True, exit_status=exit_status)
        check_run_state(cluster)
        assert all(len({sample[:2] for sample in update}) == 1 for update in cluster.log)


def test_every_shard_gets_the_sum_of_all_norms():
    cluster = run(strategy="async", servers=3, clip=True)
    assert [shard.norms for shard in cluster.shards] == [[*range(1, 15)]] * 3  # each is checked


@rows(SERVED)
@pytest.mark.parametrize("local", [None, tuple(w % 6 for w in range(48))], ids=["shared", "local"])
def test_the_policy_is_asked_about_few_workers_for_each_contribution(row, local, monkeypatch):
    calls = Counter()
    policy = type(run(**row, sizes=(), passes=0).strategy._policy())
    offer = policy.offer

    def counted(self, *arguments):
        calls["offer"] += 1
        return offer(self, *arguments)

    monkeypatch.setattr(policy, "offer", counted)
    cluster = run(**row | {"servers": 1}, workers=48, sizes=(4,) * 60, passes=1, local=local)
    assert cluster.failure is None
    assert calls["offer"] < 4 * sum(len(worker.grants) for worker in cluster.workers)
