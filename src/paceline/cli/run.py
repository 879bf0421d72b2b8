"""`paceline run`."""

import argparse
from typing import Any

from paceline.cli.options import add_launch_flags, add_script, make_job, run_job, script_of


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="train with several workers",
        description="Run a training script in several processes. What follows the script's name "
        "is its own.",
        usage="paceline run [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    add_launch_flags(parser, workers=1)
    parser.add_argument(
        "--stagger",
        action="store_true",
        help="let one worker reach paceline.join before the rest start, so that it alone downloads",
    )
    add_script(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    return run_job(make_job(options, *script_of(options, "run")))
