"""Keeps a `DataLoader`'s processes alive through a SIGTERM that goes to every process.

If one died of it, torch would raise in its worker before the last checkpoint had been written.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawValue
from typing import Any

from paceline.torch_internals import signal_handling

flag: Any = None
"""In shared memory. True while loader processes are to ignore the signal."""


@contextmanager
def ignored_in_loaders() -> Iterator[None]:
    """It covers every loader that forks within the block, the script's own for validation too."""
    global flag
    install_torchs = signal_handling._set_worker_signal_handlers

    def install_both() -> None:
        install_torchs()
        install(flag)

    flag = RawValue("b") if flag is None else flag
    flag.value = True
    signal_handling._set_worker_signal_handlers = install_both
    try:
        yield
    finally:
        flag.value = False  # at exit, `multiprocessing` ends them with the same signal
        signal_handling._set_worker_signal_handlers = install_torchs


def install(ignoring: Any) -> None:
    """In a loader's process, with its worker's `flag`."""
    if ignoring is not None:
        signal.signal(signal.SIGTERM, lambda *_: ignoring.value or os._exit(0))


@contextmanager
def deaths_unreported() -> Iterator[None]:
    """Torch raises from a handler of SIGCHLD, which would cut a worker's last message short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)
