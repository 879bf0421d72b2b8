"""The launcher's workers: which are members of the run, and which are to be started when.

It deals in processes, by their addresses. A worker, as the coordinator names it, is `size` of them.
"""

import math
import signal
import time
from collections.abc import Callable
from typing import Any

from paceline.coordinator.limits import OUT_OF_MEMORY
from paceline.coordinator.link_costs import SET_ASIDE
from paceline.coordinator.pauses import OVERDUE, STUCK
from paceline.coordinator.team import LATE
from paceline.coordinator.watch import SILENT
from paceline.launcher.processes import Process, Processes, Restarts
from paceline.parallel.splits import as_split
from paceline.worker.job import Job


class WorkerPool:
    def __init__(
        self, job: Job, processes: Processes, restarts: Restarts, start: Callable[[int], Process]
    ) -> None:
        self.members: dict[int, Process] = {}  # as far as the coordinator has reported
        self.size = split._processes if (split := as_split(job.parallel)) else 1  # or the script's
        self.breaking: set[int] = set()  # groups that are lost, and have yet to be cleared away
        self._job = job
        self._processes = processes
        self._restarts = restarts
        self._start = start
        self._latest: dict[int, Process] = {}  # by rank
        self._dropped: set[Process] = set()
        self._late: dict[int, Process] = {}  # by rank. Each may yet turn out to be stuck
        self._origin = math.inf  # when training began
        machines = job.cluster.workers if job.cluster else ()
        self._coming = {rank: each.join for rank, each in enumerate(machines) if each.join}
        self._doomed = {rank for rank, each in enumerate(machines) if each.die is not None}

    @property
    def all(self) -> list[Process]:
        return list(self._latest.values())

    @property
    def unfinished(self) -> list[Process]:
        return [process for process in self.members.values() if process.status is None]

    @property
    def founded(self) -> bool:
        return len(self._latest) >= self._job.founders

    @property
    def settled(self) -> bool:
        """Whether it is known which places in the groups are open."""
        return self.size == 1 or not (self.breaking or len(self.unfinished) < len(self.members))

    def group(self, worker: int) -> list[Process | None]:
        return [self._latest.get(rank) for rank in self._ranks(worker)]

    def vacant(self, rank: int) -> bool:
        """Whether its last holder has ended, and the coordinator knows that."""
        holder = self._latest.get(rank)
        return holder is None or (holder.status is not None and rank not in self.members)

    def vacancy(self) -> int:
        """In the group that lacks fewest."""
        workers = range(max(self._latest, default=0) // self.size + 2)
        gaps = ([*filter(self.vacant, self._ranks(worker))] for worker in workers)
        return min(filter(None, gaps), key=len)[0]

    def hire(self, rank: int) -> None:
        """Start a joiner."""
        self._latest[rank] = self._start(rank)

    def found(self, count: int) -> None:
        for rank in range(len(self._latest), count):
            self.members[rank] = self._latest[rank] = self._start(rank)

    def follow(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "pass":
                self._origin = min(self._origin, time.monotonic())
            case "joined":
                self.members |= {rank: self._latest[rank] for rank in self._ranks(event["worker"])}
            case "lost":
                for rank in self._ranks(event["worker"]):
                    if process := self.members.pop(rank, None) or self._late.pop(rank, None):
                        self._lose(rank, process, event["reason"])
            case "refused" if event["reason"].startswith((SILENT, OVERDUE)):  # it may never exit
                self._dropped.update(filter(None, self.group(event["worker"])))

    def replace(self, ended: list[Process], name: str) -> None:
        """A process or a whole group has ended in the middle of the run. It costs one restart."""
        ranks = {process.process_spec.address or 0: process for process in ended}
        own = self._ranks(min(ranks) // self.size)
        if all(process.process_spec.address in own for process in self.unfinished):
            return  # nobody could give it the state
        fit = [rank for rank, process in ranks.items() if process.renewable]
        if len(fit) == len(ranks):  # or a machine has gone, and the rest wait for the next for free
            if any(self._meant(rank, process) for rank, process in ranks.items()):
                return
            free = any(process.cut_off or process.set_aside for process in ended)
            if not (free or any((process.status or 0) < 0 for process in ended)):
                fit = [rank for rank in fit if not self._unable(rank, ranks[rank])]
            if not (fit and (free or self._restarts.take(name))):
                return
        for rank in fit:
            self.hire(rank)

    def tend(self, others_may_come: bool) -> str | None:
        """Start those whose time has come. Says why, if there can never be enough workers."""
        for rank, delay in list(self._coming.items()):
            if time.monotonic() - self._origin >= delay:
                del self._coming[rank]
                self.hire(rank)
        least = self._job.min_workers
        if not self._dropped or not 0 < len(self.members) < least:
            return None
        if self.breaking:
            return None
        running = [process for process in self.all if process.status is None]
        if lingering := [p for p in running if p in self._dropped and self.size == 1]:
            self._processes.signal(lingering, signal.SIGKILL)  # to make room for a successor
        elif len(running) + len(self._coming) < least and not others_may_come:
            kind = "workers" if self.size == 1 else "processes"
            return f"only {len(running)} of the {kind} are left, and --min-workers is {least}"
        return None

    def _lose(self, rank: int, process: Process, reason: str) -> None:
        process.set_aside = reason.startswith((SET_ASIDE, LATE, OUT_OF_MEMORY))
        if reason != SET_ASIDE:
            self._dropped.add(process)
        if reason.startswith(LATE):
            self._late[rank] = process
        if reason.startswith(STUCK):  # it would never hear of it
            process.cleared = True
            self._processes.signal([process], signal.SIGKILL)

    def _ranks(self, worker: int) -> range:
        return range(worker * self.size, (worker + 1) * self.size)

    def _meant(self, rank: int, process: Process) -> bool:
        return process.leaving or process.status == -signal.SIGTERM or rank in self._doomed

    def _unable(self, rank: int, process: Process) -> bool:
        """A machine that cannot run the script is not to use up the restarts."""
        served = process in self._dropped or (
            process.announced and self.members.get(rank) is process
        )
        return process.remote and not served
