"""Seats against a scheduler that takes any node that it may, and the coordinator's own dealing."""

import random
from types import SimpleNamespace

import pytest

from paceline.core.fleet import Fleet
from paceline.core.outbox import Outbox
from paceline.launcher.ray.seats import Seats


def allows(selector, node):
    if selector is None:
        return True
    operator, _, nodes = selector.removesuffix(")").partition("(")
    return (node in nodes.split(",")) == (operator == "in")


def schedule(seats, free, chance):
    while True:
        wanted = seats.wanted().items()
        choices = [
            (s, n) for s, selector in wanted for n in free if free[n] and allows(selector, n)
        ]
        if not choices:
            return
        seat, node = chance.choice(choices)
        seats.fill(seat, node)
        free[node] -= 1


def lose(seats, free, node):
    del free[node]
    for seat in seats.servers + seats.workers:
        if seat.node == node:
            seats.empty(seat)


@pytest.mark.parametrize(("shards", "replicas"), [(1, 2), (2, 2), (3, 2), (2, 3)])
def test_no_node_gets_a_shard_twice(shards, replicas):
    for chance in map(random.Random, range(50)):
        seats, free = Seats(100, shards, replicas), dict.fromkeys("abcd", 4)
        schedule(seats, free, chance)
        fleet = Fleet(shards, replicas, Outbox())
        nodes = dict(zip(fleet.live, (seat.node for seat in seats.servers), strict=True))
        fleet._host = nodes.get
        fleet._seat = lambda address, shard: SimpleNamespace(shard=shard)
        fleet.seat()
        assert all(nodes.values())
        assert len({(nodes[a], seat.shard) for a, seat in fleet.seats.items()}) == len(nodes)

        lose(seats, free, chance.choice(seats.servers).node)
        lost = [seat for seat in seats.servers if not seat.node]
        survivors = {seat.node for seat in seats.servers}
        free = dict.fromkeys(free, 2) | {"new": 3}
        schedule(seats, free, chance)
        assert not survivors & {seat.node for seat in lost}


def test_a_server_that_waits_holds_back_only_the_room_that_it_could_use():
    seats, free, chance = Seats(3, 1, 2), {"a": 2, "b": 2}, random.Random(0)
    schedule(seats, free, chance)
    lose(seats, free, "b")
    free["a"] += 1
    schedule(seats, free, chance)
    assert [seat.node for seat in seats.workers].count("a") == 2
    free["c"] = 1
    schedule(seats, free, chance)
    assert sorted(seat.node for seat in seats.servers) == ["a", "c"]


@pytest.mark.parametrize(
    ("shards", "replicas", "workers", "least", "victim"),
    [
        (2, 1, "aca", 2, 2),  # the newest
        (2, 1, "aca", 3, None),  # the run would wait for a worker instead
        (1, 2, "acca", 1, 2),  # not beside the other replica
        (1, 2, "aaa", 1, None),
        (1, 2, "caa", 1, None),  # the run goes on, and may have no other worker yet
    ],
)
def test_whose_room_a_lost_server_gets(shards, replicas, workers, least, victim):
    seats = Seats(len(workers), shards, replicas)
    for seat, node in zip(seats.servers + seats.workers, "ab" + workers, strict=True):
        seats.fill(seat, node)
    seats.empty(lost := seats.servers[1])
    assert seats.victim(lost, least) is (None if victim is None else seats.workers[victim])
