"""The workers of one machine, who see each other's memory and wait on each other's flags.

Each has a *workspace*: a segment with flags that only it writes, and its gradients. The leader's
also has what the host holds once. Flags only rise, so a late reader can never miss one.
"""

import mmap
import os
import select
import time
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from enum import IntEnum
from typing import Any

import torch

from paceline import linux
from paceline.coordinator.rounds import Handle
from paceline.net import shared
from paceline.state.layout import Block, Layout, aligned

CHUNK_BYTES = 512 * 1024
"""How much is summed and stepped at a time: it stays in the processor's cache meanwhile."""

_HEADER = mmap.PAGESIZE
_TOKEN = slice(256, 272)
_MESSAGES = slice(272, 288)  # the lengths of the two latest
_FAR_OFFSET = 1 << 40  # bytes, more than any segment has
_SPIN = 100e-6  # seconds; about what it costs to sleep and be woken


class Flag(IntEnum):
    BEGAN = 0
    READY = 1
    SUMMED = 2
    NORMED = 3
    APPLIED = 4
    DECIDED = 5
    GATHERED = 6
    BELL = 7  # not a flag: the descriptor of the pipe that wakes this worker


class Number(IntEnum):
    UNIT = 0
    WEIGHT = 1
    SQUARED_NORM = 2


def mark(serial: int, progress: int = 2**24 - 1) -> int:
    """A flag's value for some progress in a round or attempt; by default, for all of it."""
    return serial << 24 | progress


class Workspace:
    """Views of one worker's segment. `slots` is None unless the optimizer is flat."""

    def __init__(self, memory: mmap.mmap, layout: Layout, slots: int | None, leads: bool) -> None:
        self.header = memoryview(memory)[:_HEADER]
        self.flags = self.header[:128].cast("q")
        self.numbers = self.header[128:256].cast("d")
        self.lengths = self.header[_MESSAGES].cast("q")
        starts = regions(layout, slots, leads)
        self.gradients = Block.over(layout, memory, starts["gradients"])
        self.total = Block.over(layout, memory, starts["total"]) if leads else self.gradients
        self.weights = self.gradients
        self.undo: list[torch.Tensor] = []
        self.state: list[Block] = []
        if slots is not None:
            self.weights = Block.over(layout, memory, starts["weights"])
            whole = torch.frombuffer(memory, dtype=torch.uint8)
            self.undo = list(whole[starts["undo"] : starts["state"]].split(CHUNK_BYTES))
            places = range(starts["state"], starts["end"], aligned(layout.size, _HEADER))
            self.state = [Block.over(layout, memory, start) for start in places]


def regions(layout: Layout, slots: int | None, leads: bool) -> dict[str, int]:
    block = aligned(layout.size, _HEADER)
    sizes = {
        "header": _HEADER,
        "total": block * leads,
        "gradients": block,
        "weights": block * (slots is not None),
        "undo": CHUNK_BYTES * (slots or 0),
        "state": block * (slots or 0) * leads,
        "end": 0,
    }
    starts, offset = {}, 0
    for name, size in sizes.items():
        starts[name], offset = offset, offset + size
    return starts


