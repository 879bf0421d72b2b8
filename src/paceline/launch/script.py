"""Runs the user's script in this process, as Python itself would."""

import os
import runpy
import sys
import traceback

from paceline.launch.job import Job


def run_script(job: Job) -> None:
    from paceline.state.randomness import seed_all  # torch may be loaded only now: see the nursery

    seed_all(job.seed)
    sys.argv = [job.program, *job.arguments]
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
