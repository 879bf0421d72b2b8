"""`paceline check`."""

import argparse
from typing import Any

from msgspec.structs import replace

from paceline.launcher import options as flags
from paceline.parallel.splits import as_split

_NEVER = 10**9  # steps between checkpoints: one is written only when a trial needs it


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="see whether a script gives the result of one process",
        description="Run a few steps of a script in one process and on several workers, then with "
        "a kill and with a resume, and compare the weights. What the script writes goes to a "
        "temporary folder.",
        usage="paceline check [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "--workers",
        type=flags.whole(2, flags.MOST_PROCESSES),
        metavar="N",
        help="how many processes there are (default: 3, or two groups of a split)",
    )
    for flag in ("--strategy", "--compress", "--parallel"):
        parser.add_argument(flag, metavar="SPEC", help="as for `paceline run`")
    parser.add_argument(
        "--steps",
        type=flags.whole(2, 100_000),
        default=12,
        metavar="N",
        help="about how many batches each trial has, in three shortened epochs (default: 12)",
    )
    parser.add_argument(
        "--seed",
        type=flags.whole(0, 2**63 - 1),
        default=1,
        metavar="N",
        help="seeds torch, NumPy and random before the script starts (default: 1)",
    )
    parser.add_argument(
        "--timeout",
        dest="patience",
        type=flags.duration(least=1),
        default=120.0,
        metavar="TIME",
        help="how long the script may take to its first step, or between two (default: 2min)",
    )
    parser.add_argument(
        "--stagger",
        action="store_true",
        help="let one worker reach paceline.join before the rest start",
    )
    flags.add_script(parser)
    parser.set_defaults(execute=execute, simulated=False, cluster=None, servers=1)


def execute(options: argparse.Namespace) -> int:
    split = as_split(options.parallel)
    options.usual_workers = 2 * split._processes if split else 3
    job = flags.make_job(options, *flags.script_of(options, "check"))

    from paceline.check.checking import check  # not needed for --help

    job = replace(job, checkpoint_steps=_NEVER)
    return check(job, options.steps, options.patience, options.workers is not None)
