"""A head's care for the machines that have enrolled with it, during one attempt."""

import os

from paceline.launcher.head_server import HeadServer
from paceline.launcher.launch_state import Launch
from paceline.launcher.processes import Observer, Processes
from paceline.launcher.remotes import Remotes
from paceline.launcher.worker_pool import WorkerPool


class OtherMachines:
    def __init__(self, launch: Launch, head_server: HeadServer) -> None:
        self._launch = launch
        self._head_server = head_server
        self._salt = os.urandom(16)
        self.secret = head_server.begin_attempt(self._salt)
        self.host = head_server.endpoint[0]

    def open(self, processes: Processes, observer: Observer) -> None:
        """From now on they can be given processes."""
        job = self._launch.job
        self.remotes = Remotes(job, self._head_server, self._salt, processes, observer)

    def tend(self, worker_pool: WorkerPool, going_on: bool) -> None:
        """Keep their copies of the checkpoint new, and fill their room while the run goes on."""
        launch, head_server = self._launch, self._head_server
        if launch.job.saves and launch.folder and launch.checkpoints and launch.checkpoints.newest:
            head_server.have_copied(launch.checkpoints.newest, launch.folder.settings)
        if going_on:
            self.remotes.tend(worker_pool)
        head_server.hosting.turn(head_server)

    def new_size(self) -> tuple[int, str] | None:
        """That of a lone group which is to be placed anew on the machines there are, and why."""
        launch, machines = self._launch, self._head_server.machines
        if not (launch.job.saves and launch.trained):
            return None
        room = launch.job.workers + sum(each.offer.workers for each in machines if each.available)
        return launch.resizing.due(room, waiting=bool(self._head_server.wanted_workers))
