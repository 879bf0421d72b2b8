"""The event loop, and what a link promises to it."""

import os
import socket
import threading
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue

import pytest
from msgspec.structs import replace

from paceline.coordinator.messages import Dismiss, Gone, Heartbeat, Remark
from paceline.errors import ProtocolError
from paceline.net import listen_for_peers
from paceline.net.hub import Hub
from paceline.net.link import Link, reject
from paceline.net.loop import Loop, background, in_thread, on_loop, wait_for
from paceline.net.mesh import Mesh
from paceline.net.secret import HEAD, Head, new_secret

PROMPTLY = 20  # seconds, after which a wait counts as a hang


@pytest.fixture
def links():
    near, far = map(Link, socket.socketpair())
    with closing(near), closing(far):
        yield near, far


def test_timers_fire_in_their_order_unless_they_are_cancelled():
    fired = []
    with closing(Loop()) as loop:
        loop.later(1e12, lambda: fired.append("never"))
        loop.later(0.2, lambda: fired.append("last"))
        loop.later(0.01, lambda: fired.append("cancelled")).cancel()
        loop.later(0, lambda: fired.append("first"))
        while "last" not in fired:
            loop.turn()
    assert fired == ["first", "last"]


def test_a_hangup_is_told_once_though_nothing_is_read():
    told, (near, far) = [], socket.socketpair()
    with closing(Loop()) as loop, near, far:
        loop.on_hangup(near.fileno(), lambda: told.append(near.recv(9, socket.MSG_PEEK)))
        far.send(b"unread")
        loop.turn(0)
        assert not told
        far.close()
        loop.turn(0)
        loop.turn(0)
    assert told == [b"unread"]


def test_a_callback_that_raises_is_reported_and_the_loop_goes_on(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (reports := SimpleQueue()).put)
    background().soon(lambda: 1 / 0)
    assert reports.get(timeout=PROMPTLY).exc_type is ZeroDivisionError
    assert background().call(on_loop) and not on_loop()


def test_a_forked_child_has_its_own_loop_and_leaves_its_parents_alone():
    loop, heard, (near, far) = background(), SimpleQueue(), socket.socketpair()
    with near, far:
        loop.on_readable(near.fileno(), lambda: heard.put(near.recv(1)))
        if (child := os.fork()) == 0:
            try:
                loop.forget(near.fileno())
                os._exit(0 if background() is not loop and background().call(on_loop) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        far.send(b"x")
        assert heard.get(timeout=PROMPTLY) == b"x"
        loop.forget(near.fileno())


@pytest.mark.parametrize("blocked", ["the loop", "another thread"])
def test_the_loop_never_waits_for_a_full_socket_and_the_order_is_kept(links, blocked):
    (near, far), long = links, Remark("x" * (8 << 20))
    if blocked == "the loop":
        background().call(lambda: near.send(long))
    else:
        sending = in_thread(lambda: near.send(long))
        assert wait_for([far.fd], timeout=PROMPTLY) and not sending.done()
    background().call(lambda: near.send(Remark("after")))
    assert [far.expect(Remark, timeout=PROMPTLY) for _ in range(2)] == [long, Remark("after")]


def test_heartbeats_go_on_while_the_loop_waits_for_a_busy_mesh(links):
    near, far = links
    with closing(Mesh("127.0.0.1", new_secret(), PROMPTLY)) as mesh:
        entered, left = threading.Event(), threading.Event()

        async def nothing():
            left.set()

        async def long_sum():
            background().soon(lambda: (entered.set(), mesh.run(nothing())))
            assert entered.wait(PROMPTLY)
            far.wait(timeout=0)
            far.inbox.clear()
            return [far.expect(Heartbeat, timeout=PROMPTLY) for _ in range(3)], left.is_set()

        near.keep_alive(0.01)
        background().call(lambda: None)
        assert mesh.run(long_sum()).result() == ([Heartbeat()] * 3, False)
        assert left.wait(PROMPTLY)


def test_a_hub_that_closes_leaves_no_descriptor_on_a_shared_loop():
    secret = replace(new_secret(), head=Head(("127.0.0.1", 1), HEAD))  # so it has an inbox
    with closing(Loop()) as loop:
        before = set(loop._readers)
        hub = Hub(listen_for_peers("127.0.0.1", secret)[0], secret, print, loop=loop)
        assert len(loop._readers) == len(before) + 2
        hub.close()
        assert set(loop._readers) == before


def test_a_wait_for_one_kind_keeps_the_others_or_hands_them_over(links):
    (near, far), handed = links, []
    for message in Remark("a"), Gone(1, ""), Remark("b"), Gone(2, ""), Remark("c"):
        far.send(message)
    assert near.expect(Gone).address == 1
    assert near.expect(Gone, handed.append).address == 2
    assert handed == [Remark("a"), Remark("b")]
    with pytest.raises(TimeoutError):
        near.expect(Gone, timeout=0.01)
    with pytest.raises(ProtocolError, match="Remark has come at a point"):
        near.expect(Gone, reject)


def test_only_what_is_named_as_stale_may_be_dropped():
    assert reject(Gone(1, ""), Gone | Remark) is reject(Dismiss(None)) is None
    with pytest.raises(ProtocolError, match="Heartbeat"):
        reject(Heartbeat(), Gone | Remark)


def test_a_wait_ends_with_the_work_of_another_thread(links):
    work = Future()
    background().soon(lambda: work.set_result(1))
    assert links[0].wait(work, PROMPTLY) and work.done()
    assert not links[0].wait(timeout=0)
