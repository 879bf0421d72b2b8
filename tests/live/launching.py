"""Runs a function of a test module under the launcher. As a script, this is what is launched."""

import importlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from live import warm

TESTS = Path(__file__).parent.parent


@dataclass
class Launched:
    status: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def results(self):
        """What the function returned, by rank, on the workers where it did."""
        files = self.folder.glob("result-*.pt")
        return {int(file.stem.split("-")[1]): torch.load(file) for file in sorted(files)}

    def events(self, kind):
        lines = (self.folder / "run" / "events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def finished(self):
        assert self.status == 0, self.stderr
        return self

    def failed_with(self, *phrases):
        assert self.status == 1, self.stderr
        verdict = self.stderr.rpartition("paceline: error: ")[2]
        for phrase in phrases:
            assert phrase in verdict, self.stderr
        return self


def launch(
    folder, function, workers, *flags, hosts=None, environment=None, cold=False, **arguments
):
    """`hosts` has a letter for each worker. Servers are on host "a"."""
    module = Path(function.__code__.co_filename).relative_to(TESTS).with_suffix("")
    order = [".".join(module.parts), function.__name__, str(folder), hosts, arguments]
    command = ["run", *(["-n", str(workers)] if workers is not None else [])]
    command += ["--max-restarts", "0", *map(str, flags)]
    command += ["--out", str(folder / "run")]
    status = warm.run([*command, __file__, json.dumps(order)], folder, environment or {}, cold)
    stdout, stderr = ((folder / name).read_text() for name in ("stdout", "stderr"))
    return Launched(status, stdout, stderr, folder)


def address():
    """This process's rank, or a negative number on a server, also before join."""
    from paceline.worker import placement

    return placement.current.address if placement.current else 0


if __name__ == "__main__":
    module, name, folder, hosts, arguments = json.loads(sys.argv[1])
    os.chdir(folder)
    if hosts:
        os.environ["PACELINE_HOST"] = hosts[address()] if address() >= 0 else "a"
    result = getattr(importlib.import_module(module), name)(**arguments)
    torch.save(result, f"result-{address()}.pt")
