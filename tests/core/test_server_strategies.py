"""Backup, SSP, softsync, Downpour and the largest staleness, against their definitions."""

from statistics import mean

import pytest
from core.checks import buffers, chances, check_run_state, dropped, one_pass, staleness
from core.harness import COORDINATOR, run

from paceline.coordinator import messages as m
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.routes.server import ServerRoute
from paceline.coordinator.server_set import ServerSet
from paceline.coordinator.tally import TOO_STALE
from paceline.coordinator.team import Team


def slow_worker_0(worker, piece, rng):
    return rng.uniform(0.9, 1.1) * (1 if worker else 5.5)


def discards(cluster):
    return cluster.recorded("discarded")


def test_backup_without_spares_is_synchronous():
    backup = one_pass("backup:spare=0", 42)
    assert backup.log == one_pass("sync:split=false", 42).log
    assert not discards(backup)


@pytest.mark.parametrize("spare", [1, 2, 9])
def test_backup_averages_the_first_fresh_gradients(spare):
    cluster = one_pass(f"backup:spare={spare}", 60, workers=5)
    check_run_state(cluster)
    assert {len(buffer) for buffer in buffers(cluster)[:-1]} == {max(1, 5 - spare)}
    for version, update in enumerate(cluster.log):
        assert {cluster.computed_on[sample] for sample in update} == {version}
    assert min(event["staleness"] for event in discards(cluster)) > 0


def test_backup_has_others_train_on_what_a_slow_worker_was_lent():
    cluster = one_pass("backup", 60, pace=slow_worker_0, latency=0)
    check_run_state(cluster)
    assert not dropped(cluster) and cluster.now < 30
    assert {event["worker"] for event in discards(cluster)} == {0}
    trained = {c["span"]: c["worker"] for buffer in buffers(cluster) for c in buffer}
    assert all(trained[grant.span] != 0 for grant in cluster.workers[0].grants)


def test_backup_says_so_when_it_leaves_out_a_slow_workers_local_data():
    cluster = run(strategy="backup", local=(2, 20, 20, 20), passes=1, pace=slow_worker_0)
    assert dropped(cluster) == {TOO_STALE: 8}
    assert any("8 samples were dropped" in event["text"] for event in cluster.recorded("remark"))


def leads(cluster):
    """Each lease's lead as it was granted, from nothing but what the coordinator heard and said."""
    scenario, found = cluster.scenario, {}
    clocks = dict.fromkeys(range(scenario.workers), 0)
    for _, receiver, message in cluster.decisions:
        match message:
            case m.Update(terms=[term]):
                clocks[term.worker] += 1
            case m.Contribution(worker, exhausted=True):
                clocks.pop(worker, None)
            case m.Gone(worker) if receiver == COORDINATOR:
                clocks.pop(worker, None)
            case m.Release(worker, grant) if grant.span:
                lowest = min(clocks.values())
                found[worker, grant.span] = clocks.setdefault(worker, lowest) - lowest
    return found


@pytest.mark.parametrize("bound", [0, 1, 3])
@pytest.mark.parametrize(
    "trouble",
    [
        {},
        {"deaths": {0: ("computing", 2)}, "prefetch": 2},
        {"exit_status": chances(nan=0.15, skip=0.1)},
        {"local": (2, 14, 9, 14), "prefetch": 1},
    ],
    ids=["none", "death", "bad pieces", "local data"],
)
def test_the_ssp_gate_holds_at_every_start_and_is_reported(bound, trouble):
    cluster = one_pass(f"ssp:bound={bound}", 40, pace=slow_worker_0, **trouble)
    check_run_state(cluster)
    found = leads(cluster)
    assert max(found.values()) == bound
    for update in cluster.recorded("update"):
        [contribution] = update["contributions"]
        assert update["lead"] == found[contribution["worker"], contribution["span"]]
    summary = cluster.recorded("remark")[-1]["text"]
    assert summary.startswith(f"the largest lead was {bound}, with a bound of {bound}")


@pytest.mark.parametrize(
    "leaving", [{"deaths": {0: ("computing", 2)}}, {"local": (1, 12, 12, 12)}], ids=["dead", "done"]
)
def test_a_worker_that_has_left_holds_nobody_back_under_ssp(leaving):
    cluster = one_pass("ssp:bound=1", 37, pace=slow_worker_0, latency=0, **leaving)
    assert len(cluster.log) == 37 and not dropped(cluster)
    assert cluster.recorded("epoch")[0]["time"] < 2 * 5.5 + 12


def test_a_worker_that_joins_ssp_starts_level_with_the_slowest():
    cluster = one_pass("ssp:bound=1", 40, pace=slow_worker_0, joins=(17,))
    assert max(leads(cluster).values()) == 1
    assert 0 < len(cluster.workers[4].grants) < len(cluster.workers[1].grants) - 1


