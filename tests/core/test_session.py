"""What a worker does between passes with a message that it is not waiting for."""

from types import SimpleNamespace

import pytest

from paceline.coordinator import messages as m
from paceline.coordinator.catchup import Catchup
from paceline.coordinator.pauses import Resume, StateRequest
from paceline.errors import ProtocolError
from paceline.worker.session import Session

SPAN = m.Span(0, 0, 4)


def session_with(*messages):
    return Session(SimpleNamespace(receive=iter(messages).__next__), 1, None)


def test_what_is_left_over_from_a_pass_is_skipped():
    ahead = m.Grant(SPAN, 0, 0, {}, fetch=False)
    stale = m.Gone(0, ""), Catchup(1, 0, None), StateRequest(1, ""), ahead
    assert session_with(*stale, m.Rest(1, False)).receive(m.Rest) == m.Rest(1, False)


@pytest.mark.parametrize(
    "message",
    [m.Grant(SPAN, 0, 0, {}), m.Grant(None, 0, 0, {}, fetch=False), Resume(False), m.Share([])],
    ids=["a lease with weights", "a last grant", "Resume", "Share"],
)
def test_any_other_message_is_an_error(message):
    with pytest.raises(ProtocolError, match=f"the message {type(message).__name__} has come"):
        session_with(message, m.Rest(1, False)).receive(m.Rest)
