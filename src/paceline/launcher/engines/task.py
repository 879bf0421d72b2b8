"""One of the processes that an engine has started, whichever the engine."""

import atexit
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from paceline.errors import UsageError

_FIRST_PORT, _PORTS = 20_000, 9_000  # below torchrun's own, and those that the kernel hands out
_AGAIN = "_PACELINE_RUNS_AGAIN"  # has the id of the process


@dataclass(frozen=True)
class EngineTask:
    engine: str
    rank: int
    size: int
    local_rank: int
    host: str | None  # of rank 0, unless all are on one machine
    port: int  # of the head server
    key: str  # the same in all tasks of a job, and in no other job's that may meet them
    cores: int | None = None  # its share, if the engine has left the number of threads open
    sole: bool = False  # its exit ends all that it has started, as it is the only task on its node


def port_for(number: int) -> int:
    return _FIRST_PORT + number % _PORTS


def text_in(environment: Mapping[str, str], name: str) -> str:
    if not (text := environment.get(name)):
        raise UsageError(
            f"this process has some of the variables of torchrun or srun, but not {name}. Start "
            "it with one of those, or unset the rest."
        )
    return text


def number_in(environment: Mapping[str, str], name: str, least: int = 0, below: int = 2**63) -> int:
    text = text_in(environment, name)
    if not (text.isdecimal() and least <= int(text) < below):
        bounds = f"from {least}" + (f" to {below - 1}" if below < 2**63 else " up")
        raise UsageError(f"{name} is {text!r}, but must be a whole number {bounds}.")
    return int(text)


class Origin:
    """Made early, since a script may change its directory and its arguments."""

    def __init__(self) -> None:
        self.folder: str | None = None
        with suppress(OSError):  # it has been removed
            self.folder = os.getcwd()
        self._argv = list(sys.argv)
        self._environment = dict(os.environ)
        self.again = os.environ.get(_AGAIN) == str(os.getpid())

    def run_again(self) -> NoReturn:
        """At exit, and in this very process, so that its engine sees none."""
        atexit.unregister(self.run_again)
        atexit._run_exitfuncs()  # which tell the head, and end any data loader's processes
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os.chdir(self.folder or ".")
        os.execve(sys.executable, sys.orig_argv, self._environment | {_AGAIN: str(os.getpid())})

    def script(self) -> tuple[str, bool, list[str]]:
        """The program, whether it is a module, and its arguments."""
        first, *arguments = self._argv or [""]
        if spec := getattr(sys.modules["__main__"], "__spec__", None):
            return spec.name.removesuffix(".__main__"), True, arguments
        if not os.path.isfile(path := self.path(first)):
            raise UsageError(
                "under torchrun or srun, the script must be a file or a module, and not python -c "
                "or standard input, because a server has to run it too."
            )
        return path, False, arguments

    def path(self, name: str) -> str:
        return os.path.join(self.folder or "", os.path.expanduser(name))
