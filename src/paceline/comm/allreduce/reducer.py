"""Sums the group's gradients into each host's scratch, a bucket at a time, on a thread.

The workers of a host each sum a slice of the bucket. Their leader then sums it with the other
leaders, in place, where all of the host can read it.

With NCCL all of that is queued on a CUDA stream of its own. On the script's stream, a wait for a
peer would hold up backward, and a wait for a dead one would keep the worker from hearing of it.

If only some workers use NCCL, they sum a bucket there first. One of them, the *carrier*, then sums
that with the other leaders through host memory, and gives the result to the rest.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch

from paceline.comm.allreduce.host import Flag, Host, Number, mark
from paceline.comm.communicator import Communicator
from paceline.comm.nccl import Nccl
from paceline.coordinator.exchange_time import BUCKETS
from paceline.coordinator.rounds import Reduce
from paceline.net.peer_state import LinkFailed
from paceline.state.devices import on_stream, side_stream
from paceline.state.layout import Entry, Layout, aligned

_SMALLEST, _LARGEST = 256 << 10, 4 << 20  # bytes
_LARGEST_ON_NCCL = 25 << 20  # as in DDP, since each collective costs the launch of a kernel
_LARGEST_GAP = 64 << 10  # that is cheaper to send than to leave out


@dataclass(frozen=True)
class Bucket:
    start: int
    stop: int
    dtype: torch.dtype
    indices: frozenset[int]  # the tensors that it waits for
    of_buffers: bool


def make_buckets(layout: Layout, indices: Sequence[int], nccl: bool = False) -> list[Bucket]:
    """In the order in which backward is likely to complete them.

    Small tensors are packed together and large ones are cut. Buckets shrink towards the first
    layers, since what leaves last has no computation to hide behind.
    """
    entries = [entry for entry in layout.in_memory_order(indices) if entry.averaged]
    runs: list[list[Entry]] = []
    remaining = sum(entry.size for entry in entries)
    most = _LARGEST_ON_NCCL if nccl else _LARGEST
    limit, largest = 0, most if nccl else min(most, remaining // BUCKETS)
    for entry in entries:
        if runs and _joins(runs[-1], entry, limit):
            runs[-1].append(entry)
        else:
            runs.append([entry])
            limit = max(_SMALLEST, min(largest, remaining // 2))
        remaining -= entry.size
    runs.sort(key=lambda run: (run[0].group is None, -min(entry.index for entry in run)))
    return [bucket for run in runs for bucket in _cut(run, most)]


def _joins(run: list[Entry], entry: Entry, limit: int) -> bool:
    last = run[-1]
    size = last.stop - run[0].start
    return (
        (entry.stop - run[0].start <= limit or size < _LARGEST_GAP)
        and entry.start - last.stop <= _LARGEST_GAP
        and (last.dtype, last.group is None) == (entry.dtype, entry.group is None)
    )


def _cut(run: list[Entry], most: int) -> Iterator[Bucket]:
    start, stop = run[0].start, run[-1].stop
    size = aligned(math.ceil((stop - start) / math.ceil((stop - start) / most)))
    indices = frozenset(entry.index for entry in run)
    for offset in range(start, stop, size):
        yield Bucket(offset, min(offset + size, stop), run[0].dtype, indices, run[0].group is None)


class Reducer:
    """Runs attempts in order, on the thread of the leaders' communicator.

    Args:
        gpus: this worker's NCCL group, if that lacks some workers.
    """

    def __init__(
        self,
        host: Host,
        communicator: Communicator,
        algorithm: str | None,
        gpus: Nccl | None = None,
    ) -> None:
        self._gpus = gpus
        self.serial = 0  # of the latest attempt. All workers of the host count alike
        self._host = host
        self._communicator = communicator
        self._algorithm = algorithm
        self._stopped = False
        self._stream = side_stream(host.mine.total.memory.device)
        if self._stream:
            for block in (host.mine.gradients, host.mine.total):  # it may outlast the group
                block.memory.record_stream(self._stream)

    def start(self, attempt: Reduce, buckets: list[Bucket]) -> Future[None]:
        """Only a leader's future waits for the whole sum."""
        self.follow()  # the last step may still be reading the scratch
        self.serial += 1
        return self._communicator.submit(partial(self._on_stream, attempt, buckets, self.serial))

    def follow(self) -> None:
        """Sum nothing more until the GPU has done what the calling thread has asked of it."""
        if self._stream:
            self._stream.wait_stream(torch.accelerator.current_stream(self._stream.device))

    def stop(self) -> None:
        self._stopped = True
        self._host.wake()

    def reduce(self, attempt: Reduce, buckets: list[Bucket], serial: int) -> None:
        host, communicator, algorithm = self._host, self._communicator, self._algorithm
        if not (algorithm or communicator.nccl):
            size = sum([bucket.stop - bucket.start for bucket in buckets])
            algorithm = communicator.algorithm_for(size, attempt.crossing)
        members, total = host.members, host.leader.total
        contributors = [worker for worker in members if worker in attempt.workers]
        # Nobody may write the scratch while another still uses what the last attempt left there.
        host.post(Flag.BEGAN, serial)
        host.wait(Flag.BEGAN, serial, members, self._check)
        position = members.index(host.rank)
        travelling, carried = [], []
        for number, bucket in enumerate(buckets, 1):
            host.wait(Flag.READY, mark(serial, number), contributors, self._check)
            whole = total.flat(bucket.start, bucket.stop, bucket.dtype)
            part = slice(*(len(whole) * edge // len(members) for edge in (position, position + 1)))
            out = whole[part]
            if not contributors:
                out.zero_()
            for worker in contributors:
                workspace = host.workspaces[worker]
                factor = workspace.numbers[Number.WEIGHT if bucket.of_buffers else Number.UNIT]
                values = workspace.gradients.flat(bucket.start, bucket.stop, bucket.dtype)[part]
                if worker == contributors[0]:
                    torch.mul(values, factor / attempt.divisor, out=out)
                else:
                    out.add_(values, alpha=factor / attempt.divisor)
            host.post(Flag.SUMMED, mark(serial, number))
            if host.leads:
                host.wait(Flag.SUMMED, mark(serial, number), members, self._check)
                if self._gpus:
                    carried.append(self._carry(self._gpus, whole, algorithm))
                elif communicator.others:  # while the next bucket is summed here
                    travelling.append(communicator.all_reduce(whole, algorithm))
        travelling += [bring_back() for bring_back in carried]
        if self._stream:  # first, since torch waits for NCCL by sleeping a millisecond at a time
            self._stream.synchronize()
        for future in travelling[-1:] if self._stream else travelling:
            future.result()

    def _carry(
        self, gpus: Nccl, whole: torch.Tensor, algorithm: str | None
    ) -> Callable[[], Future[None]]:
        """Begins the sum of a bucket. What it returns brings the result to all the GPUs."""
        summing, communicator = gpus.all_reduce(whole, None), self._communicator
        if not communicator.others:
            return lambda: gpus.all_reduce(whole.zero_(), None)
        staged = whole.to("cpu", copy=True)
        summing.result()  # or it may be what an aborted kernel has left
        crossing = communicator.all_reduce(staged, algorithm)

        def bring_back() -> Future[None]:
            crossing.result()
            return gpus.all_reduce(whole.copy_(staged), None)

        return bring_back

    def _on_stream(self, attempt: Reduce, buckets: list[Bucket], serial: int) -> None:
        with on_stream(self._stream):
            self.reduce(attempt, buckets, serial)

    def _check(self) -> Container[int]:
        if self._stopped:
            raise LinkFailed("the group has been given up")
        return ()
