"""The launcher's line to its fork server, whose children here only print their last argument."""

import socket
import subprocess
import sys

import pytest
from msgspec.structs import replace

from paceline.launcher import processes
from paceline.launcher.job import ProcessSpec
from paceline.net.secret import Secret
from paceline.worker.job import Job

PATIENCE = 30  # seconds, after which a wait counts as a hang
JOB = Job(program="train.py", arguments=["a"], workers=1, seed=0)
PROCESS_SPEC = ProcessSpec(0, JOB, 0, ("127.0.0.1", 0), Secret(b""), {})
FORK_SERVER = """
import os, sys
from paceline.launcher import fork_server

def main(process_spec, fds):
    os.write(fds[0], f"{process_spec.job.arguments[-1]}\\n".encode())
    os._exit(0)

fork_server.child.main = main
fork_server.serve(int(sys.argv[1]), preload=False)
"""


class Launcher:
    def __init__(self):
        self.lines = []
        self.processes = processes.Processes(self, {}, preload=False)

    def printed(self, process, line, is_error):
        self.lines.append(line)

    def ended(self, process):
        assert process.status == 0

    def run(self, process_specs):
        for process_spec in process_specs:
            self.processes.start(process_spec, None, None)
        while self.processes.running or len(self.lines) < len(process_specs):
            assert self.processes.turn(PATIENCE)
        return self.lines


@pytest.fixture
def launcher(monkeypatch):
    """Its line has the least room that the kernel allows, and so fills as in a large run."""
    pair = socket.socketpair

    def narrow_pair(**kind):
        ends = pair(**kind)
        if kind:
            ends[0].settimeout(PATIENCE)
            for end in ends:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        return ends

    def start_fork_server(fd, environment, preload):
        return subprocess.Popen([sys.executable, "-c", FORK_SERVER, str(fd)], pass_fds=[fd])

    monkeypatch.setattr(socket, "socketpair", narrow_pair)
    monkeypatch.setattr(processes, "start_fork_server", start_fork_server)
    launcher = Launcher()
    yield launcher
    launcher.processes.close()


def test_more_processes_start_at_once_than_the_line_holds_messages(launcher):
    assert launcher.run([replace(PROCESS_SPEC, address=rank) for rank in range(30)]) == ["a"] * 30


def test_a_script_may_have_as_many_arguments_as_a_shell_passes(launcher):
    files = [f"data/train/images/{number:08}.jpg" for number in range(50_000)]
    assert launcher.run([replace(PROCESS_SPEC, job=replace(JOB, arguments=files))]) == files[-1:]
