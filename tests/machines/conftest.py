"""Machines on loopback: each has a name, and a directory with a copy of the script."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from live import warm
from machines import train
from safetensors.torch import load_file

SECRET = "open-sesame-0123456789"
SEED = 3
PATIENCE = 120  # seconds, after which a wait counts as a hang


def until(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)
    return result


class Machine:
    def __init__(self, folder):
        self.folder = folder

    def read(self, name):
        with suppress(FileNotFoundError):
            return (self.folder / name).read_text()
        return ""

    @property
    def pid(self):
        return int(until(lambda: self.read("pid")))

    @property
    def out(self):
        return self.read("stdout")

    @property
    def err(self):
        return self.read("stderr")

    @property
    def invitation(self):
        """The command that a head has printed."""
        return self.says(r"  paceline (run --join .*)\n")[1]

    @property
    def address(self):
        return shlex.split(self.invitation)[2]

    def says(self, pattern, times=1):
        def found():
            ended, matches = self.read("status"), list(re.finditer(pattern, self.err))
            assert len(matches) >= times or not ended, self.err
            return matches[times - 1 : times]

        return until(found, lambda: self.err)[0]

    def pids(self, role):
        return [int(path.stem.split("-")[1]) for path in self.folder.glob(f"{role}-*.pid")]

    def processes(self):
        """All that run in its directory, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self.folder):
                    found.append(process)
        return found

    def signal(self, number):
        os.kill(self.pid, number)

    def finish(self):
        """The exit status, once nothing is left behind."""
        status = int(until(lambda: self.read("status"), lambda: self.err))
        until(lambda: not self.processes(), self.processes)
        assert not list(self.folder.glob("tmp/paceline-*"))
        return status


class World:
    def __init__(self, folder, template):
        self.folder, self.run = folder, folder / "run"
        self.machines = []
        self._template = template

    def start(self, name, command, files=None, cold=False, **variables):
        folder = self.folder / f"{name}-{len(self.machines)}"
        (folder / "tmp").mkdir(parents=True)
        shutil.copy(train.__file__, folder)
        for file, text in (files or {}).items():
            (folder / file).write_text(text)
        environment = {"PACELINE_HOST": name, "PACELINE_SECRET": SECRET, "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"TMPDIR": str(folder / "tmp"), "XDG_CACHE_HOME": str(folder), **variables}
        self.machines.append(machine := Machine(folder))
        if cold:
            with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
                machine.process = subprocess.Popen(
                    [sys.executable, "-m", "paceline", *shlex.split(command)],
                    **{"cwd": folder, "env": os.environ | environment},
                    **{"stdout": out, "stderr": err},
                )
        else:
            order = [shlex.split(command), str(folder), environment]
            self._template.stdin.write(json.dumps(order).encode() + b"\n")
        return machine

    def head(self, flags, host="127.0.0.1", port=0, **options):
        command = f"run --listen {host}:{port} --seed {SEED} --out {self.run} {flags} train.py"
        return self.start("head", command, **options)

    def join(self, name, head, workers=1, flags="", **options):
        command = f"run --join {head.address} -n {workers} {flags} train.py"
        return self.start(name, command, **options)

    def events(self, kind):
        text = (self.run / "events.jsonl").read_text() if self.run.exists() else ""
        events = map(json.loads, text.split("\n")[:-1])
        return [event for event in events if event["event"] == kind]

    def goes_on(self, head, kind="epoch", count=2):
        """Wait for more events."""
        assert head.address
        before = len(self.events(kind))
        until(lambda: len(self.events(kind)) >= before + count or head.read("status"))
        assert not head.read("status"), head.err

    def ends_as_plain(self, head, *others):
        self.goes_on(head)
        (self.folder / "enough").touch()
        assert head.finish() == 0, head.err
        for other in others:
            assert other.finish() == 0, other.err
        expected = train.plain(SEED, self.events("end")[-1]["steps"])
        weights = load_file(self.run / "model.safetensors")
        torch.testing.assert_close(weights, expected, rtol=1e-8, atol=1e-10)


@pytest.fixture(scope="session")
def template():
    command = [sys.executable, "-P", Path(__file__).with_name("forking.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, env=warm._environment()
    ) as process:
        yield process
        warm.end_template(process)


@pytest.fixture
def world(tmp_path, template):
    yield (world := World(tmp_path, template))
    for machine in world.machines:
        for process in machine.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        if hasattr(machine, "process"):
            machine.process.wait()
