"""Workers that are groups of processes. The launcher forms them, and clears away a broken one.

Worker `g` is the processes with the addresses `g * size` and up. Until they have been introduced to
each other, one that ends is replaced alone. From then on they stand and fall together.
"""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from paceline.coordinator.barrier import require_same
from paceline.coordinator.messages import Dismiss, Gone, name_of
from paceline.errors import RunFailed
from paceline.launcher.job import misfit
from paceline.launcher.processes import Process, Processes
from paceline.launcher.worker_pool import WorkerPool
from paceline.net.messages import Announce, Introduction
from paceline.report.view import View
from paceline.worker.job import Job

_GRACE = 2.0  # seconds for a broken group to say why, and to end by itself
_ENGINES_GRACE = 10.0  # Slurm may end the head with a rank 0 that is killed
_LONGEST_PIECE = 600.0  # a group hears that it is set aside only between two pieces
_FIRST_REMARK, _LATER_REMARKS = 10.0, 60.0


@dataclass
class _FormedGroup:
    processes: list[Process]
    culprit: Process | None = None  # the first to end, unless that was a follower's good end
    dropped: bool = False  # by the coordinator
    kill_at: float = math.inf


class Groups:
    """Args:
    tell: passes an order on to the coordinator.
    """

    def __init__(
        self,
        job: Job,
        worker_pool: WorkerPool,
        processes: Processes,
        view: View,
        tell: Callable[[Gone], None],
    ) -> None:
        self._job = job
        self._worker_pool = worker_pool
        self._processes = processes
        self._view = view
        self._tell = tell
        self._settled = False  # whether a script has said what the size is
        self._misfit: str | None = None
        self._waiting: dict[Process, Announce] = {}
        self._remark_at: dict[int, float] = {}  # by worker, as are the next
        self._formed: dict[int, _FormedGroup] = {}
        self._lives: Counter[int] = Counter()
        self._given_up: set[int] = set()  # before they were whole, and not yet reported lost

    def hear(self, process: Process, announce: Announce) -> str | None:
        """Says why, if the run cannot go on."""
        worker_pool, size = self._worker_pool, announce.size
        if not self._settled:
            self._settled, worker_pool.size = True, size
            for each in worker_pool.all:
                each.process_spec = replace(each.process_spec, size=size)
            self._misfit = misfit(self._job, size)
        if self._misfit:
            process.send(Dismiss(self._misfit))
            return self._misfit
        if size != worker_pool.size:
            reason = (
                f"the parallel= of {process.name} makes groups of {size}, and that of another "
                f"process groups of {worker_pool.size}. Every process must pass the same."
            )
            return self._refuse(process, reason)
        if size == 1:
            return None
        self._waiting[process] = announce
        worker = self._worker_of(process)
        self._remark_at.setdefault(worker, time.monotonic() + _FIRST_REMARK)
        return self._introduce(worker)

    def ended(self, process: Process) -> bool:
        """Tell the coordinator. Returns whether the process may be replaced by itself."""
        address, size = process.process_spec.address, self._worker_pool.size
        if address is None:
            return False
        if address < 0 or size == 1:
            self._tell(Gone(address, f"it {process.ending}", process.process_spec.life))
            return True
        worker, position = divmod(address, size)
        gone = Gone(worker, f"its process {position} {process.ending}", self._lives[worker])
        group = self._formed.get(worker)
        if not (group and process in group.processes):
            self._waiting.pop(process, None)
            # The others are not to wait for it.
            if self._worker_pool.members.get(address) is process:
                self._tell(gone)
                self._lives[worker] += 1
                self._given_up.add(worker)
            return True
        if (process.status or not position) and not group.culprit:
            group.culprit = process
            self._tell(gone)
            # A member may have left with the result, and is then never reported lost.
            if address not in self._worker_pool.members:
                self._break(worker, group)
        return False

    def follow(self, event: dict[str, Any]) -> None:
        if event["event"] not in ("lost", "refused"):
            return
        if (worker := event["worker"]) in self._given_up:
            self._given_up.remove(worker)
            self._introduce(worker)
        elif group := self._formed.get(worker):
            group.dropped = True
            self._break(worker, group)

    def tend(self) -> None:
        now, worker_pool = time.monotonic(), self._worker_pool
        for worker in list(worker_pool.breaking):
            group = self._formed[worker]
            over = now > group.kill_at
            if running := [process for process in group.processes if process.status is None]:
                for process in running if over else ():
                    process.cleared = True
                    process.kill(signal.SIGKILL)
            elif group.dropped or over:  # by now a "joined" that was under way has come
                del self._formed[worker]
                worker_pool.breaking.remove(worker)
                self._lives[worker] += 1
                if group.culprit and group.culprit.status:
                    worker_pool.replace(group.processes, name_of(worker))
        for worker, due in list(self._remark_at.items()):
            if now > due:
                self._remark_at[worker] = now + _LATER_REMARKS
                self._remark(worker)

    def dismiss_waiting(self) -> None:
        """The run has finished without those whose group is not yet whole."""
        for process in self._waiting:
            process.send(Dismiss(None))

    def _worker_of(self, process: Process) -> int:
        return (process.process_spec.address or 0) // self._worker_pool.size

    def _absent(self, worker: int) -> list[int]:
        return [
            at for at, p in enumerate(self._worker_pool.group(worker)) if p not in self._waiting
        ]

    def _introduce(self, worker: int) -> str | None:
        if self._absent(worker) or worker in self._given_up:
            return None
        lead, *followers = processes = [
            process for process in self._worker_pool.group(worker) if process
        ]
        said = self._waiting[lead]
        for follower in followers:
            try:
                traits = self._waiting[follower].traits
                require_same({lead.name: said.traits, follower.name: traits})
            except RunFailed as error:
                return self._refuse(follower, str(error))
        assert said.endpoint
        self._formed[worker] = _FormedGroup(processes)
        self._remark_at.pop(worker, None)
        for process in processes:
            del self._waiting[process]
            process.send(Introduction(said.endpoint, self._lives[worker]))
        return None

    def _refuse(self, process: Process, reason: str) -> str | None:
        if process in self._worker_pool.members.values():
            for waiting in self._waiting:
                waiting.send(Dismiss(reason))
            return reason
        process.leaving = True  # another life would be no different
        self._view.note(f"{process.name} could not join: {reason}")
        if self._waiting.pop(process, None):
            process.send(Dismiss(reason))
        else:
            self._processes.signal([process], signal.SIGKILL)
        return None

    def _break(self, worker: int, group: _FormedGroup) -> None:
        grace = _ENGINES_GRACE if self._job.engine else _GRACE
        if self._job.engine and group.processes[0].set_aside:  # a kill would fail the job
            grace = max(grace, self._job.timeout) + _LONGEST_PIECE
        group.kill_at = min(group.kill_at, time.monotonic() + grace)
        self._worker_pool.breaking.add(worker)

    def _remark(self, worker: int) -> None:
        absent, group = self._absent(worker), self._worker_pool.group(worker)
        if len(absent) in (0, len(group)):
            del self._remark_at[worker]
            return
        who = f"its process{'es' * (len(absent) > 1)} {', '.join(map(str, absent))}"
        coming = all(p and p.started and p.status is None for p in group)
        what = f"{who} to reach paceline.join" if coming else f"a machine to bring {who}"
        self._view.note(f"{name_of(worker)} is waiting for {what}")
