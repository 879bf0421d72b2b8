"""`paceline simulate`."""

import argparse
from typing import Any

from paceline.launcher import options as flags


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "simulate",
        help="train on a described cluster, in virtual time",
        description="Run a training script once, in this process, for all the workers of a "
        "cluster. Gradients are real, and only time is modelled.",
        usage="paceline simulate [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    flags.add_cluster_flags(parser, workers=4, simulated=True)
    flags.add_run_flags(parser)
    flags.add_simulation_flags(parser)
    flags.add_script(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    from paceline.report.view import View  # not needed for --help
    from paceline.sim.driver import simulate
    from paceline.sim.measure import with_batch_seconds

    view = View()
    job = flags.make_job(options, *flags.script_of(options, "simulate"))
    return simulate(with_batch_seconds(job, view, options.measure), view)
