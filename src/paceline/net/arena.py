"""Shared memory that carries large messages to a peer on the same host.

The sender copies a message into a free slot, and the link carries only the slot's offset. The
receiver uses the slot in place, and marks it as free when its last view is dropped. So the bytes
are copied once, and are neither encrypted nor passed through the kernel.
"""

import bisect
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from paceline import linux
from paceline.coordinator.rounds import Handle, PeerFrame
from paceline.net import shared

_SMALLEST = 64 << 10  # bytes; a socket is as quick for less
_SIZE = 1 << 30  # of address space. Only the pages that messages have used take memory
_LINE = 64  # each buffer starts on a cache line, and a slot's first line says if it is in use
_OPENED = 0  # the byte that the receiver sets once it can read the arena


class Arenas:
    """Both directions between two peers. Whatever cannot go this way goes over their link."""

    def __init__(self) -> None:
        self.wanted = False  # the peer is on this host
        self._sending: _SendingArena | None = None
        self._receiving: _ReceivingArena | None = None

    def send(self, frame: PeerFrame, views: Sequence[memoryview]) -> Sequence[memoryview]:
        """Returns what is left to follow the frame. The first large one only offers the arena."""
        if self.wanted and sum(frame.sizes) >= _SMALLEST:
            if self._sending and self._sending.opened:
                frame.offset = self._sending.put(views)
            elif not self._sending:
                self.wanted = False
                with suppress(OSError):
                    self._sending = _SendingArena()
                    self.wanted, frame.arena = True, self._sending.handle
        return views if frame.offset is None else ()

    def receive(self, frame: PeerFrame) -> list[memoryview] | None:
        """The frame's buffers, unless they follow it on the link."""
        if frame.arena:
            with suppress(OSError):
                self._receiving = _ReceivingArena(frame.arena)
        if frame.offset is None or not self._receiving:
            return None
        return self._receiving.take(frame.offset, frame.sizes)


class _SendingArena:
    def __init__(self) -> None:
        fd = linux.memory_file("paceline")  # unlike /dev/shm, it has no limit that Docker lowers
        weakref.finalize(self, os.close, fd)
        os.ftruncate(fd, _SIZE)
        self.handle = shared.handle_of(fd)
        self._memory = np.frombuffer(mmap.mmap(fd, _SIZE), np.uint8)
        self._slots: list[tuple[int, int]] = []  # starts and stops, in order

    @property
    def opened(self) -> bool:
        return bool(self._memory[_OPENED])

    def put(self, views: Sequence[memoryview]) -> int | None:
        """Returns the slot's offset, or None if there is no room."""
        memory, (*starts, size) = self._memory, _starts([len(view) for view in views])
        self._slots = [slot for slot in self._slots if memory[slot[0]]]
        offset = _LINE
        for start, stop in self._slots:
            if start - offset >= size:
                break
            offset = stop
        if offset + size > _SIZE:
            return None
        bisect.insort(self._slots, (offset, offset + size))
        memory[offset] = 1
        for start, view in zip(starts, views, strict=True):
            memory[offset + start : offset + start + len(view)] = np.frombuffer(view, np.uint8)
        return offset


class _ReceivingArena:
    def __init__(self, handle: Handle) -> None:
        self._memory = memoryview(shared.attach(handle))
        self._memory[_OPENED] = 1

    def take(self, offset: int, sizes: Sequence[int]) -> list[memoryview]:
        *starts, size = _starts(sizes)
        slot = np.frombuffer(self._memory[offset : offset + size], np.uint8)
        weakref.finalize(slot, _free, self._memory, offset, os.getpid()).atexit = False
        return [slot.data[start : start + n] for start, n in zip(starts, sizes, strict=True)]


def _starts(sizes: Sequence[int]) -> list[int]:
    """Of each buffer within a slot, and then the slot's size."""
    starts = [_LINE]
    for size in sizes:
        starts.append(starts[-1] + size + -size % _LINE)
    return starts


def _free(memory: memoryview, offset: int, owner: int) -> None:
    if os.getpid() == owner:  # a data loader's fork has views too
        memory[offset] = 0
