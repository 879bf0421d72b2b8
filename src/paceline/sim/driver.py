"""Runs a simulated job in this process, and decides how it has ended."""

import os
import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from paceline.errors import PacelineError, RunFailed
from paceline.launcher.folder import RunFolder
from paceline.launcher.script import run_script, script_traceback
from paceline.launcher.signals import ENDINGS
from paceline.report.view import View
from paceline.sim.observer import ObservedWorld
from paceline.worker import placement
from paceline.worker.job import Job


class _Interrupted(KeyboardInterrupt):
    pass


def simulate(job: Job, view: View) -> int:
    """Returns the exit status: 0 only if training finished and the script then ended well.

    A job whose cluster is measured needs `batch_seconds`: see `sim.measure`.
    """
    folder = RunFolder(Path(job.out), job) if job.out else None
    world = ObservedWorld(job, view, folder)
    place = placement.Simulation(world, replace(job, out=folder and str(folder.handle)))
    with ExitStack() as stack:
        if folder:
            stack.callback(lambda: folder.close(trained=world.coordinator.steps > 0))
        handler = partial(_interrupt, os.getpid())
        for number in ENDINGS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, handler))
        placement.current = place
        stack.callback(setattr, placement, "current", None)
        try:
            failure = _run(job, view) or _unfinished(job, place)
        except KeyboardInterrupt as interruption:  # perhaps the script's own
            ours = isinstance(interruption, _Interrupted)
            number = interruption.args[0] if ours else signal.SIGINT
            world.finish(f"interrupted by {signal.Signals(number).name}")
            return 128 + int(number)
        world.finish(failure)
        return int(failure is not None)


def _run(job: Job, view: View) -> str | None:
    try:
        run_script(job)
    except SystemExit as ending:
        if ending.code:
            return f"the script exited with {ending.code!r}"
    except RunFailed as error:
        return str(error)
    except Exception as error:
        view.output(script_traceback(error).rstrip(), is_error=True)
        kind = "" if isinstance(error, PacelineError) else f"{type(error).__name__}: "
        return f"the script raised {kind}{error}"
    return None


def _unfinished(job: Job, place: placement.Simulation) -> str | None:
    outcome = place.world.coordinator.outcome
    if not place.joined:
        return "the script ended before it reached paceline.join"
    if outcome is None:
        return "the script ended without coming to the end of its with paceline.join block"
    if job.duration and place.world.now >= job.duration and not place.world.coordinator.steps:
        return (
            f"no update was made in {job.duration:g} s. Raise --for, or check the times of the "
            "cluster: one without a unit is in seconds"
        )
    if outcome.failure is None and place.job.model_file and not place.job.model_file.exists():
        return f"training finished, but {job.model_file} was not written"
    return outcome.failure


def _interrupt(owner: int, number: int, frame: object) -> None:
    if os.getpid() != owner and number != signal.SIGINT:  # a fork of the script's, as in a pool
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    raise _Interrupted(number)
