"""Runs the user's script in this process, as Python itself would."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline import integrations
from paceline.worker.endings import end, ending_the_run
from paceline.worker.job import Job


class FunctionScript(NamedTuple):
    """A function in place of a script. Only a fork of the process that has it can call it."""

    function: Callable[[], object]
    deliver: Callable[[object], None]  # its result
    fork_fork_server: Callable[[int, dict[str, str], bool], Any]


stand_in: FunctionScript | None = None
"""Set in the launcher that `paceline.launch` forks."""


def run_script(job: Job) -> None:
    from paceline.state.randomness import (
        seed_all,  # torch may be loaded only now: see the fork server
    )

    seed_all(job.seed)
    integrations.watch_imports()
    if stand_in:
        with ending_the_run():
            result = stand_in.function()
            end()
            stand_in.deliver(result)  # while a split model's processes can still give its weights
        return
    sys.argv = [job.program, *job.arguments]
    with ending_the_run():
        if job.is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(job.program, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(job.program)))
            runpy.run_path(os.path.abspath(job.program), run_name="__main__")


def script_traceback(error: Exception) -> str:
    """As Python would print it for the script alone."""
    trace = error.__traceback__ and error.__traceback__.tb_next  # without the caller
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace))
