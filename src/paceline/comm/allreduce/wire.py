"""The connections between the hosts' leaders: a bare gloo or NCCL group that can be given up.

It is not registered with `torch.distributed`, so a script's own use of that is left alone.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline.comm.allreduce.executor import AllreduceFailed, Executor
from paceline.comm.allreduce.partition_detector import LAG, PartitionDetector
from paceline.net import keepalive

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


class Wire:
    """Connects on a thread, and calls `done` once: with None, or with why it could not."""

    def __init__(
        self,
        store: Rendezvous,
        position: int,
        size: int,
        interface: str | torch.device,
        algorithm: str | None,
        patience: float,
        done: Callable[[str | None], None],
    ) -> None:
        self.store = store
        self._executor: Executor | None = None
        self._patience = patience
        self._partition_detector: PartitionDetector | None = None
        self._abandoned = False
        self._lock = threading.Lock()

        def connect() -> None:
            try:
                executor = Executor(form_backend(store, position, size, interface), algorithm)
            except RuntimeError as error:
                done(str(error))
                return
            finally:
                self._timer.cancel()
            with self._lock:
                if self._abandoned:
                    executor.abort()
                    return
                self._executor = executor
            done(None)

        longest = patience + LAG  # the partition detector can say who is to blame
        self._timer = threading.Timer(longest, done, [f"no connection within {longest:g} s"])
        self._timer.daemon = True
        self._timer.start()
        self.thread = threading.Thread(target=connect, name="paceline-connect", daemon=True)
        self.thread.start()

    def watch(
        self, host: str, rank: int, leaders: list[int], report: Callable[[list[int]], None]
    ) -> None:
        if keepalive.needed(host):
            self._partition_detector = PartitionDetector(
                self.store, host, rank, leaders, self._patience, report
            )

    def allreduce(self, flat: torch.Tensor, wait: bool = True) -> None:
        real = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        self._connected().allreduce(real, wait)

    def trade(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> None:
        self._connected().trade(sends, receives)

    def abandon(self) -> None:
        """Fail whatever is pending, and free the group. It may block, so call it on a thread."""
        self._timer.cancel()
        self.store.abandon()
        if self._partition_detector:
            self._partition_detector.close()
        with self._lock:
            self._abandoned = True
            executor, self._executor = self._executor, None
        if executor:
            executor.abort()

    def _connected(self) -> Executor:
        if (executor := self._executor) is None:
            raise AllreduceFailed("the group has been given up")
        return executor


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


def form_backend(
    store: Rendezvous, position: int, size: int, interface: str | torch.device, sockets: int = 1
) -> Any:
    backends: Any = dist
    if isinstance(interface, torch.device):
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = _FOREVER
        with torch.cuda.device(interface), torch.cuda.stream(torch.cuda.Stream(interface)):
            with _environment(_NCCL_SETTINGS):
                group = backends.ProcessGroupNCCL(store, position, size, options)
            group.allreduce([torch.zeros(1, device=interface)]).wait()  # connects
        return group
    options = backends.ProcessGroupGloo._Options()
    create = backends.ProcessGroupGloo.create_device
    options._devices = [create(hostname=interface) for _ in range(sockets)]
    options._timeout = _FOREVER
    return backends.ProcessGroupGloo(store, position, size, options)
