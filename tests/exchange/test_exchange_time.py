"""The model of an exchange against the real communicator, on links that run in virtual time."""

import heapq
import itertools
from collections import defaultdict
from concurrent.futures import Future

import pytest
import torch

from paceline.comm.communicator import Communicator
from paceline.coordinator.exchange_time import Wire, sum_time
from paceline.net.peer_state import Peer, Pending


class Links:
    """Each member sends one message at a time, which then takes the latency to arrive."""

    def __init__(self, wire):
        self.wire, self.now = wire, 0.0
        self.free_at, self.messages = defaultdict(float), defaultdict(Pending)
        self._agenda, self._order = [], itertools.count()

    def settle_at(self, time, pending, value=None):
        heapq.heappush(self._agenda, (time, next(self._order), pending, value))
        return pending

    def play(self):
        while self._agenda:
            self.now, _, pending, pending.value = heapq.heappop(self._agenda)
            pending.done = True
            if pending.resume:
                pending.resume()


class VirtualMesh:
    def __init__(self, links, member):
        self._links, self._member = links, member

    def run(self, work):
        future = Future()

        def resume():
            try:
                work.send(None).resume = resume
            except StopIteration as end:
                future.set_result(end.value)

        resume()
        return future

    def send(self, peer, key, views):
        links, member = self._links, self._member
        start = max(links.now, links.free_at[member])
        links.free_at[member] = gone = start + sum(map(len, views)) / links.wire.bandwidth
        copies = [memoryview(bytearray(view)) for view in views]
        message = links.messages[member, peer.endpoint, key]
        links.settle_at(gone + links.wire.latency, message, copies)
        return links.settle_at(gone, Pending())

    def receive(self, peer, key):
        return self._links.messages[peer.endpoint, self._member, key]


def summed(size, members, wire, algorithm, buckets=1):
    """The seconds that it takes, and the most bytes that any member sends."""
    links, group, futures = Links(wire), [], []
    flats = [torch.ones(size // 4) for _ in range(members)]
    for member, flat in enumerate(flats):
        peers = [None if other == member else Peer(other, 1) for other in range(members)]
        group.append(communicator := Communicator(VirtualMesh(links, member), peers, 1))
        chosen = algorithm or communicator.algorithm_for(size, wire.crossing_bytes)
        futures += [communicator.all_reduce(part, chosen) for part in flat.chunk(buckets)]
    links.play()
    assert all(future.done() for future in futures)
    assert all(flat.eq(members).all() for flat in flats)
    return links.now, max(each.sent for each in group)


WIRES = [Wire(2.5e6, 0.0005), Wire(12.5e6, 0.04), Wire(125e6, 0.1)]


@pytest.mark.parametrize("wire", WIRES, ids=str)
@pytest.mark.parametrize("members", [2, 3, 4, 8])
@pytest.mark.parametrize(("size", "buckets"), [(38_400, 1), (2_400_000, 8)])
def test_a_sum_takes_as_long_as_predicted(size, buckets, members, wire):
    predicted = sum_time(size, members, wire)
    expected = summed(size, members, wire, None, buckets)
    assert (predicted.seconds, predicted.sent) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("members", [2, 4, 8])
@pytest.mark.parametrize("algorithm", ["ring", "halving-doubling", "butterfly", "binary-blocks"])
def test_so_does_one_by_an_algorithm_that_the_user_has_chosen(algorithm, members):
    predicted = sum_time(38_400, members, WIRES[1], algorithm)
    expected = summed(38_400, members, WIRES[1], algorithm)
    assert (predicted.seconds, predicted.sent) == pytest.approx(expected)