class Host:
    """Raises `SharingError` if the memory cannot be made or opened.

    Args:
        in_place: the sum overwrites the gradients. That is for a host's only worker, if it has no
            flat optimizer and can stage its gradients again after a loss.
    """

    def __init__(
        self,
        rank: int,
        members: Sequence[int],
        layout: Layout,
        slots: int | None,
        in_place: bool = False,
    ) -> None:
        self.in_place = in_place
        self.rank = rank
        self.members = list(members)
        self.leads = rank == members[0]
        self._layout = layout
        self._slots = slots
        self._regions = starts = regions(layout, slots, self.leads and not in_place)
        self._segment = shared.Segment(starts["end"]) if len(members) > 1 else None
        if self._segment:
            self._segment.reserve(0, _HEADER)
            self._segment.reserve(starts["weights"], starts["end"])
            memory = self._segment.memory
        else:
            memory = mmap.mmap(-1, starts["end"], mmap.MAP_PRIVATE)
        self._memory = memory
        self.mine = Workspace(memory, layout, slots, self.leads and not in_place)
        self.workspaces = {rank: self.mine}
        self._files: dict[int, int] = {}  # the descriptors of the others' segments
        self._gathers = 0

        self._bell, self._own_bell = linux.nonblocking_pipe()
        self._bells: list[int] = []
        self._met: tuple[dict[int, Handle], bool] | None = None
        weakref.finalize(
            self, _close_all, [self._bell, self._own_bell], self._files.values(), self._bells
        )
        self.mine.flags[Flag.BELL] = self._bell
        self.mine.header[_TOKEN] = shared.handle_of(self._bell).token

    @property
    def handle(self) -> Handle | None:
        return self._segment.handle if self._segment else None

    @property
    def leader(self) -> Workspace:
        return self.workspaces[self.members[0]]

    def fits(self, members: Sequence[int], slots: int | None, in_place: bool) -> bool:
        return (self.members, self._slots, self.in_place) == (list(members), slots, in_place)

    def renew(self) -> None:
        """For another group. All of the last one's members must have finished with the flags."""
        self._gathers = 0
        for flag in range(Flag.BELL):
            self.mine.flags[flag] = 0

    def reserve_gradients(self, with_total: bool) -> None:
        """Not at first, so that private copies of the rest can be given up before."""
        if self._segment:
            first = "total" if with_total else "gradients"
            self._segment.reserve(self._regions[first], self._regions["weights"])

    def release(self, first: str, after_last: str) -> None:
        """Give regions of this worker's workspace back now, whoever still has them mapped."""
        start, stop = self._regions[first], self._regions[after_last]
        if stop > start:
            with suppress(OSError):
                advice = linux.FREE_SHARED_PAGES if self._segment else mmap.MADV_DONTNEED
                self._memory.madvise(advice, start, stop - start)

    def meet(self, handles: Mapping[int, Handle], flat: bool) -> None:
        """Map the others' workspaces, unless they are those of the last group."""
        if self._met == (met := (dict(handles), flat)):
            return
        _close_all(self._files.values(), self._bells)
        self._files.clear()
        self._bells.clear()
        for worker, handle in handles.items():
            if worker != self.rank:
                self._files[worker] = fd = shared.reopen(handle, os.O_RDWR)
                memory, slots = mmap.mmap(fd, 0), self._slots if flat else None
                theirs = Workspace(memory, self._layout, slots, worker == self.members[0])
                bell = Handle(handle.pid, theirs.flags[Flag.BELL], bytes(theirs.header[_TOKEN]))
                # Opened for reading too, so that ringing a dead worker is no error.
                self._bells.append(shared.reopen(bell, os.O_RDWR | os.O_NONBLOCK))
                self.workspaces[worker] = theirs
        self._met = met

    def all_gather(self, data: Any, cut: slice = slice(None)) -> Future[list[bytes]]:
        """That cut of every member's bytes. They pass through the segments' files, far beyond
        what is mapped, in two places by turns, since a member can be one call ahead."""
        self._gathers += 1
        turn = self._gathers % 2
        place = _FAR_OFFSET + (turn << 32)

        def bytes_of(worker: int) -> bytes:
            start, stop, _ = cut.indices(self.workspaces[worker].lengths[turn])
            return os.pread(self._files[worker], stop - start, place + start)

        def read() -> list[bytes]:
            return [data[cut] if w == self.rank else bytes_of(w) for w in sorted(self.members)]

        if self._segment:
            self._segment.write(data, place)
        self.mine.lengths[turn] = len(data)
        self.post(Flag.GATHERED, self._gathers)
        return SharedGather(self, self._gathers, read)

    def post(self, flag: Flag, value: int, wake_self: bool = False) -> None:
        self.mine.flags[flag] = value
        for bell in self._bells:
            _ring(bell)
        if wake_self:
            self.wake()

    def wake(self) -> None:
        """Make this worker's waiting thread look again."""
        _ring(self._own_bell)

    def wait(
        self,
        flag: Flag,
        value: int,
        workers: Iterable[int],
        excused: Callable[[], Container[int]],
        also: int | None = None,
    ) -> list[int]:
        """Wait until each of `workers` has raised a flag to `value`, or is excused.

        `excused` is called again whenever the descriptor `also` is readable. Returns the workers
        that were excused and have not got there.
        """
        behind = [worker for worker in workers if self.workspaces[worker].flags[flag] < value]
        if behind and behind != [self.rank]:
            deadline = time.perf_counter() + _SPIN
            while behind and time.perf_counter() < deadline:
                if self.workspaces[behind[-1]].flags[flag] >= value:
                    behind.pop()
        if not behind:
            return behind
        poller = select.poll()
        for fd in (self._bell, also):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        while True:
            with suppress(BlockingIOError):
                os.read(self._bell, 65536)
            behind = [worker for worker in behind if self.workspaces[worker].flags[flag] < value]
            if not behind:
                return behind
            gone = excused()
            if all(worker in gone for worker in behind):
                return behind
            poller.poll()


class SharedGather(Future[list[bytes]]):
    """No thread completes it. `done` looks at the flags, so callbacks run only then."""

    def __init__(self, host: Host, serial: int, read: Callable[[], list[bytes]]) -> None:
        super().__init__()
        self._host, self._serial, self._read = host, serial, read

    def done(self) -> bool:
        workspaces = self._host.workspaces.values()
        arrived = all(each.flags[Flag.GATHERED] >= self._serial for each in workspaces)
        if arrived and not super().done():
            self.set_result(self._read())
        return arrived

    def wait(self, interrupted: Callable[[], bool], also: int) -> None:
        """Until it is done or `interrupted`, which is asked whenever `also` is readable."""
        members = self._host.members
        self._host.wait(
            Flag.GATHERED, self._serial, members, lambda: members if interrupted() else (), also
        )


def _ring(bell: int) -> None:
    try:  # noqa: SIM105
        os.write(bell, b"!")
    except BlockingIOError:  # it is full, so its owner will not sleep
        pass


def _close_all(*groups: Iterable[int]) -> None:
    for fds in groups:
        for fd in fds:
            os.close(fd)
