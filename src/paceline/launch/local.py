"""Runs a job on this machine, and decides how it has ended."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from paceline.core.messages import Gone, Message, server_address
from paceline.core.status import Outcome
from paceline.errors import RunFailed
from paceline.launch import machine
from paceline.launch.folder import RunFolder
from paceline.launch.job import Birth, Job
from paceline.launch.processes import Process, Processes
from paceline.report.view import View
from paceline.transport.handshake import listen, new_secret
from paceline.transport.messages import Announce, Crashed, Leading, Report

_TURN = 0.1  # seconds
_GRACE = 2.0  # for processes to end by themselves, and again after SIGTERM
_FIRST_REMARK, _LATER_REMARKS = 10.0, 30.0


def launch(job: Job, view: View) -> int:
    """Returns the exit status: 0 only if training finished and the script then ended well."""
    with ExitStack() as stack:
        return _Launcher(job, view, stack).run()


class _Launcher:
    def __init__(self, job: Job, view: View, stack: ExitStack) -> None:
        self._job = job
        self._view = view
        self._trained = False
        self._folder = folder = RunFolder(Path(job.out), job) if job.out else None
        if folder:
            stack.callback(lambda: folder.close(self._trained))
        self._signal: int | None = None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, self._interrupt))
        self._gpus = machine.gpus()
        self._listener = stack.enter_context(listen(job.listen))
        self._endpoint = self._listener.getsockname()[:2]
        self._secret = new_secret()
        threads = machine.thread_environment(job.workers)
        self._processes = Processes(self, threads, preload=not self._gpus)
        stack.callback(self._processes.close)
        stack.enter_context(view)

        self._workers: list[Process] = []
        self._host: Process | None = None  # of the coordinator
        self._main = "worker 0"
        self._lost: set[int] = set()
        self._outcome: Outcome | None = None
        self._failure: str | None = None
        self._culprit: Process | None = None
        self._winding_up = False
        self._tracebacks: set[str] = set()
        self._reported_at: float | None = None
        self._time = 0.0  # on the coordinator's clock
        self._remark_at = time.monotonic() + _FIRST_REMARK

    def run(self) -> int:
        if cluster := self._job.cluster:
            shared = ", but do not share the server's link" if cluster.server.bandwidth else ""
            self._view.note(f"this run is paced: workers sleep to match the cluster file{shared}")
        self._start_workers(1 if self._job.stagger else self._job.workers)
        try:
            while not (self._failure or self._signal or (self._outcome and not self._unfinished())):
                self._processes.turn(_TURN)
                self._watch_the_clock()
            self._wind_up()
        except RunFailed as error:
            self._fail(str(error))
        model_file = self._job.model_file
        if self._signal:
            self._failure = f"interrupted by {signal.Signals(self._signal).name}"
        elif not self._failure and model_file and not model_file.exists():
            self._failure = f"training finished, but {model_file} was not written"
        if self._outcome is None:
            self._record(
                [{"event": "end", "time": self._time, "finished": False, "reason": self._failure}]
            )
        self._view.finish(self._failure, self._job.out if self._trained else None)
        return 128 + self._signal if self._signal else int(self._failure is not None)

    def heard(self, process: Process, message: Message) -> None:
        match message:
            case Announce():
                process.announced = True
                if self._host is None and not self._winding_up:
                    self._start_service(message.exchange)
                    self._start_workers(self._job.workers)
            case Leading():
                self._main = process.name
            case Crashed():
                self._show_traceback(process, message)
            case Report():
                self._take_report(message)

    def printed(self, process: Process, line: str, is_error: bool) -> None:
        if process.name == self._main:
            self._view.output(line, is_error)

    def ended(self, process: Process) -> None:
        address, status = process.birth.address, process.status
        assert status is not None
        if self._winding_up or self._failure:
            return
        if self._outcome:
            answerable = status > 0 or (status < 0 and process.name == self._main)
            if answerable and process in self._workers and address not in self._lost:
                self._fail(f"training finished, but then {process.name} {process.ending}", process)
        elif process is self._host:
            self._fail(f"{process.name} {process.ending} before the run had ended", process)
        elif process in self._workers and not process.announced and status >= 0:
            self._fail(f"{process.name} {process.ending} before it reached paceline.join", process)
        elif self._host is None and not self._processes.running:
            self._fail(f"{process.name} {process.ending} before the run had begun", process)
        else:
            if status < 0:
                self._view.note(f"{process.name} {process.ending}")
            self._tell_host_of(process)

    def _interrupt(self, number: int, frame: object) -> None:
        self._signal = number

    def _fail(self, reason: str, culprit: Process | None = None) -> None:
        if self._failure is None:
            self._failure, self._culprit = reason, culprit

    def _start(self, address: int | None, servers: int, hosts: bool = False) -> Process:
        environment = {}
        if self._gpus and address is not None:
            number = address if address >= 0 else server_address(address)
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[number % len(self._gpus)]
        birth = Birth(address, self._job, servers, self._endpoint, self._secret, environment)
        log = self._folder.log_for(birth.name) if self._folder else None
        return self._processes.start(birth, log, self._listener if hosts else None)

    def _start_workers(self, count: int) -> None:
        for rank in range(len(self._workers), count):
            self._workers.append(self._start(rank, self._job.servers))

    def _start_service(self, exchange: str) -> None:
        """A lone server holds the coordinator too, so that a step is one round trip."""
        servers = self._job.servers if exchange == "server" else 0
        self._host = self._start(server_address(0) if servers == 1 else None, servers, hosts=True)
        self._listener.close()
        if servers > 1:
            for index in range(servers):
                self._start(server_address(index), servers)
        for process in self._workers:
            if process.status is not None:
                self._tell_host_of(process)

    def _tell_host_of(self, process: Process) -> None:
        if self._host and process.birth.address is not None:
            self._host.connection.queue(Gone(process.birth.address, f"it {process.ending}"))
            with suppress(OSError):
                self._host.connection.flush()

    def _take_report(self, report: Report) -> None:
        self._reported_at, self._time = time.monotonic(), round(report.status.time, 6)
        self._trained |= report.status.steps > 0
        if self._signal:  # the coordinator sees only the consequences
            return
        self._record(report.events)
        for event in report.events:
            if event["event"] == "remark":
                self._view.note(event["text"])
            elif event["event"] == "lost":
                self._lost.add(event["worker"])
        self._view.update(report.status)
        if report.outcome:
            self._outcome = report.outcome
            self._remark_at = time.monotonic() + _FIRST_REMARK
            if report.outcome.failure is None:
                self._trained = True
                for process in self._workers:  # the main worker leaves first, and may have ended
                    if process.status is not None:
                        self.ended(process)
            else:
                self._fail(report.outcome.failure)

    def _record(self, events: list[dict[str, Any]]) -> None:
        if self._folder and events:
            try:
                self._folder.record(events)
            except OSError as error:
                self._view.note(f"the event log in {self._folder.path} ends here: {error.strerror}")
                self._folder = None

    def _show_traceback(self, process: Process, crash: Crashed) -> None:
        process.crashed = True
        if process.log:
            with suppress(OSError):
                process.log.write(crash.text.encode(errors="replace"))
        if not crash.consequence and crash.text not in self._tracebacks:
            self._tracebacks.add(crash.text)
            self._view.note(f"{process.name} raised:")
            self._view.output(crash.text.rstrip(), is_error=True)

    def _unfinished(self) -> list[Process]:
        return [w for w in self._workers if w.status is None and w.birth.address not in self._lost]

    def _watch_the_clock(self) -> None:
        now = time.monotonic()
        if self._reported_at is not None and self._outcome is None:
            # Look once more: it may be the launcher that has been stopped.
            if now - self._reported_at > self._job.timeout and not self._processes.turn(1.0):
                assert self._host
                self._fail(f"{self._host.name} has been silent for {self._job.timeout:g} s")
        elif now >= self._remark_at:
            self._remark_at = now + _LATER_REMARKS
            if self._outcome:
                names = ", ".join(process.name for process in self._unfinished())
                self._view.note(f"training has finished; waiting for the script to end on {names}")
            else:
                who = self._host.name if self._host else "the first worker"
                self._view.note(f"waiting for {who} to reach paceline.join")

    def _wind_up(self) -> None:
        processes = self._processes
        self._winding_up = True
        self._listener.close()
        if self._failure and not self._signal:  # let them say why, and clean up
            self._wait(lambda: not self._unfinished())
        processes.signal(processes.running, signal.SIGTERM)
        processes.signal(processes.running, signal.SIGCONT)
        self._wait(lambda: not any(process.pid for process in processes.running))
        processes.signal(processes.running, signal.SIGKILL)
        self._wait(lambda: not processes.turn(0))
        processes.end_lines()
        culprit, main = self._culprit, processes.all[self._main]
        if culprit and culprit.errors and not culprit.crashed and culprit.errors != main.errors:
            self._view.note(f"the last that {culprit.name} wrote:")
            self._view.output("\n".join(culprit.errors), is_error=True)

    def _wait(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _GRACE
        while not done() and time.monotonic() < deadline:
            self._processes.turn(_TURN / 10)
