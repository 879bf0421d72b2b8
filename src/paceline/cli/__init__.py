"""The `paceline` command. It must answer quickly, so nothing here imports torch."""

import argparse
import sys
from collections.abc import Sequence

from paceline.cli import check, compare, demo, plan, report, run, simulate, status, strategies
from paceline.errors import PacelineError
from paceline.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paceline",
        description="Train one PyTorch model on uneven, unreliable or slowly connected machines.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"paceline {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, check, status, simulate, compare, plan, strategies, report, demo):
        command.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(argv)
    try:
        return int(options.execute(options))
    except PacelineError as error:
        print(f"paceline: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:  # before any run has begun
        print("paceline: error: interrupted by SIGINT", file=sys.stderr)
        return 130
