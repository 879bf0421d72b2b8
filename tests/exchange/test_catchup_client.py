"""A joiner's dealings with its catch-up source, without a run around them."""

import os
import socket
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest
from exchange.meshes import PROMPTLY, connect, meshes

from paceline.comm.catchup import replay as replays
from paceline.comm.catchup.arrival import Arrival
from paceline.comm.catchup.client import CatchupClient
from paceline.comm.catchup.source import SLICE, CatchupSource
from paceline.coordinator.catchup import Catchup, ServeCatchup
from paceline.net.link import Link
from paceline.net.secret import new_secret
from paceline.state.stored import read_into

STATE = [b"", os.urandom(2 * SLICE), os.urandom(2 * SLICE + 1), b"last"]


def catch_up(monkeypatch, timeout, life=0, load=lambda group: None):
    """The source is in a group of two. Returns what the joiner has loaded, and its trouble."""
    monkeypatch.setattr(replays, "copy_state", lambda context, fixed: STATE)
    secret, loaded = new_secret(), []

    def load_and_stop(state):
        loaded.append([bytearray(len(each)) for each in state])
        for each, room in zip(state, loaded[-1], strict=True):
            read_into([each], memoryview(room))
        load(group)
        raise ValueError("enough")

    with ExitStack() as stack:
        members = stack.enter_context(meshes(2, secret))
        group = connect(members)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        own, other = (stack.enter_context(closing(Link(end))) for end in ends)
        context = Mock(**{"replica.layout.size": 0})
        source = CatchupSource(context, link := Mock(), lambda: members[0], timeout)
        stack.callback(source.leave)
        source.serve(ServeCatchup(1, 0, ""))
        other.send(Catchup(1, life, link.send.call_args.args[0].endpoint))
        request = CatchupClient(Mock(load=load_and_stop), own, secret, timeout).catch_up(
            "", Arrival()
        )
        assert_gathers(group)
    return loaded, request.trouble


def assert_gathers(group):
    gathered = [each.all_gather(bytes([each.position])) for each in group]
    assert [b"".join(each.result(PROMPTLY)) for each in gathered] == [b"\0\1"] * 2


@pytest.mark.parametrize("timeout", [PROMPTLY, 1000 * 3600.0])  # too long for one poll
def test_the_state_arrives_whole_and_the_group_works_during_and_after(monkeypatch, timeout):
    loaded, trouble = catch_up(monkeypatch, timeout, load=assert_gathers)
    assert loaded == [STATE] and "enough" in trouble


def test_another_life_of_the_joiner_gets_nothing(monkeypatch):
    loaded, trouble = catch_up(monkeypatch, PROMPTLY, life=1)
    assert not loaded and "was lost" in trouble
