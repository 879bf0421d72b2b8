"""A joiner's dealings with its catch-up source, without a run around them."""

import socket
from contextlib import closing
from unittest.mock import Mock

from paceline.coordinator.catchup import Catchup
from paceline.net.link import Link
from paceline.net.secret import new_secret
from paceline.recovery.catchup.client import CatchupClient
from paceline.recovery.catchup.source import Course


def test_the_state_arrives_under_a_timeout_that_is_too_long_for_one_poll():
    secret, timeout = new_secret(), 1000 * 3600.0
    course = Course(1, [b"state"], 0.0, "127.0.0.1", secret, timeout)
    replay = Mock(load=Mock(side_effect=ValueError("enough")))
    own, other = map(Link, socket.socketpair())
    with closing(own), closing(other):
        other.send(Catchup(1, 0, course.endpoint))
        join_request = CatchupClient(replay, own, secret, timeout).catch_up("")
    course.thread.join()
    replay.load.assert_called_once_with([b"state"])
    assert "enough" in join_request.trouble
