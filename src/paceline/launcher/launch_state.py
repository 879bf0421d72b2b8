"""What a launch keeps from one attempt to the next."""

from dataclasses import dataclass, field
from pathlib import Path

from paceline.coordinator.limits import Limit
from paceline.coordinator.messages import Ending
from paceline.launcher.checkpoints import Checkpoints
from paceline.launcher.folder import RunFolder
from paceline.launcher.head_server import HeadServer
from paceline.launcher.job import Edits
from paceline.launcher.processes import Restarts
from paceline.launcher.resizing import Resizing
from paceline.launcher.signals import Signals
from paceline.report.view import View
from paceline.worker.job import Job


@dataclass
class Launch:
    job: Job
    view: View
    signals: Signals
    restarts: Restarts
    edits: Edits
    resizing: Resizing
    folder: RunFolder | None = None
    checkpoints: Checkpoints | None = None
    head_server: HeadServer | None = None
    trained: bool = False
    limits: dict[int, Limit] = field(default_factory=dict)
    # How an earlier launch has finished, by the checkpoint with which it did.
    finished_at: dict[Path | None, Ending] = field(default_factory=dict)

    def tend_folder(self) -> bool:
        """Whether the run has had to move to a new one."""
        if not (self.folder and self.checkpoints and (news := self.folder.tend())):
            return False
        self.view.note(news[0])
        if news[1]:
            self.checkpoints.forget()
        return news[1]
