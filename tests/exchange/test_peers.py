"""One worker's calls on another, when either is not as it should be."""

import socket
import threading
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch

from paceline.comm.gossip.peers import Ask, GossipPeers, blank
from paceline.coordinator.messages import Gone, Heartbeat
from paceline.net.addresses import listen
from paceline.net.link import Link
from paceline.net.secret import new_secret
from paceline.optim.mixing import Mixing
from paceline.state.layout import Layout

SIZE = 300_000  # which makes three slices
LAYOUT = Layout([("w", torch.zeros(SIZE), 0)])
SECRET = new_secret()


@pytest.fixture
def links():
    """The caller's end, and the coordinator's."""
    ends = [*map(Link, socket.socketpair())]
    yield ends
    for end in ends:
        end.close()


def worker(link, secret=SECRET, timeout=60.0):
    return closing(GossipPeers(LAYOUT, Mixing(1), link, "127.0.0.1", secret, timeout))


def pair(link, endpoint, secret=SECRET, timeout=60.0, passes=0, life=0):
    sent = blank(LAYOUT)
    sent.tensors[0].fill_(2.0)
    with worker(link, secret, timeout) as caller:
        caller.meet({1: endpoint}, {1: 0})
        return caller.call(1, Ask("pair", 0, passes, life), sent)


@pytest.mark.parametrize("fault", [None, "dropped", "an earlier pass", "another secret"])
def test_only_a_live_worker_of_this_pass_can_move_a_model(links, fault):
    with worker(None) as called:
        called.model.tensors[0].fill_(4.0)
        called.lost = {(0, 0)} if fault == "dropped" else set()
        called.passes = int(fault == "an earlier pass")
        secret = new_secret() if fault == "another secret" else SECRET
        answer = pair(links[0], called.endpoint, secret)
    assert (answer is None) == bool(fault)
    assert called.model.tensors[0].tolist() == [4.0 if fault else 3.0] * SIZE


@pytest.mark.parametrize("dropped", [True, False])
def test_a_silent_peer_is_waited_for_until_it_is_dropped_or_is_reported(links, dropped):
    if dropped:
        links[1].send(Gone(1, ""))
    with listen() as frozen:
        assert pair(links[0], frozen.getsockname(), timeout=60.0 if dropped else 0.01) is None
    report = links[1].receive()
    assert report.address == 1 and ("no answer" in report.reason) != dropped


def test_a_peer_may_be_the_first_to_hear_which_pass_it_is(links):
    with worker(None) as joiner:
        assert pair(links[0], joiner.endpoint, passes=5)


def test_a_rank_may_pair_again_before_its_peer_has_heard_that_it_is_back(links):
    with worker(None) as called:
        called.lost = {(0, 0)}
        assert pair(links[0], called.endpoint, life=1)


def test_a_rank_that_comes_back_is_called_anew(links):
    with worker(links[0]) as caller:
        for life in range(2):
            with worker(None) as called:
                called.model.tensors[0].fill_(life)
                caller.meet({1: called.endpoint}, {1: life})
                assert caller.call(1, Ask("model", 0, 0)).tensors[0].tolist() == [life] * SIZE


def test_an_error_in_answering_ends_the_call_at_once_and_is_logged(links, monkeypatch, caplog):
    monkeypatch.setattr(GossipPeers, "snapshot", Mock(side_effect=MemoryError))
    with worker(links[0]) as caller, worker(None) as called:
        caller.meet({1: called.endpoint}, {1: 0})
        assert caller.call(1, Ask("model", 0, 0)) is None
    assert "broke" in links[1].receive().reason and "MemoryError" in caplog.text


def test_a_talkative_coordinator_does_not_prolong_the_wait_for_a_silent_peer(links):
    def talk():
        for _ in range(1000):
            if done.wait(0.005):
                return
            links[1].send(Heartbeat())

    done, talker = threading.Event(), threading.Thread(target=talk)
    talker.start()
    with listen() as frozen:
        assert pair(links[0], frozen.getsockname(), timeout=0.2) is None
    assert talker.is_alive()
    done.set()
    talker.join()
