"""A fork server for a head on another machine: it starts what it is sent, and relays what
happens."""

import itertools
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from paceline.coordinator.messages import Message, server_address
from paceline.errors import RunFailed
from paceline.launcher import machine
from paceline.launcher.checkpoint_copy import CheckpointCopy
from paceline.launcher.enrolment import Enrolment, await_head
from paceline.launcher.job import Edits, ProcessSpec
from paceline.launcher.processes import Process, Processes
from paceline.launcher.signals import LAST_CHECKPOINT
from paceline.net.addresses import Endpoint
from paceline.net.head_server_messages import (
    CopyCheckpoint,
    Ended,
    Kill,
    Leaving,
    Printed,
    Said,
    Shutdown,
    Start,
)
from paceline.net.link import reject
from paceline.net.messages import Announce, Crashed, decode_order
from paceline.net.secret import Secret
from paceline.report.view import View
from paceline.worker.job import describe_script

_TURN = 0.1  # seconds
_LAST_READS = 16  # turns, for what a process that has ended has left in its pipes


def lend(
    endpoint: Endpoint,
    secret: Secret,
    workers: int,
    servers: int = 0,
    *,
    script: tuple[str, bool, list[str]] | None = None,
    view: View | None = None,
    leave: Callable[[], str | None] = lambda: None,
    hurry: Callable[[], bool] = lambda: False,
    returns: bool = False,
    copy: CheckpointCopy | None = None,
) -> Shutdown:
    """Lend this machine to the head at `endpoint`, until its run has ended or goes on without it.

    It may be called on any thread, and installs no signal handler. Its processes end with the
    call, and with this process. Returns an exit status, and the reason unless that is 0.

    Args:
        workers, servers: how many there is room for.
        script: the program, whether it is a module, and its arguments, which the head checks
            against its own. The default is to run the head's, in the current directory.
        leave: asked each turn. Once it gives a reason, the processes leave after a checkpoint.
        hurry: asked from then on. True gives up on that checkpoint.
        returns: wait for a head that cannot be reached, at first and whenever the link is lost.
        copy: where to keep the newest checkpoint, if the head asks for that.

    Raises:
        PacelineError: the head cannot be reached, or has refused.
    """
    gpus, view = machine.gpus(), view or View()
    described = describe_script(*script) if script else None
    offer = {"workers": workers, "servers": servers, "script": described, "returns": returns}
    copies = ("always" if copy.asked else "if needed") if copy else "no"
    enrol, trouble = partial(Enrolment, endpoint, secret, copies=copies, **offer), None
    while True:
        with machine.many_open_files(), ExitStack() as stack:
            head = await_head(enrol, trouble, view, leave) if returns else enrol()
            if isinstance(head, Shutdown):
                return head
            stack.callback(head.close)
            agent = _Agent(head, script, gpus, view, copy)
            processes = Processes(agent, machine.environment(workers), preload=not gpus)
            stack.callback(processes.close)
            try:
                end = agent.run(processes, leave, hurry)
            except RunFailed as error:
                return Shutdown(1, str(error))
        if copy:
            copy.part(head_is_lost=end.temporary)
        if not (returns and end.temporary) or leave():
            return end
        trouble = end.reason


