"""The processes of a job, from their start until the run has ended or lost its state."""

import math
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paceline.coordinator.messages import Heartbeat, Message, server_address
from paceline.coordinator.pauses import PREEMPTED, Halt, Notice, SaveSoon
from paceline.coordinator.status import Outcome, Status
from paceline.errors import RunFailed
from paceline.launcher import machine
from paceline.launcher.checkpoints import Checkpoints
from paceline.launcher.coordinators import Coordinators, succession_of
from paceline.launcher.crashes import Crashes, explain
from paceline.launcher.folder import RunFolder
from paceline.launcher.groups import Groups
from paceline.launcher.job import ProcessSpec
from paceline.launcher.launch_state import Launch
from paceline.launcher.other_machines import OtherMachines
from paceline.launcher.processes import Process, Processes
from paceline.launcher.servers import Servers
from paceline.launcher.signals import LAST_CHECKPOINT
from paceline.launcher.worker_pool import WorkerPool
from paceline.net.addresses import listen
from paceline.net.link import reject
from paceline.net.messages import Announce, Crashed, Leading, Report, Serving
from paceline.net.peers import open_to_peers
from paceline.net.secret import new_secret
from paceline.recovery.journal import files

_TURN = 0.1  # seconds
_GRACE = 2.0  # for processes to end by themselves, and again after SIGTERM
_FIRST_REMARK, _LATER_REMARKS = 10.0, 30.0
_NO_JOIN = (
    ", or the training of a Trainer, Lightning or Accelerate. If the script trains without one of "
    "these, each worker trains a copy of its own: stop it, and add paceline.join"
)
_UNSHOWN = 100_000  # lines


