"""An attempt's processes on other machines: which machine gets each, and what becomes of it."""

import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import BinaryIO

import msgspec

from paceline.coordinator.messages import Message, name_of
from paceline.coordinator.pauses import Notice
from paceline.coordinator.watch import heartbeat_period
from paceline.launcher.head_server import REFUSED, EnrolledMachine, HeadServer
from paceline.launcher.job import ProcessSpec
from paceline.launcher.processes import Observer, Process, Processes
from paceline.launcher.worker_pool import WorkerPool
from paceline.net.head_server_messages import Ended, Kill, Printed, Said, Start
from paceline.net.hub import Closed
from paceline.net.messages import Announce, Crashed, Leading
from paceline.net.secret import Head, Secret
from paceline.worker.job import Job

_RELAYED = msgspec.msgpack.Decoder(Announce | Crashed | Leading | Notice)
_IDLE = 2.0  # seconds, within which the run may yet go back to a checkpoint and need a machine


class Remote(Process):
    """It waits without a machine until one has room."""

    remote = True

    def __init__(
        self, process_spec: ProcessSpec, log: BinaryIO | None, head_server: HeadServer
    ) -> None:
        super().__init__(process_spec, None, log)
        self.address = process_spec.address or 0
        self.number = next(head_server.numbers)
        self.machine: EnrolledMachine | None = None
        self._head_server = head_server
        self._signal = 0  # the last that was sent

    @property
    def started(self) -> bool:
        return self.machine is not None

    @property
    def renewable(self) -> bool:
        return bool(self.machine and self.machine.available and self.machine.offer.address is None)

    @property
    def cut_off(self) -> bool:
        """Its link may have come back in time for the agent, and too late for this process."""
        if not (self.machine and self.machine.offer.returns):
            return False
        lately = time.monotonic() - self.machine.silent_at < self.process_spec.job.timeout
        return self.vanished or lately

    @property
    def ending(self) -> str:
        assert self.machine
        if self.vanished:
            return f"vanished with {self.machine.name}"
        return f"{super().ending} on {self.machine.name}"

    def send(self, *messages: Message) -> None:
        assert self.machine
        for message in messages:
            self._head_server.send(self.machine, Said(self.number, msgspec.msgpack.encode(message)))

    def kill(self, number: int) -> None:
        if self.machine and self._signal not in (number, signal.SIGKILL):
            self._signal = number
            self._head_server.send(self.machine, Kill(self.number, number))