class _Agent:
    def __init__(
        self,
        head: Enrolment,
        script: tuple[str, bool, list[str]] | None,
        gpus: list[str],
        view: View,
        copy: CheckpointCopy | None,
    ) -> None:
        self._head = head
        self._copy = copy
        self._program = script[0] if script else None
        self._edits = Edits(script[0], script[1], view) if script else None
        self._gpus = gpus
        self._view = view
        self._orders: dict[int, ProcessSpec] = {}  # that have yet to be carried out, by number
        self._numbers: dict[Process, int] = {}  # until its end has been told
        self._slots: dict[Process, int] = {}  # of workers, which choose their GPUs
        self._signals: list[tuple[Process, int]] = []  # for those that have no id as yet
        self._warned: set[Process] = set()
        self._reason: str | None = None  # for leaving
        self._give_up_at = math.inf

    def run(
        self, processes: Processes, leave: Callable[[], str | None], hurry: Callable[[], bool]
    ) -> Shutdown:
        self._view.note(f"joined the run at {self._head.where}, which shows its output")
        processes.watch(self._head.fd, lambda: None)
        while True:
            self._report_ends(processes)
            for message in self._head.tend():
                if isinstance(message, Shutdown):
                    return message
                self._obey(message)
            if self._copy:
                self._copy.tend()
            if not self._reason and (reason := leave()):
                self._begin_to_leave(reason)
            if self._reason:
                self._warn()
                if not self._numbers or hurry() or time.monotonic() > self._give_up_at:
                    return Shutdown(1, self._reason)
            else:
                self._carry_out(processes)
            processes.turn(_TURN)

    def heard(self, process: Process, message: Message) -> None:
        if process in self._numbers:
            self._head.send(Said(self._numbers[process], msgspec.msgpack.encode(message)))
        if isinstance(message, Announce):
            process.process_spec = replace(process.process_spec, size=message.size)
        elif isinstance(message, Crashed):
            process.crashed = True
            if not message.consequence:
                self._view.note(f"{process.name} raised:")
                self._view.output(message.text.rstrip(), is_error=True)
            elif not self._reason:
                self._view.note(
                    f"{process.name}: {message.text.rpartition('RunFailed: ')[2]}".strip()
                )

    def printed(self, process: Process, line: str, is_error: bool) -> None:
        if process in self._numbers:
            self._head.send(Printed(self._numbers[process], line, is_error))

    def ended(self, process: Process) -> None:
        """It is told after the process's last output."""

    def _obey(self, message: Message) -> None:
        if isinstance(message, Start):
            self._orders[message.number] = self._head.process_spec_of(message)
        elif isinstance(message, Said):
            for process, number in self._numbers.items():
                if number == message.number:
                    process.send(decode_order(message.message))
        elif isinstance(message, Kill):
            if self._orders.pop(message.number, None):
                self._head.send(Ended(message.number, -message.signal))
            for process, number in self._numbers.items():
                if number == message.number:
                    self._signals.append((process, message.signal))
        elif isinstance(message, CopyCheckpoint) and self._copy:
            self._copy.want(self._head.store(), message)
        else:
            reject(message)

    def _carry_out(self, processes: Processes) -> None:
        for number, process_spec in list(self._orders.items()):
            # Or it waits for that.
            if all(each.process_spec.name != process_spec.name for each in self._numbers):
                del self._orders[number]
                self._numbers[self._start(processes, process_spec)] = number

    def _start(self, processes: Processes, process_spec: ProcessSpec) -> Process:
        assert process_spec.address is not None
        is_worker, taken = process_spec.address >= 0, self._slots.values()
        free = (slot for slot in itertools.count() if slot not in taken)
        slot = next(free) if is_worker else server_address(process_spec.address)
        if self._gpus:
            gpu = self._gpus[slot % len(self._gpus)]
            process_spec = replace(process_spec, environment={machine.gpu_variable(): gpu})
        if self._program:
            process_spec = replace(
                process_spec, job=replace(process_spec.job, program=self._program)
            )
        if self._edits:
            self._edits.remark(process_spec.title)
        process = processes.start(process_spec, None, None)
        if is_worker:
            self._slots[process] = slot
        self._view.note(f"{process.name} runs here")
        return process

    def _report_ends(self, processes: Processes) -> None:
        signals, self._signals = self._signals, [s for s in self._signals if not s[0].started]
        for process, number in signals:
            processes.signal([process], number)
        if ended := [process for process in self._numbers if process.status is not None]:
            for _ in range(_LAST_READS):
                if not processes.turn(0):
                    break
            processes.end_lines(ended)
        for process in ended:
            assert process.status is not None
            self._head.send(Ended(self._numbers.pop(process), process.status))
            self._slots.pop(process, None)
            if process.status > 0 and not process.crashed:
                self._view.note(f"{process.name} {process.ending}")
                if process.errors:
                    self._view.output("\n".join(process.errors), is_error=True)

    def _begin_to_leave(self, reason: str) -> None:
        self._reason = reason
        self._give_up_at = time.monotonic() + max(self._head.timeout, LAST_CHECKPOINT)
        self._head.send(Leaving())
        self._view.note(f"{reason}: leaving after any checkpoint. Ctrl-C leaves without one")

    def _warn(self) -> None:
        """Not their groups: a loader's processes would die of it, before the checkpoint."""
        for process in self._numbers.keys() - self._warned:
            if process.pid and process.status is None:
                self._warned.add(process)
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM)
