"""The bytes of a journal: a header, a snapshot, and then the inputs of one dispatch after another.

Each record is its length, its CRC-32 and MessagePack. Only the version that wrote it reads it.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from paceline.coordinator.packing import MALFORMED
from paceline.version import __version__

_HEADER = f"paceline journal 1, version {__version__}\n".encode()
_PREFIX = struct.Struct("<QI")


class _Input(Struct, tag=True, array_like=True):
    now: float


class Heard(_Input):
    """The next message on a process's line."""

    address: int
    data: list[bytes]


class Told(_Input):
    """A message that came by no line."""

    sender: int
    data: list[bytes]


class Opened(_Input):
    """A process has connected, and what it has received agrees with the journal."""

    address: int
    life: int
    received: int


class Shut(_Input):
    address: int
    reason: str


class Succeeded(_Input):
    term: int


class Ticked(_Input):
    pass


class RunEnded(_Input):
    failure: str | None
    recoverable: bool


Input = Heard | Told | Opened | Shut | Succeeded | Ticked | RunEnded


class Correspondent(Struct):
    """What the coordinator knows of the newest life of a process."""

    life: int
    shut: str | None = None  # why its line has ended
    parting: bool = False  # it waits for the last word, which is on its line
    ceiling: int | None = None  # what earlier coordinators can have sent it, until it is back


class JournalSnapshot(Struct):
    now: float
    core: list[bytes]
    peers: dict[int, Correspondent]
    lines: dict[int, tuple[int, int, int, list[list[bytes]]]]
    events: list[dict[str, Any]]  # that the launcher has not confirmed
    events_before: int


def begin(snapshot: JournalSnapshot) -> bytes:
    return _HEADER + record(snapshot)


def record(content: JournalSnapshot | list[Input]) -> bytes:
    data = msgspec.msgpack.encode(content)
    return _PREFIX.pack(len(data), zlib.crc32(data)) + data


def read(data: bytes) -> tuple[JournalSnapshot, list[Input]]:
    """Ignores a torn tail. Raises `ValueError` if not even the snapshot can be read."""
    if not data.startswith(_HEADER):
        raise ValueError(f"it is not a journal of paceline {__version__}")
    records = _whole_records(memoryview(data)[len(_HEADER) :])
    if (first := next(records, None)) is None:
        raise ValueError("its snapshot is damaged")
    try:
        snapshot = msgspec.msgpack.decode(first, type=JournalSnapshot)
        decode = msgspec.msgpack.Decoder(list[Input]).decode
        return snapshot, [entry for each in records for entry in decode(each)]
    except MALFORMED as error:
        raise ValueError(str(error)) from None


def _whole_records(view: memoryview) -> Iterator[memoryview]:
    while len(view) > _PREFIX.size:
        size, checksum = _PREFIX.unpack_from(view)
        data, view = view[_PREFIX.size : _PREFIX.size + size], view[_PREFIX.size + size :]
        if not 0 < size == len(data) or zlib.crc32(data) != checksum:
            return
        yield data
