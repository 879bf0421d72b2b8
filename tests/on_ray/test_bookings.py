"""Bookings against a scheduler that takes any node it may, and the coordinator's own dealing."""

import random
from types import SimpleNamespace

import pytest

from paceline.coordinator.outbox import Outbox
from paceline.coordinator.server_set import ServerSet
from paceline.launcher.ray.bookings import Bookings


def allows(selector, node):
    if selector is None:
        return True
    operator, _, nodes = selector.removesuffix(")").partition("(")
    return (node in nodes.split(",")) == (operator == "in")


def schedule(bookings, free, chance):
    while True:
        wanted = bookings.wanted().items()
        choices = [
            (s, n) for s, selector in wanted for n in free if free[n] and allows(selector, n)
        ]
        if not choices:
            return
        booking, node = chance.choice(choices)
        bookings.fill(booking, node)
        free[node] -= 1


def lose(bookings, free, node):
    del free[node]
    for booking in bookings.servers + bookings.workers:
        if booking.node == node:
            bookings.empty(booking)


@pytest.mark.parametrize(("shards", "replicas"), [(1, 2), (2, 2), (3, 2), (2, 3)])
def test_no_node_gets_a_shard_twice(shards, replicas):
    for chance in map(random.Random, range(50)):
        bookings, free = Bookings(100, shards, replicas), dict.fromkeys("abcd", 4)
        schedule(bookings, free, chance)
        server_set = ServerSet(shards, replicas, Outbox())
        nodes = dict(zip(server_set.live, (each.node for each in bookings.servers), strict=True))
        server_set._host = nodes.get
        server_set._server_info = lambda address, shard: SimpleNamespace(shard=shard)
        server_set.server_info()
        assert all(nodes.values())
        assert len(
            {(nodes[a], server_info.shard) for a, server_info in server_set.server_infos.items()}
        ) == len(nodes)

        lose(bookings, free, chance.choice(bookings.servers).node)
        lost = [booking for booking in bookings.servers if not booking.node]
        survivors = {booking.node for booking in bookings.servers}
        free = dict.fromkeys(free, 2) | {"new": 3}
        schedule(bookings, free, chance)
        assert not survivors & {booking.node for booking in lost}


def test_a_server_that_waits_holds_back_only_the_room_that_it_could_use():
    bookings, free, chance = Bookings(3, 1, 2), {"a": 2, "b": 2}, random.Random(0)
    schedule(bookings, free, chance)
    lose(bookings, free, "b")
    free["a"] += 1
    schedule(bookings, free, chance)
    assert [booking.node for booking in bookings.workers].count("a") == 2
    free["c"] = 1
    schedule(bookings, free, chance)
    assert sorted(booking.node for booking in bookings.servers) == ["a", "c"]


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
    bookings = Bookings(len(workers), shards, replicas)
    for booking, node in zip(bookings.servers + bookings.workers, "ab" + workers, strict=True):
        bookings.fill(booking, node)
    bookings.empty(lost := bookings.servers[1])
    assert bookings.victim(lost, least) is (None if victim is None else bookings.workers[victim])