class Remotes:
    """Args:
    salt: from which each machine derives the attempt's secret.
    """

    def __init__(
        self,
        job: Job,
        head_server: HeadServer,
        salt: bytes,
        processes: Processes,
        observer: Observer,
    ) -> None:
        self._job = job
        self._head_server = head_server
        self._salt = salt
        self._processes = processes
        self._observer = observer
        self._all: dict[int, Remote] = {}  # by number
        self._on: dict[EnrolledMachine, list[Remote]] = defaultdict(list)
        self._waiting: list[Remote] = []
        awaited = range(job.workers, job.workers + job.awaited)
        self._homes: dict[int, EnrolledMachine | None] = dict.fromkeys(awaited)  # by rank
        self._hired: Counter[EnrolledMachine] = Counter()  # a worker that has ended keeps its place
        self._idle_since: dict[EnrolledMachine, float] = {}
        processes.watch(head_server.fd, self._collect)

    def takes(self, address: int) -> bool:
        """Whether that process is to run on another machine."""
        if address >= 0:
            return address in self._homes
        return self._job.servers_elsewhere or self._room_for(address) is not None

    def start(self, process_spec: ProcessSpec, log: BinaryIO | None) -> Process:
        process = Remote(process_spec, log, self._head_server)
        self._all[process.number] = process
        self._processes.adopt(process)
        if machine := self._homes.get(process.address) or self._room_for(process.address):
            self._place(process, machine)
        else:
            self._waiting.append(process)
        return process

    def tend(self, worker_pool: WorkerPool) -> None:
        """Fill the room that machines have."""
        head_server = self._head_server
        for process in list(self._waiting):
            if machine := self._room_for(process.address):
                self._waiting.remove(process)
                self._place(process, machine)
        for machine in head_server.machines if worker_pool.founded and worker_pool.settled else ():
            if machine.available:
                self._hire(machine, worker_pool)
                self._release(machine)
        head_server.remark_on_relay()
        head_server.wanted_workers = sum(process.address >= 0 for process in self._waiting)
        head_server.wanted_servers = len(self._waiting) - head_server.wanted_workers
        roll = {"the head": [p.name for p in self._processes.running if not p.remote]}
        head_server.roll = roll | {
            m.name: [p.name for p in self._running_on(m)] for m in head_server.machines
        }

    def close(self) -> None:
        self._head_server.transfers.entitled.clear()
        self._head_server.wanted_workers = self._head_server.wanted_servers = 0
        for machine in self._hired:
            if machine.offer.address is not None:  # it has had its one life
                machine.leaving = True

    def _running_on(self, machine: EnrolledMachine) -> list[Remote]:
        return [process for process in self._on[machine] if process.status is None]

    def _room_for(self, address: int) -> EnrolledMachine | None:
        """Servers are spread over hosts, and the coordinator then keeps replicas apart."""
        machines = [machine for machine in self._head_server.machines if machine.available]
        for machine in machines:
            if machine.offer.address == address and not self._hired[machine]:
                return machine
        if address >= 0:
            return next((m for m in machines if self._hired[m] < m.offer.workers), None)
        held = {
            m: sum(p.address < 0 for p in self._running_on(m)) for m in self._head_server.machines
        }
        return min(
            (machine for machine in machines if held[machine] < machine.offer.servers),
            key=lambda m: sum(n for other, n in held.items() if other.offer.host == m.offer.host),
            default=None,
        )

    def _place(self, process: Remote, machine: EnrolledMachine) -> None:
        if process.address >= 0 and not self._homes[process.address]:
            self._homes[process.address] = machine
            self._hired[machine] += 1
        elif machine.offer.address is not None:
            self._hired[machine] = 1
        process.machine = machine
        self._on[machine].append(process)
        self._head_server.transfers.entitled.add(process.number)
        head = Head(self._head_server.endpoint, machine.id)
        keyless = Secret(b"", encrypt=process.process_spec.secret.encrypt, head=head)
        process_spec = msgspec.structs.replace(process.process_spec, secret=keyless, environment={})
        self._head_server.send(
            machine, Start(process.number, msgspec.msgpack.encode(process_spec), self._salt)
        )

    def _hire(self, machine: EnrolledMachine, worker_pool: WorkerPool) -> None:
        wanted = machine.offer.address
        while self._hired[machine] < (machine.offer.workers if wanted is None else wanted >= 0):
            rank = worker_pool.vacancy() if wanted is None else wanted
            if not worker_pool.vacant(rank):
                self._refuse_if_held(machine, rank)
                return
            self._homes[rank] = machine
            self._hired[machine] += 1
            worker_pool.hire(rank)

    def _refuse_if_held(self, machine: EnrolledMachine, rank: int) -> None:
        """A holder that is silent will soon be dropped, and the rank is then free."""
        holder = self._processes.all[name_of(rank)]
        since = machine.since + 3 * heartbeat_period(self._job.timeout)
        home = holder.machine if isinstance(holder, Remote) else None
        if holder.status is None and (home.heard if home else time.monotonic()) > since:
            self._head_server.dismiss(machine, REFUSED, f"the run has a {holder.name} already")

    def _release(self, machine: EnrolledMachine) -> None:
        """Let a machine go whose workers have all failed for good."""
        own = self._on[machine]
        if machine.offer.servers or not own or not all(process.status for process in own):
            self._idle_since.pop(machine, None)
        elif time.monotonic() - self._idle_since.setdefault(machine, time.monotonic()) > _IDLE:
            reason = f"{own[-1].name} {own[-1].ending}, and is not started again"
            self._head_server.dismiss(machine, 1, reason)

    def _collect(self) -> None:
        for machine, message in self._head_server.collect():
            if isinstance(message, Closed):
                self._lose(machine)
            elif isinstance(message, Said | Printed | Ended):
                process = self._all.get(message.number)  # it is stale if of an earlier attempt
                if process and process.machine is machine and process.status is None:
                    self._hear(process, message)

    def _hear(self, process: Remote, message: Said | Printed | Ended) -> None:
        if isinstance(message, Ended):
            self._end(process, message.status)
        elif isinstance(message, Printed):
            if process.log:
                with suppress(OSError):
                    process.log.write(f"{message.line}\n".encode(errors="replace"))
            if message.is_error:
                process.errors.append(message.line)
            self._observer.printed(process, message.line, message.is_error)
        elif said := _relayed(message.message):
            self._observer.heard(process, said)

    def _lose(self, machine: EnrolledMachine) -> None:
        for process in self._running_on(machine):
            process.vanished = True
            self._end(process, -signal.SIGKILL)

    def _end(self, process: Remote, status: int) -> None:
        process.status = status
        self._head_server.transfers.entitled.discard(process.number)
        self._observer.ended(process)


def _relayed(data: bytes) -> Message | None:
    try:
        return _RELAYED.decode(data)  # type: ignore[no-any-return]
    except msgspec.DecodeError:
        return None
