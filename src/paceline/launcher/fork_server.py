"""The parent of all of a run's processes.

It imports torch once and forks them, which saves each the time and the memory. And it kills them
when its socket to the launcher closes, which happens however the launcher ends.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from collections import deque

import msgspec

from paceline import linux
from paceline.launcher import child
from paceline.launcher.job import ExitStatus, ProcessSpec


def kill_group(pid: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def send_process_spec(
    fork_server: socket.socket, process_spec: ProcessSpec, fds: list[int]
) -> None:
    """It goes in a file, since a script's arguments may not fit in a message."""
    with open(linux.memory_file("paceline-process_spec"), "wb") as file:
        file.write(msgspec.msgpack.encode(process_spec))
        file.seek(0)
        socket.send_fds(fork_server, [b"+"], [file.fileno(), *fds])


def _receive_process_spec(launcher: socket.socket) -> tuple[ProcessSpec, list[int]] | None:
    data, fds, _, _ = socket.recv_fds(launcher, 1, 8)
    if not data:
        return None
    with open(fds[0], "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=ProcessSpec), fds[1:]


def _tend(launcher: socket.socket) -> tuple[ProcessSpec, list[int]] | None:
    """Returns in each child, with its orders, and in the fork server when the launcher has gone."""
    alarm, ring = linux.nonblocking_pipe()
    signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a cluster may send it to every process at once
    names: dict[int, str] = {}
    untold: deque[ExitStatus] = deque()
    poller = select.poll()
    poller.register(alarm, select.POLLIN)
    try:
        while True:
            _tell(launcher, untold)
            poller.register(launcher, select.POLLIN | select.POLLOUT * bool(untold))
            ready = [fd for fd, events in poller.poll() if events != select.POLLOUT]
            if alarm in ready:
                os.read(alarm, 4096)
                _reap(names, untold)
            if launcher.fileno() in ready:
                if not (orders := _receive_process_spec(launcher)):
                    break
                process_spec, fds = orders
                if (pid := fork_session()) == 0:
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    os.close(alarm)
                    os.close(ring)
                    return process_spec, fds
                names[pid] = process_spec.name
                for fd in fds:
                    os.close(fd)
                untold.append(ExitStatus(process_spec.name, pid, None))
    except ConnectionError:
        pass
    for pid in names:
        kill_group(pid)
    for pid in names:
        os.waitpid(pid, 0)
    return None


def _tell(launcher: socket.socket, untold: deque[ExitStatus]) -> None:
    """Without waiting: a launcher that starts many processes reads nothing until it has done."""
    with contextlib.suppress(BlockingIOError):
        while untold:
            launcher.send(msgspec.msgpack.encode(untold[0]), socket.MSG_DONTWAIT)
            untold.popleft()


def _reap(names: dict[int, str], untold: deque[ExitStatus]) -> None:
    while names and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        pid = ended.si_pid
        if pid in names:
            kill_group(pid)  # what it has started, while its number cannot yet be reused
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if name := names.pop(pid, None):
            untold.append(ExitStatus(name, pid, status))


def fork_session() -> int:
    """Fork a child that leads a session and its process group, and that dies with this process.

    Linux may divide the processor's time by session. If all workers shared one, a worker with a
    busy neighbour would get a third of its core and not half.
    """
    parent, (waiting, done) = os.getpid(), os.pipe()
    if (pid := os.fork()) == 0:
        os.setsid()
        die_with(parent)
    os.close(done)
    if pid:
        os.read(waiting, 1)  # until its group exists, and so can be killed
    os.close(waiting)
    return pid


def bind_to(parent: int) -> None:
    """In a new child: lead a process group, and die with the parent."""
    os.setpgid(0, 0)
    die_with(parent)


def die_with(parent: int) -> None:
    """In a new child: be killed when the thread that has forked it ends."""
    linux.die_with_parent()
    if os.getppid() != parent:
        os._exit(1)


def main() -> None:
    serve(int(sys.argv[1]), sys.argv[2] == "preload")


def serve(fd: int, preload: bool) -> None:
    if preload:  # not with GPUs: a process that has touched CUDA cannot fork
        gc.disable()  # collections would take a quarter of the imports' time, and free little
        for module in ("paceline.api.joining", "torch._dynamo"):
            importlib.import_module(module)
        gc.freeze()
        gc.enable()
    with socket.socket(fileno=fd) as launcher:
        orders = _tend(launcher)
    if orders is None:
        os._exit(0)
    child.main(*orders)


if __name__ == "__main__":
    main()
