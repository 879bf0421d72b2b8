"""How this process was started, so that the head can start servers in the same way."""

import os
import sys
from contextlib import suppress

from paceline.errors import UsageError


class Origin:
    """Made early, since a script may change its directory and its arguments."""

    def __init__(self) -> None:
        self.folder: str | None = None
        with suppress(OSError):  # it has been removed
            self.folder = os.getcwd()
        self._argv = list(sys.argv)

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
