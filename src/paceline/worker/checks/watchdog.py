"""Notices a script that is stuck, as in a deadlock or on a dead mount, while heartbeats go on.

Time alone cannot tell that from a first compilation or a long validation. So a thread looks at the
script's stack and at the processor time that it uses, and is far more patient with a busy script.
"""

import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Literal

import psutil

from paceline.coordinator.grace import LAST_WORKERS_GRACE
from paceline.coordinator.messages import Stuck
from paceline.coordinator.watch import heartbeat_period
from paceline.linux import children_of

Phase = Literal["piece", "script", "waiting"]
"""A piece like one that the worker has computed before, other code of the script's, or a wait for
the rest of the run, which is never this worker's fault."""

# A phase may stand still for so many timeouts, or so many times its longest so far.
_ALLOWED = {"piece": (4, 20), "script": (20, 10)}
_BUSY = 0.1  # of a core
_BUSY_GRACE = 5  # times as long, in one call that computes
_MOVING_GRACE = 100  # times as long in all, while the stack changes
_REPORTS = (0.5, 1.0, LAST_WORKERS_GRACE)  # of the time allowed

_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    str(Path(__file__).parents[2]),
)

Frames = list[tuple[str, int, str]]


class Watchdog:
    def __init__(self) -> None:
        self._span: tuple[Phase, float] = ("script", time.perf_counter())  # and its start
        self._longest: dict[Phase, float] = {"piece": 0.0, "script": 0.0, "waiting": 0.0}

    def enter(self, phase: Phase) -> Phase:
        """Returns the phase that ends."""
        (ended, start), now = self._span, time.perf_counter()
        self._span = phase, now
        if now - start > self._longest[ended]:
            self._longest[ended] = now - start
        return ended

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        earlier = self.enter(phase)
        try:
            yield
        finally:
            self.enter(earlier)

    @contextmanager
    def watching(self, timeout: float, tell: Callable[[Stuck], None]) -> Iterator[None]:
        """The calling thread."""
        done = threading.Event()
        arguments = threading.get_ident(), timeout, tell, done
        self._span = "script", time.perf_counter()
        threading.Thread(
            target=self._watch, args=arguments, name="paceline-watchdog", daemon=True
        ).start()
        try:
            yield
        finally:
            done.set()

    def _watch(
        self, thread: int, timeout: float, tell: Callable[[Stuck], None], done: threading.Event
    ) -> None:
        """It counts its own ticks, so a process that was suspended is not blamed for that time."""
        period, span, stall = heartbeat_period(timeout), None, _Stall()
        while not done.wait(period):
            if span is not self._span or self._span[0] == "waiting":
                span, stall = self._span, _Stall()
                continue
            timeouts, multiple = _ALLOWED[span[0]]
            longest = max(self._longest["piece"], self._longest[span[0]])
            stall.look(sys._current_frames().get(thread), period)
            overdue = stall.weighed() / max(timeouts * timeout, multiple * longest)
            if stall.reports(overdue) and span is self._span:
                tell(Stuck(stall.seconds, overdue, _formatted(stall.frames)))


class _Stall:
    """One stay in one phase."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.frames: Frames = []
        self._still = 0.0  # seconds since the stack changed. Busy ones count for less
        self._call: FrameType | None = None
        self._used = 0.0
        self._reported = 0

    def look(self, innermost: FrameType | None, seconds: float) -> None:
        """No source is read, since its file system may be what is stuck."""
        stack = list(traceback.walk_stack(innermost))[::-1] if innermost else []
        frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack]
        used = processor_seconds()
        busy = used - self._used > _BUSY * seconds
        self._still += seconds / (_BUSY_GRACE if busy else 1)
        # A loop that waits for each batch is always seen at the same lines, but in another call.
        call = _scripts_call([frame for frame, _ in stack]) if frames == self.frames else None
        if call is None or self._call not in (None, call):
            self._still = 0.0
        self.seconds, self.frames, self._used = self.seconds + seconds, frames, used
        self._call = call

    def weighed(self) -> float:
        return max(self._still, self.seconds / _MOVING_GRACE)

    def reports(self, overdue: float) -> bool:
        """Whether it has passed another of the marks at which the coordinator is told."""
        before, self._reported = self._reported, sum(overdue >= mark for mark in _REPORTS)
        return self._reported > before


def _scripts_call(stack: list[FrameType]) -> FrameType | None:
    """The latest call that the script's own code has made. A library may poll within it."""
    own = [
        n for n, frame in enumerate(stack) if not frame.f_code.co_filename.startswith(_LIBRARIES)
    ]
    return stack[min(max(own, default=0) + 1, len(stack) - 1)] if stack else None


def _formatted(frames: Frames) -> str:
    """Without the launcher's frames, which lie around the script's."""
    outer = [n for n, (_, _, name) in enumerate(frames) if name in ("run_script", "_run_code")]
    shown = frames[max(outer, default=-1) + 1 :]
    return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in shown)


def processor_seconds() -> float:
    """Used so far by this process and all that it has started, such as loaders and compilers."""
    seconds, pending = 0.0, children_of("self")
    while pending:
        pid = pending.pop()
        with suppress(psutil.Error):  # it has ended
            seconds += sum(psutil.Process(pid).cpu_times()[:4])  # with its ended children
        pending += children_of(pid)
    own = os.times()
    return time.process_time() + own.children_user + own.children_system + seconds
