"""Frames over a socket that never blocks.

A frame is two little-endian 64-bit lengths, a MessagePack message, any padding, and a raw payload.
A payload is sent from the tensors' own memory and received into memory that the receiver names, so
a length on the wire never sizes an allocation.
"""

import functools
import operator
import os
import socket
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

import msgspec

import paceline.coordinator.catchup
import paceline.coordinator.evaluations
import paceline.coordinator.messages
import paceline.coordinator.pauses
import paceline.coordinator.rounds
import paceline.coordinator.routes.gossip
import paceline.net.head_server_messages
import paceline.net.messages  # noqa: F401
from paceline.coordinator import packing
from paceline.coordinator.messages import Message
from paceline.errors import ProtocolError
from paceline.linux import congestion_control, tcp_info
from paceline.net.loop import send_heartbeats, wait_for
from paceline.net.tls import BREAK, Sealed

FAR = 0.005  # seconds of a round trip, below which TCP needs no help to fill a link

_PREFIX = struct.Struct("<QQ")
_READ_SIZE = 16 * 1024
_LONG_PAYLOAD = 64 * 1024
_VECTORS = 512  # under the kernel's limit for one call
_QUIET = socket.MSG_NOSIGNAL

_decode = msgspec.msgpack.Decoder(functools.reduce(operator.or_, Message.__subclasses__())).decode

Destination = Callable[[Message], Sequence[memoryview]]

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(sock: socket.socket) -> None:
    """A data loader's process must not hold its worker's sockets open after that has died."""
    _private.add(sock)


def _close_in_child() -> None:
    for sock in list(_private):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


def is_paced(sock: socket.socket) -> bool:
    """BBR spreads a message out at the highest rate that it has seen. If it only ever sees small
    ones, that adds up to half a round trip to each, so it must first be shown a large one."""
    return congestion_control(sock).startswith(b"bbr") and tcp_info(sock).round_trip > FAR


class Connection:
    """Raises `OSError` when the peer is gone and `ProtocolError` when it talks nonsense."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_from_forks(sock)
        self.socket = sock
        self.fd = sock.fileno()
        self._sealed = isinstance(sock, Sealed)
        self._vectors = None if self._sealed else _VECTORS  # a record must find room
        self.destination: Destination = lambda message: ()
        self.received = 0  # bytes
        self.queued = 0
        self._unsent: deque[memoryview] = deque()
        self._unparsed = bytearray()
        self._message: Message | None = None  # whose payload is arriving
        self._unfilled: deque[memoryview] = deque()

    @property
    def in_frame(self) -> bool:
        """Whether a frame has arrived in part."""
        return self._message is not None or bool(self._unparsed)

    def queue(self, message: Message, payload: Sequence[memoryview] = ()) -> None:
        """The payload must not change until it has been flushed or detached."""
        header = packing.encode(message)
        size = sum(map(len, payload))
        head = _PREFIX.pack(len(header), size) + header + bytes(_padding(len(header), size))
        self.queued += len(head) + size
        if self._sealed:
            self._unsent.append(BREAK)
        self._unsent.append(memoryview(head))
        self._unsent.extend(filter(len, payload))

    def flush(self) -> bool:
        """Send what the socket will take. True if that was everything."""
        unsent = self._unsent
        try:
            while unsent:
                _consume(unsent, self.socket.sendmsg(islice(unsent, _VECTORS), (), _QUIET))
                send_heartbeats()
        except BlockingIOError:
            return False
        return True

    def drain(self) -> None:
        """Block until everything has been sent."""
        while not self.flush():
            wait_for(writable=[self.fd])

    def detach(self) -> None:
        """Copy whatever is unsent, so that the memory behind it may change."""
        self._unsent = deque(
            view if isinstance(view.obj, bytes) else memoryview(bytes(view))
            for view in self._unsent
        )

    def pump(self) -> list[Message]:
        """Read what has arrived, and return the messages that are now whole."""
        messages: list[Message] = []
        try:
            if self._message is None:
                data = self.socket.recv(max(_READ_SIZE, min(len(self._unparsed), 1 << 22)))
                self._count(len(data))
                self._unparsed += data
            while self._message is not None or self._parse():
                while self._unfilled:
                    count = self.socket.recvmsg_into(islice(self._unfilled, self._vectors))[0]
                    _consume(self._unfilled, self._count(count))
                    send_heartbeats()
                assert self._message is not None
                messages.append(self._message)
                self._message = None
        except BlockingIOError:
            pass
        except OSError:
            if not messages:  # otherwise the next call meets the error again
                raise
        return messages

    def shut_down(self) -> None:
        """End the connection, and so free a thread that is blocked in `drain`."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._unsent.clear()
        self._unfilled.clear()
        self.socket.close()

    def _count(self, count: int) -> int:
        if not count:
            raise ConnectionResetError("the connection was closed")
        self.received += count
        return count

    def _parse(self) -> bool:
        unparsed = self._unparsed
        if len(unparsed) < _PREFIX.size:
            return False
        header_size, payload_size = _PREFIX.unpack_from(unparsed)
        if header_size > packing.LARGEST_MESSAGE:
            raise ProtocolError(
                f"a frame is not a paceline message: it claims {header_size} bytes, and the limit "
                f"is {packing.LARGEST_MESSAGE}"
            )
        end = _PREFIX.size + header_size
        padding = _padding(header_size, payload_size)
        if len(unparsed) < end + padding:
            return False
        try:
            message = _decode(memoryview(unparsed)[_PREFIX.size : end])
        except packing.MALFORMED as error:
            raise ProtocolError(f"a frame is not a paceline message: {error}") from None
        views = self.destination(message)
        if sum(map(len, views)) != payload_size:
            raise ProtocolError(
                f"a {type(message).__name__} has {payload_size} bytes of tensors, "
                f"not {sum(map(len, views))}"
            )
        end += padding
        unfilled = self._unfilled
        unfilled.extend(filter(len, views))
        while unfilled and end < len(unparsed):
            count = min(len(unfilled[0]), len(unparsed) - end)
            unfilled[0][:count] = unparsed[end : end + count]
            _consume(unfilled, count)
            end += count
        del unparsed[:end]
        self._message = message
        return True


def _padding(header_size: int, payload_size: int) -> int:
    """A long payload starts on a cache line. Off it, some processors copy three times slower."""
    return -(_PREFIX.size + header_size) % 64 if payload_size >= _LONG_PAYLOAD else 0


def _consume(views: deque[memoryview], count: int) -> None:
    while count:
        if count < len(views[0]):
            views[0] = views[0][count:]
            return
        count -= len(views.popleft())
