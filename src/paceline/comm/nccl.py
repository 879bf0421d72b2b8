"""The communicator's back end for tensors on GPUs: a bare NCCL group that can be given up.

It is not registered with `torch.distributed`, so a script's own use of that is left alone.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline.comm.schedules import SCHEDULES, Step, schedule_for
from paceline.net.peer_state import LinkFailed
from paceline.state.devices import on_stream, side_stream

_TAG = 0x5041
_LAST_WAIT = 2.0  # seconds
_START = 5.0  # beyond the timeout

# A peer may be in the script's own code for hours. The coordinator decides who is dead.
_FOREVER = timedelta(days=30)

# By default torch's watchdog ends a process whose peer has died, after a minute's wait for dumps.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # abort the group, and no more
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_environment_lock = threading.Lock()


class Rendezvous(dist.Store):
    """A store whose entries travel through the coordinator, so that it needs no port."""

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._abandoned = False

    def deliver(self, key: str, value: bytes) -> None:
        with self._changed:
            self._entries[key] = value
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()

    def set(self, key: str, value: Any) -> None:
        self._publish(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:  # type: ignore[override]
        with self._changed:
            self._changed.wait_for(lambda: self._abandoned or self.check(keys))
            if not self.check(keys):
                raise RuntimeError("the group was given up while it formed")


class Nccl:
    """Args:
    form: makes the group. It runs on a thread, and `connected` has its outcome.
    """

    def __init__(
        self, store: Rendezvous, form: Callable[[], Any], timeout: float, device: torch.device
    ) -> None:
        self.store = store
        self._device = device
        # For what comes from the host. On the script's stream it would hold up backward.
        self._stream = side_stream(device)
        self.connected: Future[None] = Future()
        self._group: Any = None
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self._aborted = False
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        patience = timeout + _START
        self._timer = threading.Timer(patience, self._conclude, [f"no answer in {patience:g} s"])
        self._timer.daemon = True
        self._timer.start()
        self._start(self._connect, form)

    def all_reduce(self, flat: torch.Tensor, algorithm: str | None) -> Future[None]:
        """Queue the sum on the current stream. Only the future's `result` blocks the thread."""
        # The current device belongs to the thread, and the caller's thread may never have set it.
        with self._guarded(), torch.accelerator.device_index(flat.device.index):
            group, work = self._group, None
            if algorithm in SCHEDULES:
                for step in schedule_for(algorithm, group.rank(), group.size(), len(flat)):
                    work = self._run_step(flat, step)
            else:
                work = group.allreduce([flat])
                work.wait()

        def wait() -> None:
            # A plain wait only orders streams. With a timeout it blocks and reports failure.
            with self._guarded():
                if work is not None:
                    work.wait(_FOREVER)

        return _Queued(wait)

    def all_reduce_from_host(self, flat: torch.Tensor, algorithm: str | None) -> None:
        """It blocks, like the next."""
        with on_stream(self._stream):
            staged = flat.to(self._device, copy=True)
            self.all_reduce(staged, algorithm).result()
            flat.copy_(staged)

    def all_to_all(self, parcels: Sequence[memoryview]) -> list[memoryview]:
        sizes, ones = [len(parcel) for parcel in parcels], [1] * len(parcels)
        data = torch.frombuffer(bytearray().join([*parcels, b"!"]), dtype=torch.uint8)[:-1]
        with on_stream(self._stream):
            lengths = self._swap(torch.tensor(sizes, device="cpu"), ones, ones).tolist()
            return [each.numpy().data for each in self._swap(data, sizes, lengths).split(lengths)]

    def _swap(self, data: torch.Tensor, sizes: list[int], lengths: list[int]) -> torch.Tensor:
        received = torch.empty(sum(lengths), dtype=data.dtype, device=self._device)
        with self._guarded():
            work = self._group.alltoall_base(received, data.to(self._device), lengths, sizes)
            work.wait(_FOREVER)
            return received.cpu()

    def abort(self) -> None:
        """It returns at once, although NCCL may take a while."""
        self.store.abandon()
        with self._lock:
            aborted, self._aborted = self._aborted, True
            if self._group and not aborted:
                self._start(self._group.abort)

    def join(self) -> None:
        for thread in self._threads:
            thread.join(_LAST_WAIT)

    def _start(self, target: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=target, args=arguments, name="paceline-nccl", daemon=True)
        self._threads.append(thread)
        thread.start()

    def _connect(self, form: Callable[[], Any]) -> None:
        try:
            group = form()
        except RuntimeError as error:
            self._conclude(str(error))
            return
        with self._lock:
            self._group, aborted = group, self._aborted
        if aborted:
            group.abort()
        self._conclude(None)

    def _conclude(self, failure: str | None) -> None:
        self._timer.cancel()
        with suppress(InvalidStateError):
            if failure:
                self.connected.set_exception(LinkFailed(f"NCCL could not connect: {failure}"))
            else:
                self.connected.set_result(None)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        self._require_alive()
        try:
            yield
        except RuntimeError as error:
            self.abort()
            raise LinkFailed(f"NCCL failed: {error}") from error
        self._require_alive()  # an aborted kernel ends as if it had finished

    def _require_alive(self) -> None:
        if self._aborted:
            raise LinkFailed("the group has been given up")

    def _run_step(self, flat: torch.Tensor, step: Step) -> Any:
        """In one batch, since a send and a receive that are posted apart block each other."""
        lengths = [transfer.length if transfer.add else 0 for transfer in step.receives]
        size = sum(lengths) * flat.element_size()
        if len(self._scratch) < size or self._scratch.device != flat.device:
            self._scratch = torch.empty(size, dtype=torch.uint8, device=flat.device)
        slots = self._scratch[:size].view(flat.dtype).split(lengths) if size else ()

        self._group._start_coalescing()
        for transfer in step.sends:
            self._group.send([flat[transfer.start : transfer.stop]], transfer.peer, _TAG)
        for index, transfer in enumerate(step.receives):
            buffer = slots[index] if transfer.add else flat[transfer.start : transfer.stop]
            self._group.recv([buffer], transfer.peer, _TAG)
        work = self._group._end_coalescing()
        work.wait()

        for index, transfer in enumerate(step.receives):
            if transfer.add:
                flat[transfer.start : transfer.stop].add_(slots[index])
        return work


class _Queued(Future[None]):
    """Work on a stream. Torch waits by sleeping a millisecond at a time, so wait for the last."""

    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__()
        self._wait = wait

    def result(self, timeout: float | None = None) -> None:
        self._wait()


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Torch takes these only from there, as a group is made. A script's own groups keep theirs."""
    with _environment_lock:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def form_group(store: Rendezvous, position: int, size: int, device: torch.device) -> Any:
    backends: Any = dist
    options = backends.ProcessGroupNCCL.Options()
    options._timeout = _FOREVER
    with on_stream(torch.cuda.Stream(device)):
        with _environment(_NCCL_SETTINGS):
            group = backends.ProcessGroupNCCL(store, position, size, options)
        group.allreduce([torch.zeros(1, device=device)]).wait()  # connects
    return group
