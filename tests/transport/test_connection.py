import mmap
import os
import random
import select
import socket
import struct
import tracemalloc

import msgspec
import pytest

from paceline.coordinator import packing
from paceline.coordinator.messages import Dismiss, Gone, Heartbeat, Parts, Remark
from paceline.errors import ProtocolError, RunFailed, UsageError
from paceline.net.connection import Connection
from paceline.net.link import Link
from paceline.net.messages import Push
from paceline.recovery.journal.line import NumberedChannel


@pytest.fixture
def pair():
    ends = [Connection(sock) for sock in socket.socketpair()]
    yield ends
    for end in ends:
        end.close()


def frame(header, payload=b""):
    header = header if isinstance(header, bytes) else msgspec.msgpack.encode(header)
    return struct.pack("<QQ", len(header), len(payload)) + header + payload


def land_pushes(receiver, buffers):
    views = [memoryview(buffer) for buffer in buffers]
    receiver.destination = lambda message: views if isinstance(message, Push) else ()


def carry(sender, receiver, count):
    messages = []
    while len(messages) < count:
        sender.flush()
        messages += receiver.pump()
    return messages


def test_frames_split_at_every_byte(pair):
    sender, receiver = pair
    messages = [Remark("first"), Push([1, 2]), Heartbeat()]
    stream = frame(messages[0]) + frame(messages[1], b"abcdefgh") + frame(messages[2])
    splits = [[stream[:cut], stream[cut:]] for cut in range(1, len(stream))]
    for chunks in [*splits, [bytes([byte]) for byte in stream]]:
        buffers = [bytearray(3), bytearray(0), bytearray(5)]
        land_pushes(receiver, buffers)
        received = []
        for chunk in chunks:
            sender.socket.sendall(chunk)
            received += receiver.pump() + receiver.pump()
        assert received == messages
        assert buffers == [b"abc", b"", b"defgh"]


def test_thousands_of_views_are_cut_differently_at_each_end(pair):
    sender, receiver = pair
    rng = random.Random(0)
    pieces = [rng.randbytes(rng.choice([0, 1, 7, 900])) for _ in range(5000)]
    buffers = [bytearray(len(piece)) for piece in reversed(pieces)]
    land_pushes(receiver, buffers)
    sender.queue(Push([]), [memoryview(piece) for piece in pieces])
    sender.queue(Heartbeat())
    assert carry(sender, receiver, 2) == [Push([]), Heartbeat()]
    assert b"".join(buffers) == b"".join(pieces)


def test_a_payload_of_empty_views(pair):
    sender, receiver = pair
    land_pushes(receiver, [bytearray()] * 3)
    sender.queue(Push([0]), [memoryview(b"")] * 2)
    assert sender.flush()
    assert receiver.pump() == [Push([0])]


