"""`paceline report`."""

import argparse
import math
import os
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="write one HTML file about some runs",
        description="Write one HTML file that compares runs. Those that differ only in their seed "
        "are shown as one group.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a folder written by --out, or one that holds such folders at any depth",
    )
    parser.add_argument(
        "-o",
        "--out",
        default="report.html",
        metavar="FILE",
        help="a new file, or an earlier report to replace (default: %(default)s)",
    )
    parser.add_argument(
        "--target",
        type=_target,
        action="append",
        default=[],
        metavar="METRIC=VALUE",
        help="time each run to this value, as in accuracy=0.95; may be repeated (default: the "
        "best value that every run reaches)",
    )
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    from paceline.report.page.document import why_no_figures, write_report  # not for --help
    from paceline.report.records import find_runs
    from paceline.report.view import counted

    folders, path = find_runs(options.runs), Path(os.path.expanduser(options.out))
    groups = write_report(folders, path, options.target)
    print(
        f"paceline: wrote {path}: {counted(len(folders), 'run')} in {counted(len(groups), 'group')}"
    )
    if reason := why_no_figures():
        print(f"paceline: it has only tables, since {reason}")
    return 0


def _target(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not name or not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not METRIC=VALUE, as in accuracy=0.95")
    return name, value
