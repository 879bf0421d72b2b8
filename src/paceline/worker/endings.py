"""Ends a run that the script uses without a `with` block, as the end of such a block would."""

import atexit
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_unentered: list[tuple[AbstractContextManager[Any], int]] = []  # at most one, and its process


def register(run: AbstractContextManager[Any]) -> None:
    """A script without a launcher may join again, which ends its earlier run."""
    end()
    _unentered.append((run, os.getpid()))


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


@atexit.register
def _end_at_exit() -> None:
    """Under torchrun or srun. Python tells of an exception, but not of a call of `sys.exit`."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    try:
        end(error or SystemExit(0))
    except SystemExit:
        pass
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
