"""Runs allreduce schedules over the point-to-point calls of a ``torch.distributed`` backend.

NCCL gets one coalesced batch a step, and pipelines inside it. Gloo needs more care. It sends a
message only once the receiver has announced a matching receive, and that announcement shares a
socket with the receiver's own bulk data. Run step by step, the two directions of a link end up
taking turns. So on gloo the steps dissolve into a stream of segments:

    receives   ... summed | awaited | posted, up to _WINDOW ahead ............ |
    sends      ... posted, up to plans._LEAD ahead  | held back

Holding sends back keeps the queue in front of an announcement short, and the wider window has the
announcement arrive well before the peer wants to send.

Gloo also cannot be interrupted. Closing a connection fails the messages that have not started, but
a wait for one that is half-way across lasts until the group's timeout, even if the peer has died.
So the waiting is done on a thread that the caller can leave behind.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch.distributed import Work

from paceline.comm.allreduce.plans import (
    NATIVE,
    TransferPlan,
    default_algorithm,
    plan_for,
    schedule_for,
)
from paceline.comm.allreduce.schedules import SCHEDULES, Transfer
from paceline.comm.allreduce.waiter import Waiter
from paceline.errors import PacelineError, UsageError

_SEGMENT_BYTES = 256 * 1024
_WINDOW = 16

# Messages between two ranks match in the order posted, so one tag serves them all.
_DATA_TAG = 0x5041
_NEVER_SENT_TAG = 0x5042


class AllreduceFailed(PacelineError):
    """A peer died, timed out or gave up. The sum is lost, and the group cannot be used again."""


class Executor:
    """Sums tensors over a group.

    All ranks must name the same algorithm and pass tensors of the same lengths and dtypes in the
    same order, one call at a time.

    Args:
        group: a bare backend, such as a ``ProcessGroupGloo`` or a ``ProcessGroupNCCL``. Its timeout
            bounds the wait for a lost peer if nobody calls ``abort``.
        algorithm: a key of ``SCHEDULES``, or ``"native"`` for the backend's own collective.
            ``None`` means native on NCCL, and on gloo asks ``default_algorithm`` for each tensor.
    """

    def __init__(self, group: Any, algorithm: str | None = None) -> None:
        if algorithm not in (None, NATIVE, *SCHEDULES):
            raise UsageError(
                f"unknown allreduce algorithm {algorithm!r}; "
                f"choose from {', '.join([*SCHEDULES, NATIVE])}"
            )
        nccl = group.supports_coalescing
        self._algorithm = NATIVE if nccl and algorithm is None else algorithm
        self._group = group
        self._size = group.size()
        self._runner = _Batches(group) if nccl else _Stream(group)
        self._aborted = False

    def allreduce(self, flat: torch.Tensor, wait: bool = True) -> None:
        """Replace the contiguous, one-dimensional ``flat`` with its sum over the group.

        Every rank gets the same bits. Partial sums are rounded to the tensor's dtype.

        Args:
            wait: if false, NCCL only queues the sum on the current stream, and a failure shows in
                the next call that waits. Torch waits by sleeping a millisecond at a time.

        Raises:
            AllreduceFailed: if a peer is lost or ``abort`` is called. The group is aborted. The
                backend may not have let go of ``flat``, so use another tensor from then on.
        """
        if flat.dim() != 1 or not flat.is_contiguous():
            raise UsageError(
                f"allreduce needs a contiguous one-dimensional tensor, not shape "
                f"{tuple(flat.shape)} with strides {flat.stride()}; copy it into a flat buffer"
            )
        if self._aborted:
            raise AllreduceFailed("this group has been aborted; form a new one")
        algorithm = self._algorithm or default_algorithm(flat.nbytes, self._size)
        try:
            work = self._runner.run(flat.detach(), algorithm)
            if work is not None and wait:
                # A plain wait only orders streams. With a timeout it blocks and reports failure.
                work.wait(self._group.options._timeout)
        except RuntimeError as error:
            self.abort()
            raise AllreduceFailed(f"{algorithm} allreduce failed: {error}") from error
        except (KeyboardInterrupt, SystemExit):
            self.abort()
            raise
        if self._aborted:  # An aborted NCCL kernel ends as if it had finished.
            raise AllreduceFailed(f"{algorithm} allreduce failed: the group was aborted")

    def trade(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> None:
        """Send and receive one tensor for each of some ranks, all at once. Only for gloo.

        Raises:
            AllreduceFailed: as for ``allreduce``, and none of the tensors may be used again.
        """
        assert isinstance(self._runner, _Stream)
        if self._aborted:
            raise AllreduceFailed("this group has been aborted; form a new one")
        try:
            self._runner.trade(sends, receives)
        except RuntimeError as error:
            self.abort()
            raise AllreduceFailed(f"a transfer failed: {error}") from error

    def abort(self) -> None:
        """Close the group's connections, and fail the allreduce in progress and all later ones.

        Any thread may call this, any number of times. Peers that wait for this rank usually fail
        too, but one that is caught in the middle of a message needs its own ``abort``.
        """
        self._aborted = True
        self._runner.abort()


def message_sizes(
    algorithm: str, rank: int, size: int, flat: torch.Tensor
) -> tuple[list[int], list[int]]:
    """The bytes in each message that a rank sends, and receives, to sum ``flat`` over gloo."""
    width = flat.element_size()
    plan = plan_for(algorithm, rank, size, len(flat), _SEGMENT_BYTES // width)
    sent = [transfer.length * width for transfer, _ in plan.sends]
    return sent, [transfer.length * width for transfer, _ in plan.receives]


class _Stream:
    """Runs schedules on gloo, a segment at a time, with ``_WINDOW`` segments of scratch."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._rank, self._size = group.rank(), group.size()
        self._waiter = Waiter()
        self._scratch = torch.empty(_WINDOW, _SEGMENT_BYTES, dtype=torch.uint8, device="cpu")
        # Kept here so that after a failure they, and their buffers, outlive the connections.
        self._sending: deque[Work] = deque()
        self._receiving: deque[tuple[Work, torch.Tensor]] = deque()

    def run(self, flat: torch.Tensor, algorithm: str) -> None:
        if flat.device.type != "cpu":
            raise UsageError(
                f"gloo cannot send from {flat.device}; move the tensor to the CPU or use NCCL"
            )
        if self._size == 1 or not len(flat):
            return
        if algorithm == NATIVE:
            self._waiter.call(lambda: self._group.allreduce([flat]).wait())
        else:
            segment = _SEGMENT_BYTES // flat.element_size()
            plan = plan_for(algorithm, self._rank, self._size, len(flat), segment)
            self._waiter.call(partial(self._follow, plan, flat))

    def trade(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> None:
        def run() -> None:
            for peer, buffer in receives.items():  # first, so that no announcement is behind data
                self._receiving.append((self._group.recv([buffer], peer, _DATA_TAG), buffer))
            for peer, buffer in sends.items():
                self._sending.append(self._group.send([buffer], peer, _DATA_TAG))
            while self._receiving:
                self._receiving[0][0].wait()
                self._receiving.popleft()
            while self._sending:
                self._sending[0].wait()
                self._sending.popleft()

        self._waiter.call(run)

    @torch.inference_mode()  # The caller's mode does not reach this thread; this one takes any.
    def _follow(self, plan: TransferPlan, flat: torch.Tensor) -> None:
        slots = self._scratch.view(flat.dtype)
        posted = 0

        def post_receive(index: int) -> None:
            transfer, _ = plan.receives[index]
            if transfer.add:
                buffer = slots[index % _WINDOW, : transfer.length]
            else:
                buffer = flat[transfer.start : transfer.stop]
            self._receiving.append((self._group.recv([buffer], transfer.peer, _DATA_TAG), buffer))

        def post_sends(received: int) -> None:
            nonlocal posted
            while posted < len(plan.sends) and plan.sends[posted][1] <= received:
                transfer, _ = plan.sends[posted]
                buffer = flat[transfer.start : transfer.stop]
                self._sending.append(self._group.send([buffer], transfer.peer, _DATA_TAG))
                posted += 1

        def finish_sends(count: int) -> None:
            while posted - len(self._sending) < count:
                self._sending[0].wait()
                self._sending.popleft()

        for index in range(min(_WINDOW, len(plan.receives))):
            post_receive(index)
        post_sends(received=0)
        for index, (transfer, sends_before) in enumerate(plan.receives):
            work, buffer = self._receiving[0]
            work.wait()
            self._receiving.popleft()
            if transfer.add:
                finish_sends(sends_before)
                flat[transfer.start : transfer.stop].add_(buffer)
            if index + _WINDOW < len(plan.receives):
                post_receive(index + _WINDOW)
            post_sends(received=index + 1)
        finish_sends(len(plan.sends))

    def abort(self) -> None:
        # Gloo's own abort() leaves operations pending. But when a wait times out, gloo closes all
        # the group's connections. Posting fails on one that is closed already, so try every peer.
        # A group has one set of connections for each of its devices, and the tag picks the set.
        nothing = torch.empty(1, device="cpu")
        for tag in range(_NEVER_SENT_TAG, _NEVER_SENT_TAG + len(self._group.options._devices)):
            for peer in set(range(self._size)) - {self._rank}:
                with suppress(RuntimeError):
                    self._group.recv([nothing], peer, tag).wait(timedelta(milliseconds=1))
        self._waiter.abandon()


class _Batches:
    """Runs schedules on NCCL, where a send and a receive posted apart would block each other."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self._connected = False

    def run(self, flat: torch.Tensor, algorithm: str) -> Work | None:
        # The current device belongs to the thread, and the caller's thread may never have set it.
        with torch.cuda.device(flat.device) if flat.is_cuda else nullcontext():
            work = None
            if algorithm == NATIVE:
                work = self._group.allreduce([flat])
                work.wait()
            else:
                if not self._connected:
                    # The first call builds the communicator and needs all ranks; a step may not.
                    self._group.allreduce([flat.new_zeros(1)]).wait()
                    self._connected = True
                for step in schedule_for(
                    algorithm, self._group.rank(), self._group.size(), len(flat)
                ):
                    work = self._run_step(flat, step.sends, step.receives)
            return work

    def abort(self) -> None:
        self._group.abort()

    def _run_step(
        self, flat: torch.Tensor, sends: tuple[Transfer, ...], receives: tuple[Transfer, ...]
    ) -> Work:
        lengths = [transfer.length if transfer.add else 0 for transfer in receives]
        size = sum(lengths) * flat.element_size()
        if len(self._scratch) < size or self._scratch.device != flat.device:
            self._scratch = torch.empty(size, dtype=torch.uint8, device=flat.device)
        slots = self._scratch[:size].view(flat.dtype).split(lengths) if size else ()

        self._group._start_coalescing()
        for transfer in sends:
            self._group.send([flat[transfer.start : transfer.stop]], transfer.peer, _DATA_TAG)
        for index, transfer in enumerate(receives):
            buffer = slots[index] if transfer.add else flat[transfer.start : transfer.stop]
            self._group.recv([buffer], transfer.peer, _DATA_TAG)
        work = self._group._end_coalescing()
        work.wait()

        for index, transfer in enumerate(receives):
            if transfer.add:
                flat[transfer.start : transfer.stop].add_(slots[index])
        return work