def test_ssp_with_a_bound_that_is_never_met_is_async():
    assert one_pass("ssp:bound=40", 40).log == one_pass("async", 40).log


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_softsync_takes_n_over_n_gradients_and_divides_each_by_its_own_staleness(n):
    cluster = one_pass(f"softsync:n={n}", 240, workers=12)
    k = 12 // n
    assert {update["k"] for update in cluster.recorded("update")} == {k}
    mixed = 0
    for version, update in enumerate(cluster.log):
        ages = {sample: version - cluster.computed_on[sample] for sample in update}
        assert update == pytest.approx({s: 1 / (2 * k * max(1, age)) for s, age in ages.items()})
        mixed += len(set(update.values())) > 1
    assert mixed
    assert mean(staleness(cluster)) == pytest.approx(11 / k, rel=0.08)  # about n


def test_softsync_follows_the_live_workers():
    cluster = one_pass("softsync:n=2", 60, workers=6, deaths={1: ("computing", 2)}, joins=(40,))
    live, thresholds = 6, []
    for event in cluster.events:
        live += (event["event"] == "joined") - (event["event"] == "lost")
        if event["event"] == "update":
            assert event["k"] == live // 2
            thresholds.append(event["k"])
    assert thresholds[0] == thresholds[-1] == 3 and 2 in thresholds


@pytest.mark.parametrize("strategy", ["softsync:n=4,damp=false", "dc-asgd", "downpour"])
def test_strategies_that_order_their_updates_as_async_does(strategy):
    assert one_pass(strategy, 40).log == one_pass("async", 40).log


@pytest.mark.parametrize(("fetch", "push"), [(1, 3), (3, 1), (2, 5), (4, 4)])
def test_downpour_fetches_and_pushes_at_its_periods_in_each_pass(fetch, push):
    cluster = run(strategy=f"downpour:fetch={fetch},push={push}", sizes=(2,) * 31, workers=3)
    check_run_state(cluster)
    expected = []
    for worker in cluster.workers:
        for number in range(2):
            grants = [g for g in worker.grants if g.steps // 31 == number and g.span != m.FLUSH]
            turns = range(len(grants))
            assert [grant.fetch for grant in grants] == [turn % fetch == 0 for turn in turns]
            assert [grant.keep for grant in grants] == [(turn + 1) % push > 0 for turn in turns]
            batches = [(number, grant.span.batch) for grant in grants]
            expected += [batches[turn : turn + push] for turn in turns[::push]]
    assert sorted(sorted({s[:2] for s in update}) for update in cluster.log) == sorted(expected)


@pytest.mark.parametrize("death", [("computing", 3), ("flushing", 1), ("pushing", 4)], ids=str)
def test_what_a_dead_downpour_worker_kept_is_computed_again(death):
    cluster = run(strategy="downpour:push=9", workers=2, deaths={1: death}, pace=lambda *_: 1)
    check_run_state(cluster)
    assert cluster.died == {1: death[0]} and not dropped(cluster)


def test_a_downpour_worker_whose_gradients_were_too_stale_fetches_at_once():
    cluster = one_pass("downpour:fetch=50,max_staleness=2", 12, workers=1)
    fetches = [grant.fetch for grant in cluster.workers[0].grants]
    assert fetches == [turn % 4 == 0 for turn in range(15)]


@pytest.mark.parametrize("strategy", ["async:", "softsync:n=6,", "ssp:bound=9,", "hogwild:"])
@pytest.mark.parametrize("largest", [0, 3])
def test_exactly_the_gradients_above_the_largest_staleness_are_redone(strategy, largest):
    cluster = one_pass(f"{strategy}max_staleness={largest}", 40, workers=6)
    check_run_state(cluster)
    assert len(cluster.log) == 40 and max(staleness(cluster)) == largest
    assert min(event["staleness"] for event in discards(cluster)) == largest + 1
    assert len(discards(cluster)) == sum(len(worker.grants) for worker in cluster.workers) - 40
    assert (
        f"too late to be used: {len(discards(cluster))}" in cluster.recorded("remark")[-1]["text"]
    )


def test_a_largest_staleness_that_is_never_met_changes_nothing():
    assert one_pass("async:max_staleness=40", 40).log == one_pass("async", 40).log


def test_servers_are_told_how_far_to_look_ahead():
    cluster = one_pass("async:look_ahead=true", 60, workers=5, pace=lambda *_: 1, latency=0)
    lags = [said.lag for _, _, said in cluster.decisions if isinstance(said, m.Release)]
    assert lags[0] == 0 and lags[-1] == pytest.approx(4, abs=0.01)


def test_the_route_sums_what_each_shard_has_probed():
    server_set = ServerSet(3, 1, Outbox())
    for address in server_set.live:
        server_set.expect(address, m.Hello(address, {}, None, m.Site("")), {})
    server_set.server_info()
    route = ServerRoute(Team(1), Outbox(), server_set, lambda values: None)
    said = [m.Contribution(0, 1, 1.0, 1.0, [], {}, read=7.0, present=p) for p in (1.0, 2.0, 4.0)]
    *early, whole = [route.receive(-1 - shard, each) for shard, each in enumerate(said)]
    assert early == [None, None] and (whole.read, whole.present) == (7.0, 7.0)
