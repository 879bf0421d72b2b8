"""Sums the group's gradients into each host's scratch, a bucket at a time, on a thread.

The workers of a host each sum a slice of the bucket. Their leader then sums it with the other
leaders, in place, where all of the host can read it.

With NCCL all of that is queued on a CUDA stream of its own. On the script's stream, a wait for a
peer would hold up backward, and a wait for a dead one would keep the worker from hearing of it.
"""

import queue
import threading
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

from paceline.comm.allreduce.buckets import Bucket
from paceline.comm.allreduce.host import Flag, Host, Number, mark
from paceline.comm.allreduce.wire import Wire
from paceline.coordinator.rounds import Reduce
from paceline.errors import PacelineError


class _Stopped(Exception):
    pass


class Reducer:
    """Runs attempts in order. `report` hears of each that the leader ends, and of any failure."""

    def __init__(
        self, host: Host, wire: Wire | None, report: Callable[[int, str | None], None]
    ) -> None:
        self._host = host
        self._wire = wire
        self._report = report
        self._attempts: queue.SimpleQueue[tuple[Reduce, list[Bucket]] | None] = queue.SimpleQueue()
        self._stopped = False
        self._stream: torch.cuda.Stream | None = None
        if host.mine.total.memory.is_cuda:
            self._stream = torch.cuda.Stream(host.mine.total.memory.device)
            for block in (host.mine.gradients, host.mine.total):  # it may outlast the group
                block.memory.record_stream(self._stream)
        self._sender = ThreadPoolExecutor(1, "paceline-sender")
        self.thread = threading.Thread(target=self._serve, name="paceline-reducer", daemon=True)
        self.thread.start()

    def start(self, attempt: Reduce, buckets: list[Bucket]) -> None:
        self.follow()  # the last step may still be reading the scratch
        self._attempts.put((attempt, buckets))

    def follow(self) -> None:
        """Sum nothing more until the GPU has done what the calling thread has asked of it."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def stop(self) -> None:
        self._stopped = True
        self._attempts.put(None)
        self._host.wake()

    def reduce(self, attempt: Reduce, buckets: list[Bucket]) -> None:
        host, serial = self._host, attempt.attempt
        members, total = host.members, host.leader.total
        contributors = [worker for worker in members if worker in attempt.workers]
        # Nobody may write the scratch while another still uses what the last attempt left there.
        host.post(Flag.BEGAN, serial)
        host.wait(Flag.BEGAN, serial, members, self._check)
        position = members.index(host.rank)
        travelling = []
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
                if self._wire and (self._stream or len(buckets) == 1):
                    self._wire.allreduce(whole, wait=number == len(buckets))
                elif self._wire:  # while the next bucket is summed here
                    travelling.append(self._sender.submit(self._wire.allreduce, whole))
        for future in travelling:
            future.result()
        if self._stream:
            self._stream.synchronize()

    def _serve(self) -> None:
        with self._sender, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            self._take_attempts()

    def _take_attempts(self) -> None:
        while (job := self._attempts.get()) and not self._stopped:
            try:
                self.reduce(*job)
            except _Stopped:
                return
            except (PacelineError, RuntimeError) as error:
                self._report(job[0].attempt, str(error))
                return
            if self._host.leads:
                self._report(job[0].attempt, None)

    def _check(self) -> Container[int]:
        if self._stopped:
            raise _Stopped
        return ()
