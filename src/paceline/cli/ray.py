"""`paceline run --ray`."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from paceline.errors import UsageError
from paceline.launcher.job import indivisible
from paceline.launcher.options import make_job, script_of, workers_of
from paceline.parallel.splits import as_split


def add_flags(parser: Any) -> None:
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run on the Ray cluster at HOST:PORT, or on this node's with auto. -n may then be "
        "MIN:MAX",
    )
    parser.add_argument(
        "--cpus",
        type=_amount("1, 4 or 0.5", lambda n: n >= 0.01),
        metavar="N",
        help="how many of Ray's CPUs each worker and each server takes (default: 1)",
    )
    parser.add_argument(
        "--gpus",
        type=_amount("0, 1 or a fraction such as 0.5", lambda n: n == 0 or 0.01 <= n <= 1),
        metavar="N",
        help="how much of a GPU each worker takes from Ray (default: 1 if the cluster has any)",
    )


def refuse_its_flags(options: argparse.Namespace) -> None:
    """For a run that is not on Ray."""
    given = {
        "-n MIN:MAX": isinstance(options.workers, range),
        "--cpus": options.cpus is not None,
        "--gpus": options.gpus is not None,
    }
    if flag := next(filter(given.get, given), None):
        raise UsageError(f"{flag} is for a Ray cluster. Name one with --ray.")


def execute(options: argparse.Namespace) -> int:
    from paceline.launcher.ray.head import launch_on_ray  # not needed for --help
    from paceline.launcher.ray.messages import Demand
    from paceline.report.terminal import best_view

    for name in ("listen", "join", "cluster"):
        if vars(options)[name] is not None:
            raise UsageError(f"with --ray, the workers are Ray's. Leave out --{name}.")
    span = options.workers if isinstance(options.workers, range) else [workers_of(options)]
    least, most = span[0], span[-1]
    if not least:
        raise UsageError("-n must give at least 1 worker.")
    if options.min_workers not in (1, least):
        raise UsageError("with --ray, write -n MIN:MAX in place of --min-workers.")
    if split := as_split(options.parallel):
        for count in (least, most):
            if reason := indivisible("-n", count, split._processes):
                raise UsageError(reason)
    options.workers = options.min_workers = least
    job = make_job(options, *script_of(options, "run"))
    demand = Demand(
        address=options.ray, least=least, most=most, cpus=options.cpus or 1.0, gpus=options.gpus
    )
    return launch_on_ray(job, demand, best_view())


def _amount(examples: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    """Ray takes whole numbers, and fractions below 1."""

    def parse(text: str) -> float:
        try:
            amount = float(text)
        except ValueError:
            amount = math.nan
        if not (allowed(amount) and (amount < 1 or (amount.is_integer() and amount < 2**20))):
            raise argparse.ArgumentTypeError(f"{text!r} is not an amount like {examples}")
        return amount

    return parse
