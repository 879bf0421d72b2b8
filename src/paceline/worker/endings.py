"""Ends a run that the script uses without a `with` block, as the end of such a block would."""

import atexit
import dis
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

_unentered: list[tuple[AbstractContextManager[Any], int]] = []  # at most one, and its process


def register(run: AbstractContextManager[Any]) -> None:
    """A script without a launcher may join again, which ends its earlier run."""
    end()
    _unentered.append((run, os.getpid()))
    outermost = [frame for frame, _ in traceback.walk_stack(None)][-1]
    atexit.unregister(_end_at_exit)
    atexit.register(_end_at_exit, outermost)  # now, so that it runs before those that joining added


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
    end()


def _end_at_exit(outermost: FrameType) -> None:
    """Under torchrun or srun. Python tells of an exception here, but not of `sys.exit`. That shows
    in the outermost frame, which has then not reached its return."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    returned = dis.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
    try:
        end(error or (None if returned else SystemExit(0)))
    except SystemExit:
        pass
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
