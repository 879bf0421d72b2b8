"""Tells the user how a process has ended: by its traceback, or by a signal and where that came."""

import signal
from contextlib import suppress

from paceline.coordinator.messages import name_of
from paceline.coordinator.outbox import locate
from paceline.coordinator.status import Status
from paceline.launcher.processes import Process
from paceline.net.messages import Crashed
from paceline.net.shared import host_name
from paceline.report.view import View

_FATAL = "Fatal Python error: "  # begins what `faulthandler` prints
_MOST_FRAMES = 12
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_CLOSED = "its connection closed"


class Crashes:
    """A traceback or a stack is shown once, however many processes have it."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._shown: set[str] = set()

    def read(self, process: Process, line: str, shown: bool) -> None:
        """Keep the fatal stack, if this line of its standard error is part of one."""
        if line.startswith(_FATAL):
            process.stack = []
        elif process.stack is not None and line.startswith("  File "):
            own = "runpy" in line or "/paceline/launcher/" in line
            if not own and len(process.stack) < _MOST_FRAMES:
                process.stack.append(line)
            if shown:
                self._shown.add("\n".join(reversed(process.stack)))

    def show_end(self, process: Process, status: Status | None) -> None:
        self._view.note(_located(f"{process.name} {process.ending}", process, status))
        self.show_stack(process)

    def show_stack(self, process: Process) -> None:
        if process.stack and (text := "\n".join(reversed(process.stack))) not in self._shown:
            self._shown.add(text)
            self._view.output(text, is_error=True)

    def show_traceback(self, process: Process, crash: Crashed, shown: bool) -> None:
        process.crashed = True
        process.set_aside |= crash.set_aside
        if process.log:
            with suppress(OSError):
                process.log.write(crash.text.encode(errors="replace"))
        if not (shown or crash.consequence or crash.text in self._shown):
            self._shown.add(crash.text)
            self._view.note(f"{process.name} raised:")
            self._view.output(crash.text.rstrip(), is_error=True)


def explain(failure: str, process: Process | None) -> str:
    """The coordinator only sees a connection close. The launcher learns how the process ended."""
    if not process or process.status in (None, -signal.SIGTERM):
        return failure
    if not (_CLOSED in failure or process.ending in failure):
        return failure
    failure = failure.replace(_CLOSED, f"it {process.ending}")
    if process.status == -signal.SIGKILL and not (process.cleared or process.vanished):
        return (
            f"{failure}. If nobody has killed it, the kernel may have, for want of memory: see "
            "dmesg, and use micro_batch= or fewer workers on that machine"
        )
    if -(process.status or 0) not in _FAULTS:
        return failure
    where = f" under {process.stack[0].strip().removeprefix('File ')}" if process.stack else ""
    return (
        f"{failure}. That is a crash in native code{where}. Look at the library that is called "
        "there, and at its input. `python -X faulthandler` runs the script alone, with a stack"
    )


def _located(text: str, process: Process, status: Status | None) -> str:
    """The coordinator knows the id of a process on another machine, once that has joined."""
    name = process.name.partition(",")[0]
    if not process.remote:
        return locate(text, {name: (host_name(), process.pid or 0)})
    workers = status.workers if status else []
    return locate(text, {name_of(w.rank): w.process for w in workers if w.process})
