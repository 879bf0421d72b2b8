"""`paceline run`."""

import argparse
from typing import Any

from paceline.cli import ray
from paceline.launcher.options import add_launch_flags, add_script, make_job, run_job, script_of


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="train with several workers",
        description="Run a training script in several processes. What follows the script's name "
        "is its own.",
        usage="paceline run [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    add_launch_flags(parser, workers=1, fewest=0)
    parser.add_argument(
        "--stagger",
        action="store_true",
        help="let one worker reach paceline.join before the rest start, so that it alone downloads",
    )
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        help="let other machines add workers at any time, by the command that is printed. They "
        "need to reach only this port",
    )
    parser.add_argument(
        "--join",
        metavar="HOST:PORT",
        help="add this machine's workers to the run that listens there, and again whenever the "
        "link has been lost. It takes only -n",
    )
    ray.add_flags(parser)
    add_script(parser)
    parser.set_defaults(execute=lambda options: execute(options, parser.parse_args([])))


def execute(options: argparse.Namespace, defaults: argparse.Namespace) -> int:
    if options.ray is not None:
        return ray.execute(options)
    ray.refuse_its_flags(options)
    if options.listen is not None or options.join is not None:
        from paceline.cli import machines  # not needed for --help

        return machines.head(options) if options.join is None else machines.join(options, defaults)
    return run_job(make_job(options, *script_of(options, "run")))
