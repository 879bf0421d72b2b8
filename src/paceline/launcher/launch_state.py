"""What a launch keeps from one attempt to the next."""

import math
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.coordinator.limits import Limit
from paceline.coordinator.messages import Ending, Heartbeat, Message, server_address
from paceline.coordinator.pauses import PREEMPTED, Halt, Notice, SaveSoon
from paceline.coordinator.status import Outcome, Status
from paceline.errors import RunFailed
from paceline.launcher import machine
from paceline.launcher.checkpoints import Checkpoints
from paceline.launcher.coordinators import Coordinators, succession_of
from paceline.launcher.crashes import Crashes, explain
from paceline.launcher.folder import RunFolder
from paceline.launcher.groups import Groups
from paceline.launcher.head_server import HeadServer
from paceline.launcher.job import Edits, ProcessSpec
from paceline.launcher.processes import Process, Processes, Restarts
from paceline.launcher.remotes import Remotes
from paceline.launcher.resizing import Resizing
from paceline.launcher.servers import Servers
from paceline.launcher.signals import LAST_CHECKPOINT, Signals
from paceline.launcher.worker_pool import WorkerPool
from paceline.net.addresses import listen
from paceline.net.link import reject
from paceline.net.messages import Announce, Crashed, Leading, Report, Serving
from paceline.net.peers import open_to_peers
from paceline.net.secret import new_secret
from paceline.recovery.journal import files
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


