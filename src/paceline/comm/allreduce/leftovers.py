"""Threads that a worker must see to their end.

Gloo aborts the process if a thread frees a group while the interpreter exits.
"""

import threading

from paceline.comm.allreduce.wire import Wire

_LAST_WAIT = 2.0  # seconds, for threads that are giving up connections


class Leftovers:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def keep(self, thread: threading.Thread) -> None:
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def retire(self, wire: Wire | None) -> None:
        if wire:
            thread = threading.Thread(target=wire.abandon, name="paceline-retire", daemon=True)
            thread.start()
            self.keep(thread)

    def join(self) -> None:
        for thread in self._threads:
            thread.join(_LAST_WAIT)
