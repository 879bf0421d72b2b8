"""Replicated shards: whenever a server dies, the others agree, and each sample counts once."""

import random
from collections import Counter

import pytest
from core.checks import check_run_state, dropped, random_deaths
from core.replicated import Replicated
from core.script import Script
from core.tensors import WIDTH
from core.test_policies import SERVED, rows

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.pauses import Paused
from paceline.coordinator.server_set import ServerSet

SEEDS = range(6)


def disturbed(seed, row):
    """Two or three replicas. Most seeds have servers started again, and some have workers die."""
    rng = random.Random(seed)
    count = row.get("servers", 2) * (3 if seed % 5 == 4 else 2)
    lifetimes = {
        (m.server_address(index), life): rng.randint(1, rng.choice([6, 60, 120]))
        for index in range(count)
        for life in range(3)
    }
    lifetimes[-1, 0] = 1 + seed * 7 % 40
    places = rng.choices("ab", k=count)
    deaths = random_deaths(seed) if seed % 3 == 2 else {}
    scenario = row | {"deaths": deaths, "passes": 3, "edits": ("groups", "model")}
    return Replicated(seed, places, lifetimes, restarts=seed % 4 != 3, **scenario).run()


def check(cluster):
    check_run_state(cluster)
    shards = cluster.scenario.servers
    assert cluster.fallen and not dropped(cluster)
    assert {server.shard for server in cluster.shards} == set(range(shards))
    for server in cluster.shards if cluster.scenario.clip else ():  # each checks what it gets
        first = (
            server.norms[0] if server.nth and server.norms else len(cluster.log) * server.nth + 1
        )
        assert server.norms == [*range(first, len(cluster.log) + 1)]
    sent = {c["sent"] for update in cluster.recorded("update") for c in update["contributions"]}
    assert {size // (8 * WIDTH) for size in sent} <= {0, shards}  # a tensor for each shard


@rows(SERVED)
def test_deaths_of_servers_cost_no_sample(row):
    replaced = 0
    for seed in SEEDS:
        check(cluster := disturbed(seed, row))
        replaced += len(cluster.recorded("server-joined"))
    assert replaced


def test_sync_commits_the_same_whenever_servers_die():
    row, positions = SERVED["sync, server"], Counter()
    undisturbed = Replicated(0, "abab", {}, False, **row, passes=3).run()
    for seed in range(80):
        check(cluster := disturbed(seed, row))
        assert cluster.log == undisturbed.log
        positions.update(cluster.fallen)
    sending = ("Hello", "Arrive", "Contribution", "Norm", "Pull", "Paused", "Inherited")
    getting = ("Welcome", "Update", "Norm", "Release", "Parts", "Pause", "Inherit")
    assert positions.keys() >= {f"sending {name}" for name in sending}
    assert positions.keys() >= {f"got {name}" for name in getting}


@pytest.mark.parametrize(
    ("shards", "places", "apart"),
    [(2, "aabb", 2), (2, "abab", 2), (2, "abbb", 1), (3, "abacab", 3), (2, "aaaabb", 2)],
)
def test_the_replicas_of_a_shard_are_on_different_hosts(shards, places, apart):
    server_set = ServerSet(shards, len(places) // shards, Outbox())
    hosts = dict(zip(server_set.live, places, strict=True))
    for address, host in hosts.items():
        server_set.expect(address, m.Hello(address, {}, None, m.Site(host)), {})
    server_set.server_info()
    server_infos = server_set.server_infos.values()
    held = [[hosts[s.address] for s in server_infos if s.shard == shard] for shard in range(shards)]
    assert {len(each) for each in held} == {server_set.replicas}
    assert sum(len(set(each)) > 1 for each in held) == apart


def pair():
    script = Script()
    script.coordinator, script.servers = Coordinator(2, 1, timeout=10, replicas=2), [-1, -2]
    return script.join().begin()


def test_a_contribution_waits_for_a_frozen_replica_until_it_is_dropped():
    script = pair()
    script.say(-2, m.Contribution(0, 16, 16.0, 1.0, [0], {}))
    script.wait(10, beating=[0, 1, -2])
    assert not script.got(-2, m.Update)
    script.wait(1, beating=[0, 1, -2])
    assert len(script.got(-2, m.Update)) == 1 and not script.got(-1, m.Update)
    assert [
        [server_info.address for server_info in each.servers]
        for each in script.got(1, m.ServerList)
    ] == [[-2]]
    assert script.remarks[-1] == "server 0 is lost (silent for 10 s); shard 0 has 1 of 2 replicas"

    script.say(-1, m.Contribution(1, 16, 16.0, 1.0, [0], {}))  # it wakes
    script.say(-1, m.Gone(0, "its connection closed"))
    assert script.live == [0, 1] and len(script.got(-2, m.Update)) == 1
    script.kill(-2)
    assert script.failure == "server 1 was lost (killed), and its shard with it."


def test_a_worker_that_cannot_reach_a_server_costs_a_replica_but_never_the_last():
    script = pair()
    script.say(0, m.Gone(-1, "cut off"))
    script.say(1, m.Gone(-2, "cut off"))
    assert script.coordinator.server_set.live == [-2] and script.live == [0]


def test_an_exception_fails_the_run_only_on_the_last_replica():
    script = pair()
    script.say(-2, m.Raised("MemoryError", False, None))
    assert script.coordinator.outcome is None
    script.say(-1, m.Raised("MemoryError", False, None))
    assert script.failure == "server 0 raised MemoryError"


def test_a_newcomer_with_another_model_is_turned_away():
    script = pair()
    script.kill(-1)
    script.say(-1, m.Hello(-1, {"the model": "other"}, script.settings, m.Site("a"), life=1))
    assert script.remarks[-1].startswith("server 0 could not join: the run and server 0 differ")
    assert -1 not in script.coordinator.server_set and script.coordinator.outcome is None


def paused(digests, replicas=2):
    """A pause for server 0's next life. `digests` are those of the other servers."""
    script = Script()
    script.coordinator = Coordinator(2, 1, timeout=10, replicas=replicas)
    script.servers = [*map(m.server_address, range(replicas))]
    script.join().begin([16] * 8).kill(-1)
    script.say(-1, m.Hello(-1, {}, script.settings, m.Site("a"), life=1))
    for worker in (0, 1) * 4:
        if not any(
            each.worker == worker and each.grant.pause for each in script.got(-2, m.Release)
        ):
            for server in digests:
                script.say(server, m.Contribution(worker, 16, 16.0, 1.0, [0], {}))
    for worker in (0, 1):
        script.say(worker, Paused())
    for server, digest in digests.items():
        script.say(server, Paused(digest))
    assert script.got(-2, m.Copy)
    return script


@pytest.mark.parametrize("order", [(-2, -3), (-3, -2)])
@pytest.mark.parametrize(
    ("junior", "live"), [((4, "a"), [-2, -3]), ((4, "b"), [-2]), ((3, "b"), [-2, -3])]
)
def test_a_junior_with_other_weights_at_the_same_version_is_dropped(order, junior, live):
    script = paused({server: (4, "a") if server == -2 else junior for server in order}, replicas=3)
    assert script.coordinator.server_set.live == live
    assert ("differ from server 1's" in script.remarks[-1]) == (live == [-2])


def test_a_replacement_hears_of_the_workers_that_were_lost_since_its_copy():
    script = paused({-2: None})
    script.kill(1)
    script.say(-2, m.Copied([]))
    script.say(-1, m.Inherited())
    assert script.got(-1, m.Gone) == script.got(-2, m.Gone) == [m.Gone(1, "")]


def test_a_joiner_that_cannot_reach_a_live_replica_is_turned_away():
    script = pair()
    script.say(2, m.Hello(2, {}, script.settings, m.Site("a")))
    script.say(2, m.Gone(-2, "cut off", 0))
    script.wait(1, ())
    assert script.got(2, m.Dismiss) and script.coordinator.server_set.live == [-1, -2]
    assert script.remarks[-1] == "worker 2 could not join: it cannot reach server 1 (cut off)"

    # Its word may come before that of the replica's death.
    script.say(3, m.Hello(3, {}, script.settings, m.Site("a")))
    script.say(3, m.Gone(-2, "cut off", 0))
    script.kill(-2)
    script.wait(1, ())
    assert not script.got(3, m.Dismiss)
