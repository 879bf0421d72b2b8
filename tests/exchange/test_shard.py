"""A shard's dealings with workers, in orders that live processes reach only by chance."""

from unittest.mock import Mock

import pytest
import torch
from exchange.contexts import context_for

from paceline.comm.server.shard import Shard
from paceline.coordinator import messages as m
from paceline.errors import ProtocolError
from paceline.net.messages import Again, Attach, Pull, Push


class Bench:
    """One weight, which starts at 0 and falls by 1 with each update."""

    def __init__(self):
        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.zero_()
        self.hub, self.sent, self.told = Mock(send=self._send), [], []
        self.shard = Shard(context_for(model, "async"), self.hub, self.told.append)
        self.shard.hold(0, 1)

    def attach(self, worker, **options):
        connection = Mock(received=0, queued=0)
        self.shard.from_worker(connection, Attach(worker, None, **options))
        return connection

    def log(self, *messages):
        for message in messages:
            self.shard.from_coordinator(message)
        self.shard.work()

    def update(self, connection, worker, version):
        push = Push([0], m.Contribution(worker, 1, 1.0, 1.0, [0], {}))
        connection.destination(push)[0][:] = torch.ones(1).numpy().tobytes()
        self.shard.from_worker(connection, push)
        self.log(m.Update(version, [m.Term(worker, 1.0, 1.0)], 1.0, 1))

    def pulls(self, connection):
        """The weights in each reply, or None for one that was withheld."""
        return [weights for to, weights in self.sent if to is connection]

    def _send(self, connection, message, payload=()):
        if isinstance(message, Pull):
            weights = [view.cast("f")[0] for view in payload]
            self.sent.append((connection, None if message.withheld else weights))


def release(worker, version, life=0):
    return m.Release(worker, m.Grant(m.Span(0, 0, 1), version, version, {}), life=life)


def test_a_standby_repeats_a_reply_as_it_was_and_then_sends_the_weights():
    bench = Bench()
    waiting, other = (bench.attach(worker, standby=True) for worker in range(2))
    bench.update(other, 1, version=1)
    bench.log(release(0, 1))
    bench.update(other, 1, version=2)
    bench.shard.from_worker(waiting, Again())
    bench.log(release(0, 2))
    assert bench.pulls(waiting) == [None, [-1.0], [-2.0]]


def test_a_joiner_outlives_news_of_its_earlier_life_and_gets_every_tensor():
    bench = Bench()
    bench.attach(0)
    joiner = bench.attach(0, life=2, fresh=True)
    woken = bench.attach(0, life=1, fresh=True)
    bench.log(release(0, 0), m.Peek(0), m.Gone(0, ""), release(0, 0, life=2))
    assert bench.pulls(joiner) == [[0.0]]
    bench.hub.drop.assert_called_with(woken)


def test_a_replacement_waits_for_a_worker_to_attach_unless_that_is_lost():
    bench = Bench()
    bench.log(release(0, 0), release(1, 0))
    second = bench.attach(1, standby=True)
    bench.log()
    assert bench.pulls(second) == []
    bench.log(m.Gone(0, ""))
    assert bench.pulls(second) == [None]


def test_a_worker_that_speaks_out_of_turn_is_reported_and_a_stranger_is_not():
    bench = Bench()
    bench.shard.from_worker(Mock(), Again())
    bench.shard.from_worker(bench.attach(3, life=1), Again())
    assert bench.told == [m.Gone(3, "it sent a server Again out of turn", 1)]


def test_an_unknown_entry_of_the_log_is_an_error():
    with pytest.raises(ProtocolError, match="the message Rest has come at a point"):
        Bench().log(m.Rest(0, False))
