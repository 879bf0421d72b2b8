"""A link, against coordinators that the test plays by hand."""

import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from paceline.coordinator.messages import Dismiss, Remark
from paceline.errors import RunFailed
from paceline.net import lasting
from paceline.net.addresses import listen
from paceline.net.hub import Hub
from paceline.net.messages import Inquiry, Serving
from paceline.net.secret import new_secret
from paceline.recovery.journal.etcd import Leader
from paceline.recovery.journal.line import Numbered, NumberedChannel, Reconnect

SECRET = new_secret()


class Played:
    """`line` is what a journal would have kept."""

    def __init__(self, listener, term, line):
        self.term, self.line, self.heard, self.connection = term, line, [], None
        self.hub = Hub(listener.dup(), SECRET, self._receive)

    def _receive(self, connection, message):
        if isinstance(message, Inquiry):
            self.hub.send(connection, Serving(self.term))
        elif isinstance(message, Reconnect):
            self.connection = connection
            for numbered in self.line.unconfirmed():
                self.hub.send(connection, numbered)
        elif isinstance(message, Numbered) and (inner := self.line.take(message)):
            self.heard.append(inner)

    def say(self, message):
        self.hub.send(self.connection, self.line.post(message))
        self.hub.flush()

    def until(self, condition):
        while not condition():
            self.hub.serve(0.01)
        self.hub.flush()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def play(stack, listener, term, line):
    played = Played(listener, term, line)
    stack.callback(played.hub.close)
    return played


def linked(stack, patience=60, leader=None):
    listener, pool = stack.enter_context(listen()), stack.enter_context(ThreadPoolExecutor(1))
    first = play(stack, listener, 1, NumberedChannel())
    made = pool.submit(lasting.LastingLink, listener.getsockname(), SECRET, 0, 0, patience, leader)
    first.until(lambda: first.connection)
    return stack.enter_context(closing(made.result())), first, listener, pool


def test_it_reconnects_with_no_call_on_it_and_repeats_what_was_lost(stack):
    link, first, listener, _ = linked(stack)
    link.send(Remark("heard"))
    first.until(lambda: first.heard)
    first.say(Remark("one"))
    assert link.receive() == Remark("one")
    first.say(Remark("two"))
    first.line.post(Remark("three"))
    link.send(Remark("lost"))
    first.hub.close()
    second = play(stack, listener, 2, first.line)
    second.until(lambda: second.heard)
    assert second.heard == [Remark("lost")]
    assert [link.receive().text for _ in range(2)] == ["two", "three"]


def test_it_leaves_a_frozen_coordinator_for_the_published_one(stack, monkeypatch):
    monkeypatch.setattr(lasting, "_QUIET", 0.0)
    leaders = [None]
    link, first, _, pool = linked(stack, leader=lambda: leaders[-1])
    poller = select.poll()
    poller.register(link.fd, select.POLLIN)
    sending = pool.submit(link.send, long := Remark("x" * (32 << 20)))  # it blocks
    elsewhere = stack.enter_context(listen())
    second = play(stack, elsewhere, 2, first.line)
    leaders.append(Leader(2, elsewhere.getsockname()))
    link.keep_alive(0.05)
    second.until(lambda: second.heard)
    assert sending.done() and second.heard == [long]
    second.say(Remark("here"))
    assert poller.poll(60_000) and link.receive() == Remark("here")


def test_it_gives_up_and_says_why(stack):
    link, first, listener, _ = linked(stack, patience=0.1)
    listener.close()
    first.hub.close()
    with pytest.raises(RunFailed, match=r"no coordinator has answered for 0\.1 s"):
        link.receive()


def test_the_last_word_is_read_though_nobody_answers_any_more(stack):
    link, first, listener, _ = linked(stack, patience=0)
    first.say(Dismiss("server 0 was lost"))
    listener.close()
    first.hub.close()
    with pytest.raises(RunFailed, match="server 0 was lost"):
        link.receive()
    with pytest.raises(RunFailed):
        link.receive()
