"""SIGTERM as a notice of preemption: the process lives on until there is a checkpoint."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from paceline.net.loop import background


class NoticeHandler:
    """Has `tell` called on the event loop when SIGTERM comes, from now until `remove`.

    A handler that the script has installed is called first, and if it returns, the notice is the
    script's to deal with. If it calls `sys.exit`, that is `postponed` until the checkpoint.
    """

    def __init__(self, tell: Callable[[], None]) -> None:
        self.postponed: SystemExit | None = None
        self._tell = tell
        self._loop = background()
        self._owner = os.getpid()
        self._earlier = signal.getsignal(signal.SIGTERM)
        heeded = self._earlier == signal.SIG_DFL or callable(self._earlier)
        if heeded and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handle)

    def remove(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:  # a fork of the script's, as in a pool
            signal.signal(number, self._earlier)
            signal.raise_signal(number)
            return
        if callable(self._earlier) and not self.postponed:
            try:
                self._earlier(number, frame)
                return
            except SystemExit as exit:
                self.postponed = exit
        self._loop.soon(self._tell)
