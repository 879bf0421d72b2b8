"""Each process reads the script when it starts, so one that starts late may run another."""

from paceline.launcher.job import describe_script
from paceline.report.view import View


class Edits:
    """Sees only the script's own file, and not what that imports."""

    def __init__(self, program: str, is_module: bool, view: View) -> None:
        self._program = program
        self._is_module = is_module
        self._view = view
        self._known = self._digest()

    def remark(self, name: str) -> None:
        """Before the process `name` starts on this machine. Each edit is told once."""
        if (digest := self._digest()) != self._known:
            self._known = digest
            self._view.note(
                f"warning: {self._program} has been edited since the run began. From {name} on, "
                "processes that start run the new text, and any others keep to the old"
            )

    def _digest(self) -> str | None:
        return describe_script(self._program, self._is_module, []).digest
