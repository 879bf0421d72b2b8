"""The signals that end a launch."""

import signal
from contextlib import ExitStack

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LAST_CHECKPOINT = 60.0
"""After one of those, the least seconds for which a checkpoint is waited."""


class Signals:
    def __init__(self, stack: ExitStack) -> None:
        self.number: int | None = None  # the first
        self.insistent = False  # Ctrl-C has come on top of it
        for number in ENDINGS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, self._note))

    @property
    def reason(self) -> str | None:
        return f"interrupted by {signal.Signals(self.number).name}" if self.number else None

    def _note(self, number: int, frame: object) -> None:
        self.insistent |= self.number is not None and number == signal.SIGINT
        self.number = self.number or number
