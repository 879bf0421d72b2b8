"""How this process was started, so that servers and the process itself can start the same way."""

import atexit
import os
import sys
from contextlib import suppress
from typing import NoReturn

from paceline.errors import UsageError

_AGAIN = "_PACELINE_RUNS_AGAIN"  # has the id of the process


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
