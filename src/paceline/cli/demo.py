"""`paceline demo`."""

import argparse
import sys
from typing import Any

from paceline.extras import lacking
from paceline.launcher.options import add_launch_flags, make_job, run_job


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="train a small network on bundled data",
        description="Train a small network on scikit-learn's handwritten digits or, if that is "
        "not installed, on generated data. Nothing is downloaded.",
        allow_abbrev=False,
    )
    add_launch_flags(parser, workers=2)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    advice = lacking("sklearn", "the demo on real digits")
    job = make_job(options, f"paceline.recipes.{'synthetic' if advice else 'digits'}", True, [])
    if advice:
        print(f"paceline: this run is on generated data, since {advice}", file=sys.stderr)
    return run_job(job)
