"""`paceline plan`."""

import argparse
import shlex
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.cli import options as flags
from paceline.cluster.file import MOST_WORKERS
from paceline.errors import UsageError
from paceline.launcher.job import Job, misfit
from paceline.parallel.splits import as_split

if TYPE_CHECKING:
    from paceline.planning.rehearsal import Scene


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="show how a model would be split, and predict its step time and memory",
        description="Run a training script as far as its first run.backward, and time the model's "
        "layers on that batch. Nothing is trained.",
        usage="paceline plan [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--parallel",
        metavar="SPEC",
        help="as in pipeline:stages=2, tensor:size=2 or hybrid (default: the script's)",
    )
    parser.add_argument(
        "-n",
        "--workers",
        type=flags.whole(1, MOST_WORKERS),
        metavar="N",
        help="how many equal processes there are, on free links (default: one group)",
    )
    parser.add_argument(
        "--cluster",
        metavar="FILE",
        help="a TOML file with their speeds, memory and links, in place of -n",
    )
    flags.add_script(parser)
    parser.set_defaults(execute=execute, simulated=False, servers=1)


def execute(options: argparse.Namespace) -> int:
    split = as_split(options.parallel)
    options.usual_workers = split.processes if split else 1
    job = flags.make_job(options, *flags.script_of(options, "plan"))

    from paceline.planning.rehearsal import rehearse  # not needed for --help

    return rehearse(job, partial(_study, options, job))


def _study(options: argparse.Namespace, job: Job, scene: "Scene") -> list[str]:
    from paceline.planning.splitting import plan_split

    if not (split := as_split(job.parallel or scene.parallel)):
        raise UsageError(
            "paceline plan needs a way to split the model. Pass one, as in --parallel "
            "pipeline:stages=2. To weigh strategies and codecs, use paceline compare."
        )
    stated = job.cluster is not None or options.workers is not None
    if stated and (reason := misfit(job, split.processes)):
        raise UsageError(reason)
    processes = job.workers if stated else split.processes
    fixed, lines = plan_split(scene, split, processes, job.cluster)
    where = ["--cluster", options.cluster] if job.cluster else ["-n", str(processes)]
    script = ["-m"] * job.is_module + [job.program, *job.arguments]
    command = ["paceline", "run", *where, "--parallel", str(fixed), *script]
    return [*lines, "", shlex.join(command)]
