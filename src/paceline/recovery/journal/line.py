"""Messages between a process and the coordinator that arrive once and in order, whoever that is.

on each connection:    Reconnect, and then both ends repeat what has not been confirmed
then, both ways:       Numbered, and Receipt for a heartbeat and its answer
"""

import functools
import operator
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

import paceline.coordinator.coordinator  # noqa: F401  It imports every kind of message that it speaks
from paceline.coordinator import packing
from paceline.coordinator.messages import Message
from paceline.errors import ProtocolError


class Succession(Struct, frozen=True):
    """What the processes of a run are told of how one coordinator follows another."""

    folder: str  # of the journal
    etcd: tuple[str, ...] = ()
    key: str = ""  # in etcd
    apart: bool = False  # even a lone server has a process of its own

    def covers(self, servers: int) -> bool:
        """Whether the coordinator can be replaced. Otherwise it shares a lone server's process."""
        return bool(self.etcd) or self.apart or servers != 1


class Numbered(Message):
    number: int  # from 1
    data: list[bytes]  # as it was when it was sent: a message may be changed afterwards


class Receipt(Message):
    """So many have arrived, and need not be kept."""

    count: int


class Reconnect(Message):
    address: int
    life: int
    received: int
    confirmed: int  # of those that the process has sent. It cannot send them again


def pack(message: Message) -> list[bytes]:
    return packing.sliced(packing.encode(message))


def unpack(data: list[bytes]) -> Message:
    try:
        return _decoder()(b"".join(data))
    except packing.MALFORMED as error:
        raise ProtocolError(f"a frame is not a paceline message: {error}") from None


@functools.cache
def _decoder() -> Callable[[bytes], Message]:
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, Message.__subclasses__())).decode


@dataclass
class NumberedChannel:
    """One end. A thread may `post` while another calls `take` and `confirm`."""

    received: int = 0
    sent: int = 0
    confirmed: int = 0
    kept: deque[list[bytes]] = field(default_factory=deque)

    def post(self, message: Message) -> Numbered:
        self.kept.append(data := pack(message))
        self.sent += 1
        return Numbered(self.sent, data)

    def retract(self) -> None:
        """Undo the last `post`, of which nothing has left."""
        self.kept.pop()
        self.sent -= 1

    def take(self, numbered: Numbered) -> Message | None:
        """None for a duplicate, and for one after a gap, which the next `Reconnect` will repeat."""
        if numbered.number != self.received + 1:
            return None
        message = unpack(numbered.data)
        self.received += 1
        return message

    def confirm(self, count: int) -> None:
        while self.confirmed < count and self.kept:
            self.kept.popleft()
            self.confirmed += 1

    def unconfirmed(self) -> list[Numbered]:
        return [Numbered(*entry) for entry in enumerate(self.kept, self.confirmed + 1)]

    def reconnect(self, address: int, life: int) -> list[Message]:
        """What a process says first on each connection."""
        return [Reconnect(address, life, self.received, self.confirmed), *self.unconfirmed()]
