"""Runs a script of `scripts/`, which never mentions paceline, alone or on several workers.

Both are forks of this process, to share its imports. The script's own run alone is the oracle.
"""

import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from live.interrupting import checkpoints, once, wait_for
from live.launching import address

import paceline
from paceline.state import tree

SCRIPTS = Path(__file__).with_name("scripts")


def script(name):
    if str(SCRIPTS) not in sys.path:
        sys.path.append(str(SCRIPTS))
    assert "paceline" not in (SCRIPTS / f"{name}.py").read_text()
    if name in ("lit", "habits"):
        importlib.import_module("lightning")
    return importlib.import_module(name).main


def _alone(name, options):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return tree.encode(script(name)(**options))


def alone(name, **options):
    script(name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return tree.decode(pool.submit(_alone, name, options).result())


def launch(folder, name, workers=3, on_forward=None, flags=(), **options):
    """`on_forward` is called before each linear layer in training, with its input."""
    main = script(name)

    def hook(module, inputs):
        if isinstance(module, torch.nn.Linear) and module.training and torch.is_grad_enabled():
            on_forward(inputs[0])

    def function():
        os.chdir(folder)
        if on_forward:
            torch.nn.modules.module.register_module_forward_pre_hook(hook)
        return main(**options)

    flags = {"max_restarts": 0, "out": folder / "run"} | dict(flags)
    return paceline.launch(function, workers=workers, **flags)


def events(folder, kind):
    lines = (folder / "run" / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def samples_by_worker(folder):
    samples = {}
    for each in (part for update in events(folder, "update") for part in update["contributions"]):
        samples[each["worker"]] = samples.get(each["worker"], 0) + each["samples"]
    return samples


@functools.cache
def this_run():
    """The one that the front end has joined."""
    from paceline.worker import endings

    return endings._unentered[0][0]


def slow_second_worker(rows):
    if address() == 1:
        time.sleep(0.001 * len(rows))


def little_memory(since):
    """From that step on, worker 0 holds two rows."""

    def hook(rows):
        if address() == 0 and len(rows) > 2 and this_run().steps >= since:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return hook


def power_cut(after):
    """Every worker dies once there is a checkpoint of so many steps."""

    def hook(rows):
        if this_run().steps >= after:
            wait_for(lambda: checkpoints() and checkpoints()[-1] >= after)
            Path("fired-power").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return hook


def kill_main(step):
    def hook(rows):
        run = this_run()
        if run.steps >= step and run._worker.session.is_main and once("kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    return hook


def assert_same(result, expected, tolerance=1e-6):
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
