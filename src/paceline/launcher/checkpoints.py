"""The launcher's part in checkpoints: it seals those that are whole, and finds the newest."""

from pathlib import Path
from typing import Any

from paceline.errors import UsageError
from paceline.launcher.folder import RunFolder
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.recovery.checkpoint.manifest import cursor_of
from paceline.report.view import View


class Checkpoints:
    def __init__(self, folder: RunFolder, view: View) -> None:
        self.newest: Path | None = None
        self.steps = 0  # of the newest
        self.trouble: str | None = None  # why the latest attempt could not be written
        self._abandoned = False  # the latest attempt lost a writer
        self._folder = folder
        self._checkpoint_dir = CheckpointDir(folder.handle / "checkpoints")
        self._view = view

    def find(self) -> None:
        """Look for the newest that is whole."""
        try:
            found = self._checkpoint_dir.newest(
                lambda text: self._view.note(self._folder.shown(text))
            )
        except UsageError as error:
            raise UsageError(self._folder.shown(str(error))) from None
        self.newest, self.steps = (found.path, cursor_of(found.path).steps) if found else (None, 0)

    def prepare(self) -> None:
        self._abandoned = False
        try:
            self._checkpoint_dir.prepare()
        except OSError as error:
            path = self._folder.path / "checkpoints"
            raise UsageError(f"{path} cannot be written: {error.strerror}.") from None

    def forget(self) -> None:
        self.newest, self.steps = None, 0

    def conclude(self, event: dict[str, Any]) -> list[dict[str, Any]]:
        """Take the coordinator's `saved` or `unsaved`. Returns the events for the log."""
        token, reason = event["token"], event.get("reason")
        self._abandoned = event["event"] == "unsaved" and reason is None
        if event["event"] == "saved":
            steps = event["cursor"]["steps"]
            try:
                path = self._checkpoint_dir.seal(token, steps, event["files"], event["cursor"])
            except OSError as error:
                reason = error.strerror
            else:
                self.newest, self.steps, self.trouble = path, steps, None
                fields = {"time": event["time"], "steps": steps, "name": path.name}
                return [{"event": "checkpoint", **fields}]
        self._checkpoint_dir.discard(token)
        self.trouble = reason
        if reason is None:  # its writer was lost, and another attempt follows if a pass does
            return []
        return [self._remark(event, f"a checkpoint could not be written ({reason})")]

    def close(self, end: dict[str, Any]) -> list[dict[str, Any]]:
        """Take the coordinator's `end`. Returns the events for the log."""
        if not (self._abandoned and end["finished"]):
            return [end]
        text = "the last checkpoint could not be written (a process was lost while writing it)"
        return [self._remark(end, text), end]

    def _remark(self, event: dict[str, Any], text: str) -> dict[str, Any]:
        kept = f"that of step {self.steps:,} is kept" if self.newest else "there is none so far"
        return {"event": "remark", "time": event["time"], "text": f"{text}; {kept}"}
