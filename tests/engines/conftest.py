import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from engines import script
from live import warm
from safetensors.torch import load_file

HERE = Path(__file__).parent
PATIENCE = 120  # seconds, after which a wait counts as a hang


def clean_environment():
    foreign = ("PACELINE_", "SLURM", "TORCHELASTIC_", "RANK", "WORLD_SIZE")
    kept = {name: v for name, v in os.environ.items() if not name.startswith(foreign)}
    paths = filter(None, [str(HERE.parent.parent), os.environ.get("PYTHONPATH")])
    return kept | {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(paths),
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Started:
    def __init__(self, job, pid, name):
        self.pid = pid
        self._job = job
        self._output, self._status = (job.folder / f"{name}.{kind}" for kind in ("txt", "status"))

    @property
    def output(self):
        return self._output.read_text()

    def wait(self):
        self._job.until(lambda: self._status.exists() and self._status.read_text().endswith("\n"))
        return int(self._status.read_text())


class Job:
    """Processes that run script.py in one folder. A variable marks them and all that they start."""

    def __init__(self, template, folder):
        self.folder = folder
        self.environment = {
            "TEST_JOB": secrets.token_hex(8),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "PACELINE_OUT": "run",
        }
        self._template = template
        self._started = []

    def start(self, *words, environment=(), namespace=None, **orders):
        name = self.folder / f"process-{len(self._started)}"
        command = [*map(str, words), script.__file__, json.dumps(orders)]
        variables = self.environment | dict(environment)
        order = [f"{name}.status", command, str(self.folder), f"{name}.txt", variables, namespace]
        self._template.stdin.write(json.dumps(order).encode() + b"\n")
        self._started.append(Started(self, int(self._template.stdout.readline()), name.name))
        return self._started[-1]

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.txt")))

    def events(self, kind):
        path = self.folder / "run" / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def train_without(self, *ranks):
        """Wait until they have been set aside and run their script again, and the rest go on."""
        self.until(lambda: all((self.folder / f"waiting-{rank}").exists() for rank in ranks))
        epochs = len(self.events("epoch"))
        self.until(lambda: len(self.events("epoch")) > epochs + 20)

    def alive(self):
        found, forks = [], {each.pid for each in self._started}
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                marked = process.environ().get("TEST_JOB") == self.environment["TEST_JOB"]
                if marked or (process.pid in forks and process.cwd() == str(self.folder)):
                    found.append(process)
        return found

    def assert_trained_as_plain(self, *ranks):
        first = torch.load(self.folder / "first.pt")
        results = [torch.load(self.folder / f"result-{rank}.pt") for rank in ranks]
        epochs, rest = divmod(results[0]["steps"], script.BATCHES)
        assert epochs >= 2 and not rest
        expected = script.plain(first, epochs)
        saved = load_file(self.folder / "run" / "model.safetensors")
        for model in [saved, *(result["model"] for result in results)]:
            torch.testing.assert_close(model, dict(expected), rtol=1e-9, atol=1e-9)


@pytest.fixture(scope="session")
def template():
    command = [sys.executable, "-P", HERE / "warm_python.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=clean_environment(), **pipes) as process:
        yield process
        warm.end_template(process)


@pytest.fixture
def job(template, tmp_path):
    job = Job(template, tmp_path)
    yield job
    for process in job.alive():
        with suppress(psutil.NoSuchProcess):
            process.kill()
