"""The errors that paceline raises. Each message names the cause and, if it can, the fix."""

import traceback


class PacelineError(Exception):
    """Base class of every error that paceline raises on purpose."""


class UsageError(PacelineError):
    """The script or the command line asks for something that would train wrongly or not at all."""


class RunFailed(PacelineError):
    """The run cannot go on, or this process is no longer part of it."""


class StateLost(RunFailed):
    """The only copy of some of the run's state has gone with its process."""


class MemoryShort(StateLost):
    """For want of memory, which a new attempt with lower limits may not lack."""


class WorkerSetAside(RunFailed):
    """This worker is started again at no cost, as it is slow, late or out of memory."""


class ProtocolError(PacelineError):
    """A peer sent something that the wire format does not allow."""


class Damaged(PacelineError):
    """A file of a checkpoint is missing, or is not as it was written."""


class Unreachable(PacelineError, ConnectionError):
    """Nothing has answered at an address, though something may later."""


def headline(error: BaseException) -> str:
    """Any error's type and message, without its notes, as text that UTF-8 can encode."""
    described = traceback.TracebackException(type(error), error, None, compact=True)
    described.__notes__ = None
    *_, last = described.format_exception_only()
    return last.strip().encode(errors="backslashreplace").decode()
