"""Ends a launched run, or one of its workers, at a chosen step."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from live import cases
from live.launching import address

from paceline.worker import placement


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def checkpoints(folder=Path()):
    """The steps of each, oldest first."""
    paths = sorted((folder / "run" / "checkpoints").glob("[0-9]*"))
    return [int(path.name.rpartition("-")[2]) for path in paths]


def said(text):
    return text in Path("stderr").read_text()


def launcher():
    return psutil.Process().parent().parent()


def once(name):
    """True for the first process that asks, over all launches in the folder."""
    try:
        Path(f"fired-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def cut_power(run, after):
    """Every worker dies, at its first piece once there is a checkpoint of `after` steps or more."""
    if run.steps >= after and not Path("resumed").exists():
        wait_for(lambda: checkpoints() and checkpoints()[-1] >= after)
        Path("fired-power").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def die(run, rank, step, how=signal.SIGKILL):
    if address() == rank and not placement.current.life and run.steps >= step and once(rank):
        os.kill(os.getpid(), how)


def until_power_cut(name, after):
    return cases.train(name, lambda place, run: place == "forward" and cut_power(run, after))


def assert_ends_as_plain(results, name):
    """A process that has skipped epochs has the means of the later ones only."""
    expected = cases.plain(name)
    assert sum(result.pop("main") for result in results.values()) == 1
    for result in results.values():
        means = expected["means"][-len(result["means"]) :]
        torch.testing.assert_close(result, expected | {"means": means}, rtol=1e-9, atol=1e-11)
