"""The launcher's coordinators: which one leads, and what happens when it dies or is silent."""

import math
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path

from paceline.coordinator.messages import Message, server_address
from paceline.launcher.processes import Process, Processes, Restarts
from paceline.net.messages import Appoint, Report, Serving
from paceline.recovery.journal import files
from paceline.recovery.journal.etcd import LEASE
from paceline.recovery.journal.line import Receipt, Succession
from paceline.report.view import View
from paceline.worker.job import Job

_SLACK = 1.0  # seconds, beyond the timeout
_START = 10.0  # and more, before a process's first word
_ELECTION = LEASE + 3.0  # after which etcd is taken to be down


def succession_of(job: Job) -> Succession | None:
    """For one attempt. Whatever an earlier one has journaled is removed."""
    if job.out is None:
        return None
    files.clear(folder := Path(job.out, "journal"))
    key = f"/paceline/{secrets.token_hex(8)}/leader"
    return Succession(str(folder), job.etcd, key, job.servers_elsewhere)


class Coordinators:
    """Args:
    start: makes a process that gets the listener, from its address, its post and its life.
    """

    def __init__(
        self,
        job: Job,
        succession: Succession | None,
        servers: int,
        processes: Processes,
        restarts: Restarts,
        view: View,
        start: Callable[[int | None, int, int], Process],
    ) -> None:
        self.journaled = bool(succession and succession.covers(servers))
        # A lone server shares its process, so that a step is one round trip.
        self.resident = servers == 1 and not (self.journaled or job.servers_elsewhere)
        self._job = job
        self._processes = processes
        self._restarts = restarts
        self._view = view
        self._start = start
        self._due: dict[Process, float] = {}  # when each that is running must have spoken
        self._silenced: set[Process] = set()
        self._orders: list[Message] = []
        self._events = 0  # that have been passed on
        self._term = 0
        self._over = False
        self._tended = time.monotonic()
        self._appoint_at = self._tended + _ELECTION
        self._leader: Process | None = None
        for post in range(2 if job.etcd else 1):
            first = self._fill(post)
        if not self.journaled:
            self._leader = first

    def __contains__(self, process: Process) -> bool:
        return process in self._due

    @property
    def name(self) -> str:
        return self._leader.name if self._leader else "the coordinator"

    def tell(self, order: Message) -> None:
        """It is repeated to every successor."""
        self._orders.append(order)
        if self._leader:
            self._leader.send(order)

    def heard(self, process: Process, message: Message) -> Report | None:
        """Returns a report that counts. Each event is in one of those, whoever leads."""
        if self._over:
            return None
        if isinstance(message, Report) or self.journaled:
            self._due[process] = time.monotonic() + self._job.timeout + _SLACK
        if isinstance(message, Serving) and message.term > self._term:
            if self._term and self._job.etcd:
                self._view.note(f"{process.name} has taken over")
            self._leader, self._term, self._appoint_at = process, message.term, math.inf
            process.send(Receipt(self._events), *self._orders)
        if not (isinstance(message, Report) and process is self._leader):
            return None
        self._events += len(message.events)
        if message.outcome:
            self._over = True
            self._processes.signal([p for p in self._due if p is not process], signal.SIGKILL)
        elif message.events and self.journaled:
            process.send(Receipt(self._events))
        return message

    def ended(self, process: Process) -> str | None:
        """Replace it if that can be done. Says why, if the run cannot go on."""
        del self._due[process]
        assert process.status is not None
        reason = f"{process.name} {process.ending} before the run had ended"
        deposed = process.status == 0 and bool(self._job.etcd)
        if not (self.journaled and (process.status < 0 or deposed)):
            return reason
        if process in self._silenced:
            reason = self._silence_of(process)
        else:
            self._view.note(f"{process.name} {'has been deposed' if deposed else process.ending}")
        if process is self._leader:
            self._leader, self._appoint_at = None, time.monotonic() + _ELECTION
        if self._restarts.take(process.name):
            self._fill(process.process_spec.post)
        return None if self._due else reason

    def tend(self) -> str | None:
        """Act on silence. Says why, if the run cannot go on."""
        now = time.monotonic()
        if (away := now - self._tended) > _SLACK:  # it is the launcher that has been stopped
            self._due = {process: due + away for process, due in self._due.items()}
        self._tended = now
        if self._over:
            return None
        for process, due in self._due.items():
            if now > due and process not in self._silenced:
                if not self.journaled:
                    return self._silence_of(process)
                self._silenced.add(process)
                self._view.note(self._silence_of(process))
        self._processes.signal(list(self._silenced), signal.SIGKILL)
        if self._job.etcd and now > self._appoint_at and self._due:
            self._appoint_at = now + _ELECTION
            standby = max(self._due, key=self._due.__getitem__)
            self._view.note(f"etcd has elected no coordinator, so {standby.name} is appointed")
            standby.send(Appoint())
        return None

    def _fill(self, post: int) -> Process:
        """Once one has served there is a journal, and the checkpoint behind it may be gone."""
        process = self._start(server_address(0) if self.resident else None, post, self._term)
        wait = math.inf if self.resident else self._job.timeout + _START  # it runs the script first
        self._due[process] = time.monotonic() + wait
        return process

    def _silence_of(self, process: Process) -> str:
        return f"{process.name} has been silent for {self._job.timeout:g} s"
