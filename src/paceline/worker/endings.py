"""Ends a run that the script uses without a `with` block, as the end of such a block would."""

import dis
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any

from paceline.errors import UsageError, WorkerSetAside

_unentered: list[tuple[AbstractContextManager[Any], int]] = []  # at most one, and its process
_last: list[tuple[Callable[[], None], int]] = []  # calls for the script's end, and their process


def after_script(call: Callable[[], None]) -> None:
    """Call it once the script has ended, and its run too."""
    _last.append((call, os.getpid()))
    threading._register_atexit(_make_last_calls)  # type: ignore[attr-defined]


def register(run: AbstractContextManager[Any], launched: bool) -> None:
    """A script without a launcher may join again, which ends its earlier run."""
    with suppress(UsageError):  # which the script has been given already
        end()
    _unentered.append((run, os.getpid()))
    if not launched:
        return
    outermost = [frame for frame, _ in traceback.walk_stack(None)][-1]
    # These run before those of `atexit`, which part from the head, and may still start threads.
    threading._register_atexit(_end_at_exit, outermost)  # type: ignore[attr-defined]


def forget(run: object) -> None:
    """The script has entered it."""
    _unentered[:] = [entry for entry in _unentered if entry[0] is not run]


def end(error: BaseException | None = None) -> None:
    run, pid = _unentered.pop() if _unentered else (None, 0)
    if run and pid == os.getpid():
        run.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)


@contextmanager
def ending_the_run() -> Iterator[None]:
    """Around a script that a launcher runs."""
    try:
        yield
    except BaseException as error:
        end(error)
        raise
    else:
        end()
    finally:
        _make_last_calls()


def is_breaking(generator: FrameType) -> bool:
    """In a generator that is being closed: whether that is surely by `break` or `return`.

    If not, it may be by `sys.exit`, with which a worker only leaves the run.
    """
    frame: FrameType | None = generator
    while frame and (frame.f_code.co_flags & inspect.CO_GENERATOR or _is_plumbing(frame)):
        frame = frame.f_back
    return frame is not None and _instruction(frame) in ("POP_TOP", "POP_ITER")


def _make_last_calls() -> None:
    while _last:
        call, pid = _last.pop()
        if pid == os.getpid():
            call()


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("paceline.worker", "contextlib"))


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _end_at_exit(outermost: FrameType) -> None:
    """Under torchrun or srun. Python tells of an exception here, but not of `sys.exit`. That shows
    in the outermost frame, which has then not reached its return."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    returned = _instruction(outermost).startswith("RETURN")
    try:
        end(error or (None if returned else SystemExit(0)))
    except SystemExit:
        pass
    except WorkerSetAside as verdict:
        sys.excepthook(WorkerSetAside, verdict, None)
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
