"""A wait for gloo, which cannot be interrupted, that its caller can walk away from."""

import weakref
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

_UNWIND_SECONDS = 0.1


class Waiter:
    """Makes blocking calls on a daemon thread, so that the caller can stop waiting for them.

    A call that is left behind keeps its group alive. That spares other threads the group's
    destructor, which blocks for as long as a collective is pending.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._thread = Thread(
            target=self._serve,
            args=(self._calls, self._outcomes),
            name="paceline-allreduce",
            daemon=True,
        )
        self._thread.start()
        weakref.finalize(self, self._calls.put, None)

    def call(self, function: Callable[[], None]) -> None:
        self._calls.put(function)
        if (error := self._outcomes.get()) is not None:
            try:
                raise error
            finally:
                del error  # A cycle through this frame would hold the group until a collection.

    def abandon(self) -> None:
        """Fail the call in progress, or else the next one, and end the thread when it is free."""
        self._calls.put(None)
        # A thread that returns from torch while the interpreter exits takes the process down with
        # SIGABRT. So give it time to come out, unless it is stuck.
        self._thread.join(_UNWIND_SECONDS)
        self._outcomes.put(RuntimeError("the group was aborted"))

    @staticmethod
    def _serve(
        calls: SimpleQueue[Callable[[], None] | None], outcomes: SimpleQueue[Exception | None]
    ) -> None:
        while (function := calls.get()) is not None:
            try:
                function()
            except Exception as error:
                del function
                outcomes.put(error)
            else:
                del function  # Before the caller goes on: it decides when the group is destroyed.
                outcomes.put(None)
