import os
import random
import resource
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest
from transport.links import Served, read_to_end

from paceline.coordinator.messages import Heartbeat, Remark
from paceline.net import hub as hub_module
from paceline.net.handshake import dial
from paceline.net.hub import Closed
from paceline.net.messages import Pull


def test_garbage_gets_the_greeting_and_a_refusal(served):
    noise = random.Random(0)
    starts = [b"", b"GET / HTTP/1.1\r\n", b"\x16\x03\x01\x02\x00\x01", b"\x17\x03\x03\xff\xff"]
    for garbage in [bytes(70_000), *(start + noise.randbytes(70_000) for start in starts)]:
        stranger = served.stranger()
        served.call(send_regardless, stranger, garbage)
        answer = served.call(read_to_end, stranger)
        assert len(answer) <= 97 + 32
        assert served.secret.key not in answer
    served.client("proper")
    assert served.heard == [Remark("proper")]


def send_regardless(sock, data):
    with suppress(ConnectionError):
        sock.sendall(data)


def test_silent_strangers_make_room_for_a_proper_client(served, monkeypatch):
    monkeypatch.setattr(hub_module, "_MOST_UNPROVEN", 4)
    served.client("before")
    strangers = [served.stranger() for _ in range(10)]
    strangers[-1].sendall(b"half an answer")
    strangers[-2].close()
    served.client("after")
    assert served.heard == [Remark("before"), Remark("after")]
    assert read_to_end(strangers[0]).startswith(b"paceline")


def test_only_the_unproven_are_closed_when_idle_though_the_hub_would_wait_for_ever(
    served, monkeypatch
):
    quiet = served.client("quiet")
    monkeypatch.setattr(hub_module, "_IDLE", 0.05)
    monkeypatch.setattr(hub_module, "_GRACE", 0.02)
    stranger = select.poll()
    stranger.register(served.stranger(), select.POLLRDHUP)
    while not stranger.poll(0):
        served.hub.serve(-1)
    quiet.queue(Remark("still here"))
    quiet.drain()
    served.until(lambda: Remark("still here") in served.heard)


def test_the_time_that_a_hub_is_busy_is_not_held_against_a_dialler(served, monkeypatch):
    monkeypatch.setattr(hub_module, "_IDLE", 10.0)
    late = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + late[0])
    dialled = served.pool.submit(dial, served.endpoint, served.secret)
    served.until(lambda: served.hub._unproven)
    while served.hub._unproven:
        select.select(list(served.hub._unproven), [], [])
        late[0] += 60
        served.hub.serve(0)
    dialled.result().close()


def test_without_descriptors_a_hub_serves_on_and_does_not_spin(stack):
    served = Served(stack)
    client, waiting = served.client("before"), served.stranger()
    with ExitStack() as famine:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        famine.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 512), limits[1]))
        with pytest.raises(OSError, match="Too many open files"):
            while True:
                famine.callback(os.close, os.dup(client.fd))
        client.queue(Remark("during"))
        client.drain()
        served.until(lambda: Remark("during") in served.heard)
        start = time.monotonic()
        for _ in range(6):
            served.hub.serve(-1)
        assert time.monotonic() - start > 0.15
        assert not select.select([waiting], [], [], 0)[0]
    assert served.call(waiting.recv, 8, socket.MSG_WAITALL) == b"paceline"
    served.client("after")


def test_each_end_is_reported_once_with_its_reason(served):
    leaving, garbling = served.client("leaving"), served.client("garbling")
    leaving.close()
    served.until(lambda: len(served.heard) == 3)
    garbling.socket.sendall(bytes(16))
    served.until(lambda: len(served.heard) == 4)
    served.hub.send(served.senders[0], Heartbeat())
    assert not served.hub.backlogged
    served.client("next")
    _, _, closed, garbled, _ = served.heard
    assert closed == Closed("its connection closed")
    assert "not a paceline message" in garbled.reason


def test_a_client_that_does_not_read_holds_up_nobody_and_gets_the_old_bytes(served):
    size = 32 << 20
    slow, source, target = served.client("slow"), bytearray(b"o") * size, bytearray(size)
    served.hub.send(served.senders[0], Pull([0]), [memoryview(source)])
    served.hub.detach()
    source[:] = bytes(size)
    served.client("quick")
    assert served.hub.backlogged
    slow.destination = lambda message: [memoryview(target)]
    served.until(slow.pump)
    assert target.count(b"o") == size
    assert not served.hub.backlogged