def test_a_payload_is_not_copied_on_the_way(pair):
    sender, receiver = pair
    source, target = bytearray(random.Random(0).randbytes(8 << 20)), bytearray(8 << 20)
    land_pushes(receiver, [target])
    tracemalloc.start()
    try:
        sender.queue(Push([0]), [memoryview(source)])
        carry(sender, receiver, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert target == source
    assert peak < 1 << 20


def test_a_large_message(pair):
    message = Parts({"model": [random.Random(0).randbytes(5 << 20)]})
    pair[0].queue(message)
    assert carry(*pair, 1) == [message]


@pytest.mark.parametrize("readonly", [False, True])
def test_detach_keeps_the_old_bytes(pair, readonly):
    sender, receiver = pair
    size = 4 << 20
    source, target = bytearray(b"o" * size), bytearray(size)
    land_pushes(receiver, [target])
    sender.queue(Push([0]), [memoryview(source).toreadonly() if readonly else memoryview(source)])
    assert not sender.flush()
    sender.detach()
    source[:] = b"n" * size
    carry(sender, receiver, 1)
    assert target.count(b"o") == size


HEARTBEAT = msgspec.msgpack.encode(Heartbeat())
NONSENSE = {
    "unexpected payload": frame(Heartbeat(), b"x"),
    "short payload": frame(Push([0]), b"abc"),
    "huge payload": struct.pack("<QQ", len(HEARTBEAT), 1 << 40) + HEARTBEAT.ljust(48),
    "huge header": struct.pack("<QQ", 1 << 62, 0),
    "text": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "empty header": frame(b""),
    "not MessagePack": frame(b"\xc1\xc1\xc1"),
    "unknown message": frame(msgspec.msgpack.encode(["Nothing"])),
    "wrong field": frame(msgspec.msgpack.encode(["Remark", 3])),
    "bad UTF-8": frame(Remark("ab")).replace(b"ab", b"\xff\xfe"),
    "huge list": frame(b"\x92\xa4Push\xdd\x7f\xff\xff\xff"),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_is_refused_without_allocating(pair, name):
    sender, receiver = pair
    land_pushes(receiver, [bytearray(4)])
    sender.socket.sendall(NONSENSE[name])
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            receiver.pump()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20


def test_both_ends_refuse_a_message_past_the_limit(pair, monkeypatch):
    sender, receiver = pair
    message = Parts({"model": [bytes(100)]})
    monkeypatch.setattr(packing, "LARGEST_MESSAGE", len(msgspec.msgpack.encode(message)))
    sender.queue(message)
    assert carry(sender, receiver, 1) == [message]
    message.parts["model"].append(b"")
    with pytest.raises(UsageError, match="the limit is"):
        sender.queue(message)
    sender.socket.sendall(frame(message)[:16])
    with pytest.raises(ProtocolError, match="the limit is"):
        receiver.pump()


def test_a_tensor_too_long_for_messagepack_is_refused_by_its_sender(pair):
    untouched = mmap.mmap(-1, 1 << 32, prot=mmap.PROT_READ, flags=mmap.MAP_PRIVATE)
    with pytest.raises(UsageError, match="4 GiB"):
        pair[0].queue(Parts({"model": [memoryview(untouched)]}))


def test_a_numbered_message_is_not_one_string_of_bytes(pair, monkeypatch):
    monkeypatch.setattr(packing, "_SLICE", 40)
    message = Parts({"model": [bytes(range(100))]})
    pair[0].queue(NumberedChannel().post(message))
    [numbered] = carry(*pair, 1)
    assert len(numbered.data) == 3 and NumberedChannel().take(numbered) == message


def test_whole_messages_arrive_before_the_end_is_reported(pair):
    sender, receiver = pair
    land_pushes(receiver, [bytearray(4)])
    sender.socket.sendall(frame(Remark("last")) + frame(Push([0]), b"abcd")[:-1])
    sender.close()
    assert receiver.pump() == [Remark("last")]
    with pytest.raises(ConnectionError):
        receiver.pump()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_hold_a_connection_open(pair):
    ours, peer = pair
    inlet, outlet = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(outlet)
        os.read(inlet, 1)
        os._exit(0)
    try:
        ours.close()
        assert select.select([peer.fd], [], [], 60)[0]
        with pytest.raises(ConnectionError):
            peer.pump()
    finally:
        os.close(inlet)
        os.close(outlet)
        os.waitpid(pid, 0)


@pytest.fixture
def linked():
    ours, theirs = socket.socketpair()
    link, peer = Link(ours), Connection(theirs)
    yield link, peer
    link.close()
    peer.close()


def test_a_link_raises_the_reason_of_a_dismissal_that_preceded_the_end(linked):
    link, peer = linked
    peer.socket.sendall(frame(Dismiss(None)))
    assert link.receive() == Dismiss(None)
    peer.socket.sendall(frame(Dismiss("server 0 was lost")))
    peer.close()
    link.send(Heartbeat())
    with pytest.raises(RunFailed, match="server 0 was lost"):
        link.receive()


def test_a_link_that_gives_up_says_why(linked):
    link, peer = linked
    peer.socket.shutdown(socket.SHUT_WR)
    with pytest.raises(RunFailed, match="connection to the coordinator was lost"):
        link.give_up(3, "no server")
    assert peer.pump() == [Gone(3, "no server")]


def test_heartbeats_come_from_the_loop(linked):
    link, peer = linked
    link.keep_alive(0.01)
    assert select.select([peer.fd], [], [], 60)[0]
    assert peer.pump()[0] == Heartbeat()