class Attempt:
    def __init__(self, launch: Launch, stack: ExitStack) -> None:
        self.cut_off = False  # it has failed only because a machine has lost its link
        self.resized = 0  # the size with which its group is to go on, if that is another
        self._launch = launch
        self._job = job = launch.job
        self._view = launch.view
        self._checkpoint = launch.checkpoints.newest if launch.checkpoints else None
        self._first_steps = launch.checkpoints.steps if launch.checkpoints else 0
        self._finished_before = launch.finished_at.get(self._checkpoint)
        self._gpus = machine.gpus()
        self._others = others = launch.head_server and OtherMachines(launch, launch.head_server)
        self._secret, host = (others.secret, others.host) if others else (new_secret(), job.listen)
        self._listener, self._endpoint = open_to_peers(listen(host), self._secret)
        stack.enter_context(self._listener)
        self._succession = succession_of(job)
        if self._succession:
            stack.callback(files.clear, Path(self._succession.folder))
        variables = machine.environment(job.workers)
        self._processes = Processes(self, variables, preload=not (self._gpus or job.engine))
        stack.callback(self._processes.close)
        if others:
            others.open(self._processes, self)
            stack.callback(others.remotes.close)

        self._worker_pool = WorkerPool(
            job, self._processes, launch.restarts, lambda rank: self._start(rank, job.servers)
        )
        self._groups = Groups(
            job, self._worker_pool, self._processes, self._view, self._tell_coordinator
        )
        self._servers = Servers(
            self._processes, launch.restarts, lambda address: self._start(address, job.servers)
        )
        self._lives: Counter[int | None] = Counter()
        self._coordinators: Coordinators | None = None
        self._main: Process | None = None
        # What workers print once the main worker has ended, until one of them takes its role.
        self._unshown: deque[tuple[Process, str, bool]] = deque(maxlen=_UNSHOWN)
        self._outcome: Outcome | None = None  # the coordinator's
        self._failure: str | None = None
        self._recoverable = False
        self._culprit: Process | None = None
        self._halt: Halt | None = None
        self._moving: str | None = None  # why it is to go on from a checkpoint, somewhere else
        self._give_up_at = math.inf  # on the checkpoint that a halt waits for
        self._winding_up = False
        self._crashes = Crashes(self._view)
        self._status: Status | None = None  # the coordinator's latest
        self._lost: list[Process] = []  # of the last worker that the coordinator has dropped
        self._no_checkpoint: str | None = None  # why a halt has not waited for one
        self._remark_at = time.monotonic() + _FIRST_REMARK

    @property
    def advanced(self) -> bool:
        return bool(self._status and self._status.steps > self._first_steps)

    @property
    def _going_on(self) -> bool:
        return not (self._outcome or self._failure or self._halt or self._moving)

    def run(self) -> Outcome:
        launch, worker_pool = self._launch, self._worker_pool
        worker_pool.found(1 if self._job.stagger else self._job.founders)
        self._main = worker_pool.members[0]
        try:
            while not (self._failure or (self._outcome and not worker_pool.unfinished)):
                self._processes.turn(_TURN)
                self._watch_the_clock()
                self._tend_folder()
                if self._going_on and self._others and (due := self._others.new_size()):
                    self._resize(*due)
                if going_on := self._going_on:
                    self._servers.tend()
                    self._groups.tend()
                if self._others:
                    self._others.tend(worker_pool, going_on)
                trouble = not self._outcome and (
                    self._moving or worker_pool.tend(bool(launch.head_server))
                )
                if reason := launch.signals.reason or trouble:
                    self._stop(reason)
            self._wind_up()
        except RunFailed as error:
            self._fail(str(error))
        lost = self._lost if self._recoverable else []
        culprit = self._culprit or next(iter(lost), None)
        self.cut_off = any(each.cut_off for each in ([self._culprit] if self._culprit else lost))
        failure = launch.signals.reason or (self._failure and explain(self._failure, culprit))
        if failure and launch.folder:
            failure = launch.folder.shown(failure)
        if not failure and launch.folder and not self._has_model(launch.folder):
            failure = (
                f"training finished, but {launch.folder.path}/model.safetensors was not written"
            )
        time = round(self._status.time, 6) if self._status else 0.0
        if self._outcome is None:
            self._record([{"event": "end", "time": time, "finished": False, "reason": failure}])
        elif failure and not self._outcome.failure:  # so that --resume runs the script's end again
            self._record([{"event": "remark", "time": time, "text": failure}])
        if self._halt and launch.checkpoints:
            self._account_for_halt(launch.checkpoints)
        again = bool(self._moving) or (self._recoverable and not self._halt)
        short = bool(self._outcome and self._outcome.memory_short)
        return Outcome(failure, again and not launch.signals.number, memory_short=short)

    def heard(self, process: Process, message: Message) -> None:
        if (
            self._coordinators
            and process in self._coordinators
            and (report := self._coordinators.heard(process, message))
        ):
            self._take_report(report)
        match message:
            case Announce():
                process.announced = True
                if reason := self._groups.hear(process, message):
                    self._fail(reason)
                elif self._coordinators is None and not (self._winding_up or self._failure):
                    self._start_service(message.exchange)
                    self._worker_pool.found(self._job.founders)
            case Leading():
                self._main = process
                for printer, line, is_error in self._unshown:
                    if printer is process:
                        self._view.output(line, is_error)
                self._unshown.clear()
            case Notice():
                process.leaving = True
                if (process.process_spec.address or 0) < 0:
                    self._moving = f"{process.name} was told to leave, and has no replica"
            case Crashed():
                shown = bool(self._job.engine) and process.remote  # by the process itself
                self._crashes.show_traceback(process, message, shown)
            case _:  # a coordinator's was heard above, or comes from one that has been deposed
                reject(message, stale=Report | Serving | Heartbeat)

    def printed(self, process: Process, line: str, is_error: bool) -> None:
        if is_error:
            self._crashes.read(process, line, shown=process is self._main)
        if process is self._main:
            self._view.output(line, is_error)
        elif self._main and self._main.status is not None and process.announced:
            self._unshown.append((process, line, is_error))

    def ended(self, process: Process) -> None:
        status, member = process.status, process in self._worker_pool.members.values()
        assert status is not None
        if self._winding_up or self._failure:
            return
        if self._outcome:
            if member and (status > 0 or (status < 0 and process is self._main)):
                self._fail(f"training finished, but then {process.name} {process.ending}", process)
        elif self._coordinators and process in self._coordinators:
            if reason := self._coordinators.ended(process):
                self._fail(reason, process, recoverable=status <= 0)
        elif member and not process.announced and status >= 0 and not self._excused(process):
            goal = "had joined the run" if status else "reached paceline.join"  # which may refuse
            self._fail(f"{process.name} {process.ending} before it {goal}", process)
        elif self._coordinators is None and not self._processes.running:
            reason = f"{process.name} {process.ending} before the run had begun"
            self._fail(reason, process, recoverable=process.remote and status < 0)
        else:
            early = process.remote and status > 0 and not process.announced
            if early or (status < 0 and not (process.vanished or process.cleared)):
                self._crashes.show_end(process, self._status)
            alone = self._coordinators and self._groups.ended(process)
            if alone and status and process in self._worker_pool.all and not self._halt:
                self._worker_pool.replace([process], process.name)

    def _excused(self, process: Process) -> bool:
        """Whether a script that fails there may only be a fault of that machine's."""
        return process.remote and any(other.started for other in self._processes.running)

    def _stop(self, reason: str) -> None:
        """End the run, after a checkpoint if it has any."""
        now = time.monotonic()
        if self._launch.signals.insistent:
            self._no_checkpoint = "Ctrl-C came again"
        elif now > self._give_up_at:
            waiting = (self._status and self._status.waiting) or "it to be written"
            self._no_checkpoint = f"the time was up while the run was waiting for {waiting}"
        # A coordinator that shares a server's process is not there until it has run the script.
        reachable = self._coordinators and (self._status or not self._coordinators.resident)
        if self._no_checkpoint or not (self._job.saves and reachable) or self._outcome:
            self._fail(reason)
        elif not self._halt:  # the coordinator may know of steps that it has yet to report
            self._halt = Halt(reason)
            self._give_up_at = now + max(self._job.timeout, LAST_CHECKPOINT)
            self._tell_coordinator(self._halt)
            self._view.note(f"{reason}: writing a checkpoint. Ctrl-C leaves without one")

    def _account_for_halt(self, checkpoints: Checkpoints) -> None:
        """The user has been told that a checkpoint is being written."""
        steps, outcome = self._status.steps if self._status else 0, self._outcome
        if checkpoints.newest and checkpoints.steps == steps:
            return
        cause = self._no_checkpoint or checkpoints.trouble
        if not (steps or cause):
            cause = "no step had been made"
        elif outcome and not cause:
            cause = outcome.failure or "training ended first"
        self._view.note(f"no new checkpoint was written: {cause or self._failure}")

    def _has_model(self, folder: RunFolder) -> bool:
        """A run that had finished before, and has had nothing more to do, keeps the one it had."""
        same = self._finished_before and self._status and self._status.steps == self._first_steps
        return folder.has_new_model or bool(same and folder.has_model)

    def _resize(self, size: int, reason: str) -> None:
        self.resized = size
        if self.advanced:
            self._moving = reason
        else:
            self._fail(reason, recoverable=True)

    def _tend_folder(self) -> None:
        if self._launch.tend_folder():
            self._tell_coordinator(SaveSoon())

    def _fail(self, reason: str, culprit: Process | None = None, recoverable: bool = False) -> None:
        if self._failure is None:
            self._failure, self._culprit, self._recoverable = reason, culprit, recoverable

    def _start(
        self, address: int | None, servers: int, post: int | None = None, life: int | None = None
    ) -> Process:
        """With a `post`, it is a coordinator."""
        environment = {}
        if self._gpus and address is not None:
            number = address if address >= 0 else server_address(address)
            environment[machine.gpu_variable()] = self._gpus[number % len(self._gpus)]
        process_spec = ProcessSpec(
            address,
            self._job,
            servers,
            self._endpoint,
            self._secret,
            environment,
            life=self._lives[address] if life is None else life,
            checkpoint=str(self._checkpoint) if self._checkpoint else None,
            finished_before=self._finished_before,
            launcher=os.getpid(),
            succession=self._succession,
            post=post or 0,
            size=self._worker_pool.size,
            limits=self._launch.limits,
        )
        self._lives[address] += 1
        self._tend_folder()
        log = self._launch.folder.log_for(process_spec.name) if self._launch.folder else None
        remotes = self._others and self._others.remotes
        if remotes and post is None and address is not None and remotes.takes(address):
            return remotes.start(process_spec, log)
        if address is not None:
            self._launch.edits.remark(process_spec.title)
        return self._processes.start(process_spec, log, None if post is None else self._listener)

    def _start_service(self, exchange: str) -> None:
        servers = self._job.servers if exchange == "server" else 0
        count = servers * self._job.replicas
        self._coordinators = Coordinators(
            self._job,
            self._succession,
            count,
            self._processes,
            self._launch.restarts,
            self._view,
            lambda address, post, life: self._start(address, servers, post, life),
        )
        if not self._coordinators.journaled:  # otherwise it is where a successor is called
            self._listener.close()
        if not self._coordinators.resident:
            self._servers.found(count)
        for process in self._worker_pool.all:
            if process.status is not None:
                self._groups.ended(process)

    def _tell_coordinator(self, message: Message) -> None:
        if self._coordinators:
            self._coordinators.tell(message)

    def _take_report(self, report: Report) -> None:
        launch = self._launch
        self._status = report.status
        launch.trained |= report.status.steps > 0
        if launch.signals.number and self._winding_up:  # the coordinator sees only the consequences
            return
        self._tend_folder()
        events = []
        for event in report.events:
            if launch.checkpoints and event["event"] in ("saved", "unsaved"):
                events += launch.checkpoints.conclude(event)
            elif launch.checkpoints and event["event"] == "end":
                events += launch.checkpoints.close(event)
            else:
                events.append(event)
        self._record(events)
        for event in events:
            if event["event"] == "lost":
                self._lost = list(filter(None, self._worker_pool.group(event["worker"])))
            self._worker_pool.follow(event)
            self._groups.follow(event)
            self._servers.follow(event)
            if event["event"] == "remark":
                self._view.note(event["text"])
        self._view.update(report.status)
        if launch.head_server:
            launch.head_server.show(report.status)
        if report.outcome:
            self._outcome, launch.limits = report.outcome, report.outcome.limits
            self._remark_at = time.monotonic() + _FIRST_REMARK
            if report.outcome.failure is None:
                launch.trained = True
                # The main worker leaves first, and may have ended.
                for process in self._worker_pool.all:
                    if process.status is not None:
                        self.ended(process)
            else:
                left = any(process.remote and process.leaving for process in self._worker_pool.all)
                left &= PREEMPTED in report.outcome.failure  # another machine may come
                self._fail(report.outcome.failure, recoverable=report.outcome.recoverable or left)

    def _record(self, events: list[dict[str, Any]]) -> None:
        if (folder := self._launch.folder) and events:
            try:
                folder.record(events)
            except OSError as error:
                self._view.note(f"the event log in {folder.path} ends here: {error.strerror}")

    def _watch_the_clock(self) -> None:
        now = time.monotonic()
        if self._coordinators and (reason := self._coordinators.tend()):
            self._fail(reason, recoverable=True)
        if now >= self._remark_at and (self._outcome or not self._status):
            self._remark_at = now + _LATER_REMARKS
            if self._outcome:
                names = ", ".join(process.name for process in self._worker_pool.unfinished)
                self._view.note(f"training has finished; waiting for the script to end on {names}")
            else:
                who = self._coordinators.name if self._coordinators else "the first worker"
                absent = self._launch.head_server and self._launch.head_server.waiting
                self._view.note(
                    f"waiting for {absent or f'{who} to reach paceline.join{_NO_JOIN}'}"
                )

    def _wind_up(self) -> None:
        processes, workers = self._processes, self._worker_pool.all
        self._winding_up = True
        self._listener.close()
        told = self._outcome or not (self._launch.signals.number or self._recoverable)
        if self._failure and told:  # let them say why, and clean up
            self._wait(lambda: not self._worker_pool.unfinished)
        elif self._job.engine and not self._failure:  # SIGTERM to a joiner would fail the job
            self._groups.dismiss_waiting()
            self._wait(lambda: all(process.status is not None for process in workers))
        processes.signal([p for p in processes.running if p not in workers], signal.SIGKILL)
        processes.signal(workers, signal.SIGTERM)
        processes.signal(workers, signal.SIGCONT)
        self._wait(lambda: not any(process.started for process in processes.running))
        processes.signal(processes.running, signal.SIGKILL)
        self._wait(lambda: not processes.turn(0))
        processes.end_lines()
        culprit, main = self._culprit, self._main
        assert main
        if crashed := next((each for each in (culprit, *self._lost) if each and each.stack), None):
            self._crashes.show_stack(crashed)
        elif culprit and culprit.errors and not culprit.crashed and culprit.errors != main.errors:
            self._view.note(f"the last that {culprit.name} wrote:")
            self._view.output("\n".join(culprit.errors), is_error=True)

    def _wait(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _GRACE
        while not done() and time.monotonic() < deadline:
            self._processes.turn(_TURN / 10)
