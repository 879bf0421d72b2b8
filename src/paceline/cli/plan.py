"""`paceline plan`."""

import argparse
import shlex
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from paceline.cluster.file import MOST_WORKERS
from paceline.errors import UsageError
from paceline.launcher import options as flags
from paceline.launcher.job import misfit
from paceline.parallel.splits import as_split
from paceline.worker.job import Job

if TYPE_CHECKING:
    from paceline.sim.planner.splits.rehearsal import RehearsalSetup


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="rank strategies and codecs for a cluster, or show how a model would be split",
        description="Measure a training script for a few seconds, and predict its step time under "
        "each strategy and codec. For a split model, predict its placement instead.",
        usage="paceline plan [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "--workers",
        type=flags.whole(1, MOST_WORKERS),
        metavar="N",
        help="how many processes there are on this machine (default: 2, or one group of a split)",
    )
    parser.add_argument(
        "--cluster",
        metavar="FILE",
        help="a TOML file with their speeds, delays, memory and links, in place of -n",
    )
    parser.add_argument(
        "--from",
        dest="run",
        metavar="RUN_DIR",
        help="take speeds, delays and links from a run of the same script, in place of -n",
    )
    parser.add_argument(
        "--servers",
        type=flags.whole(1, flags.MOST_PROCESSES),
        default=1,
        metavar="N",
        help="how many parameter servers the strategies that use any would have (default: 1)",
    )
    parser.add_argument(
        "--trial",
        action="store_true",
        help="also simulate the leading choices for a short while, to see what they learn",
    )
    parser.add_argument(
        "--parallel",
        metavar="SPEC",
        help="plan a split, as in pipeline:stages=2, tensor:size=2 or hybrid, or none (default: "
        "the script's, or none)",
    )
    flags.add_script(parser)
    parser.set_defaults(execute=execute, simulated=False)


def execute(options: argparse.Namespace) -> int:
    if options.run is not None and (options.workers or options.cluster is not None):
        raise UsageError("the run says what workers there are. Leave out -n and --cluster.")
    split = as_split(options.parallel)
    options.usual_workers, options.simulated = split._processes if split else 2, not split
    job = flags.make_job(options, *flags.script_of(options, "plan"))
    if not split:
        from paceline.sim.planner.choosing import plan  # not needed for --help

        here = options.cluster is None and options.run is None
        if (status := plan(job, here, options.run, options.trial)) is not None:
            return status
        job = replace(job, simulated=False, cluster=job.cluster if options.cluster else None)
    if options.run is not None or options.trial:
        raise UsageError(
            "--from and --trial are for a model that is whole. Leave them out, or pass --parallel "
            "none."
        )

    from paceline.sim.planner.splits.rehearsal import rehearse

    return rehearse(job, partial(_study, options, job))


def _study(options: argparse.Namespace, job: Job, scene: "RehearsalSetup") -> list[str]:
    from paceline.sim.planner.splits.splitting import plan_split

    split = as_split(job.parallel or scene.parallel)
    assert split
    stated = job.cluster is not None or options.workers is not None
    if stated and (reason := misfit(job, split._processes)):
        raise UsageError(reason)
    processes = job.workers if stated else split._processes
    fixed, lines = plan_split(scene, split, processes, job.cluster)
    where = ["--cluster", options.cluster] if job.cluster else ["-n", str(processes)]
    script = ["-m"] * job.is_module + [job.program, *job.arguments]
    command = ["paceline", "run", *where, "--parallel", str(fixed), *script]
    return [*lines, "", shlex.join(command)]
