"""The flags that several commands share, and the job that they describe."""

import argparse
import os
import re
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from paceline.cluster import units
from paceline.cluster.description import Cluster
from paceline.cluster.file import MOST_WORKERS, read_cluster
from paceline.codecs import as_codec
from paceline.errors import UsageError
from paceline.extras import require
from paceline.launcher.engines import find_task
from paceline.launcher.job import misfit
from paceline.parallel.splits import as_split
from paceline.recovery.journal.etcd import parse_endpoints
from paceline.strategies import as_strategy
from paceline.worker.job import Job

MOST_PROCESSES = 1024
_MOST_REPLICAS = 8
_CHECKPOINT_SECONDS = 300.0


def add_cluster_flags(
    parser: argparse.ArgumentParser, workers: int, simulated: bool, fewest: int = 1
) -> None:
    count = whole(fewest, MOST_WORKERS if simulated else MOST_PROCESSES)
    parser.add_argument(
        "-n",
        "--workers",
        type=count if fewest else _or_span(count),  # workers may come from elsewhere
        metavar="N",
        help=f"how many {'equal ' * simulated}workers there are (default: {workers})",
    )
    parser.add_argument(
        "--cluster",
        metavar="FILE",
        help="a TOML file that describes the workers, in place of -n"
        + ("" if simulated else ". They are slowed down to match it"),
    )
    parser.add_argument(
        "--servers",
        type=whole(1, MOST_PROCESSES),
        default=1,
        metavar="N",
        help="how many parameter servers share the model, if the strategy uses any (default: 1)",
    )
    parser.set_defaults(usual_workers=workers, simulated=simulated)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Those of a command that makes one run."""
    parser.add_argument(
        "--strategy",
        metavar="SPEC",
        help="one that `paceline strategies` lists, with any options as in "
        "smooth-switch:step=500,wait=false (default: the script's, or sync)",
    )
    parser.add_argument(
        "--compress",
        metavar="SPEC",
        help="a codec that `paceline strategies` lists, as in top-k:ratio=0.01, or none (default: "
        "the script's, or none)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="a folder for the event log, the settings and the model. With --join, for a copy of "
        "the newest checkpoint",
    )
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="also write the metrics into --out for TensorBoard",
    )
    parser.add_argument(
        "--seed",
        type=whole(0, 2**63 - 1),
        metavar="N",
        help="seeds torch, NumPy and random before the script starts (default: a new one)",
    )


def add_launch_flags(parser: argparse.ArgumentParser, workers: int, fewest: int = 1) -> None:
    """Those of a command that starts live workers."""
    add_cluster_flags(parser, workers, simulated=False, fewest=fewest)
    parser.add_argument(
        "--replicas",
        type=whole(1, _MOST_REPLICAS),
        default=1,
        metavar="N",
        help="how many servers hold each shard. With 2, the run outlives any one (default: 1)",
    )
    add_run_flags(parser)
    parser.add_argument(
        "--parallel",
        metavar="SPEC",
        help="split the model, as in pipeline:stages=2, tensor:size=2 or hybrid, or none. A worker "
        "is then a group, and -n counts processes (default: the script's, or none)",
    )
    parser.add_argument(
        "--timeout",
        type=duration(least=1),
        default=30.0,
        metavar="TIME",
        help="how long a process may be frozen or cut off before it counts as lost (default: 30s)",
    )
    parser.add_argument(
        "--checkpoint-every",
        type=_interval,
        metavar="INTERVAL",
        help="a time, a count such as 500steps, or never (default: 5min, if there is an --out)",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="go on from the newest checkpoint in --out, or start afresh if there is none",
    )
    parser.add_argument(
        "--min-workers",
        type=whole(1, MOST_PROCESSES),
        default=1,
        metavar="N",
        help="with fewer, the run waits for others to join (default: 1)",
    )
    parser.add_argument(
        "--max-restarts",
        type=whole(0, 2**31),
        default=3,
        metavar="N",
        help="how many lost processes are started again, in all (default: 3)",
    )
    parser.add_argument(
        "--etcd",
        metavar="ENDPOINTS",
        help="the members of an etcd cluster, as HOST:PORT,HOST:PORT,... It elects a standby "
        "when the coordinator dies or freezes",
    )
    parser.add_argument(
        "--trust-network",
        action="store_true",
        help="do not encrypt the links between machines, and let GPUs use NCCL between them",
    )


def add_simulation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for",
        dest="duration",
        type=duration(least=1e-6),
        metavar="TIME",
        help="stop at this virtual time, such as 100s or 5min (default: when the script does)",
    )
    parser.add_argument(
        "--evaluate-every",
        type=duration(least=1e-6),
        metavar="TIME",
        help="how often join's evaluate= is called (default: 20 times in the run)",
    )
    parser.add_argument(
        "--measure",
        action="store_true",
        help="time the script's batches again, and do not use the time that is remembered",
    )


def add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, as for python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def script_of(options: argparse.Namespace, verb: str) -> tuple[str, bool, list[str]]:
    """The program, whether it is a module, and its arguments."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UsageError(f"name a script, as in: paceline {verb} -n 4 train.py")
    program, *arguments = command
    if not options.m and not Path(program).is_file():
        hint = " Leave out the interpreter." if program.startswith("python") else ""
        raise UsageError(f"there is no script {program}.{hint}")
    for flag in ("--strategy", "--cluster"):
        if any(word.partition("=")[0] == flag for word in arguments):
            print(
                f"paceline: {flag} follows the script's name, so it goes to the script",
                file=sys.stderr,
            )
    return program, options.m, arguments


def make_job(
    options: argparse.Namespace, program: str, is_module: bool, arguments: list[str]
) -> Job:
    """Flags that the command does not have keep the job's defaults."""
    given = vars(options)
    if given.get("strategy") is not None:
        as_strategy(options.strategy)  # to refuse it before anything starts
    as_codec(given.get("compress"))
    cluster = _cluster_of(options)
    out = given.get("out")
    if given.get("tensorboard"):
        if out is None:
            raise UsageError("--tensorboard needs the run's folder. Name it with --out.")
        require("tensorboard", "--tensorboard")
    names = ("strategy", "compress", "parallel", "timeout", "stagger", "duration", "evaluate_every")
    job = Job(
        program=program,
        is_module=is_module,
        arguments=arguments,
        workers=len(cluster.workers) if cluster else workers_of(options),
        servers=options.servers,
        replicas=given.get("replicas", 1),
        seed=secrets.randbits(31) if given.get("seed") is None else options.seed,
        out=None if out is None else os.path.abspath(os.path.expanduser(out)),
        tensorboard=given.get("tensorboard", False),
        trust_network=given.get("trust_network", False),
        cluster=cluster,
        simulated=options.simulated,
        **{name: given[name] for name in names if name in given},
    )
    job = _with_recovery(job, options) if "resume" in given else job
    if (split := as_split(job.parallel)) and (reason := misfit(job, split._processes)):
        raise UsageError(reason)
    return job


def _with_recovery(job: Job, options: argparse.Namespace) -> Job:
    from paceline.launcher.folder import earlier_settings  # not needed for --help

    seconds, steps = options.checkpoint_every or (_CHECKPOINT_SECONDS, None)
    if job.out is None and (options.resume or any(options.checkpoint_every or ())):
        flag = "--resume" if options.resume else "--checkpoint-every"
        raise UsageError(f"{flag} needs the run's folder. Name it with --out.")
    if job.out is None and options.etcd is not None:
        raise UsageError("--etcd needs the run's folder, for the journal. Name it with --out.")
    listens = vars(options).get("listen") is not None
    if not (job.workers or listens):
        raise UsageError("-n 0 leaves no worker, unless --listen lets other machines bring some.")
    if options.min_workers > job.workers and not listens:
        raise UsageError(f"--min-workers is {options.min_workers}, and there are {job.workers}.")
    seed = job.seed
    if job.out and options.resume and options.seed is None:  # or a random split would change
        seed = (earlier_settings(Path(job.out)) or {}).get("seed", seed)
    split, least = as_split(job.parallel), max(job.workers, options.min_workers)
    size = split._processes if listens and split and split._resized(least) else 0
    return replace(
        job,
        seed=seed,
        checkpoint_seconds=seconds,
        checkpoint_steps=steps,
        thrifty=options.checkpoint_every is None,
        resume=options.resume,
        min_workers=options.min_workers,
        awaited=max(least, size) - job.workers,
        resizable=least < size,
        max_restarts=options.max_restarts,
        etcd=() if options.etcd is None else parse_endpoints(options.etcd),
    )


def workers_of(options: argparse.Namespace) -> int:
    return int(options.usual_workers if options.workers is None else options.workers)


def run_job(job: Job) -> int:
    from paceline.launcher.local import launch  # not needed for --help
    from paceline.report.terminal import best_view

    remark_on_copies()
    return launch(job, best_view())


def remark_on_copies() -> None:
    """It is no error: the tasks may be meant as separate runs."""
    with suppress(UsageError):
        if (task := find_task(os.environ)) and task.size > 1:
            print(
                f"paceline: this is one of {task.size} tasks of {task.engine}, and each launches a "
                "run of its own. For one run, have it start the script itself",
                file=sys.stderr,
            )


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def _or_span(count: Callable[[str], int]) -> Callable[[str], int | range]:
    def parse(text: str) -> int | range:
        least, colon, most = text.partition(":")
        if not colon:
            return count(text)
        if not (span := range(count(least), count(most) + 1)):
            raise argparse.ArgumentTypeError(f"{text!r} is MIN:MAX, so write {most}:{least}")
        return span

    return parse


def _cluster_of(options: argparse.Namespace) -> Cluster | None:
    if options.cluster is None:
        return Cluster.equal(workers_of(options)) if options.simulated else None
    if options.workers is not None:
        raise UsageError("the cluster file says how many workers there are. Leave out -n.")
    cluster = read_cluster(Path(options.cluster).expanduser())
    if options.simulated:
        return cluster
    if len(cluster.workers) > MOST_PROCESSES:
        raise UsageError(
            f"{options.cluster} has {len(cluster.workers):,} workers, and a live run starts at "
            f"most {MOST_PROCESSES:,}. Use paceline simulate."
        )
    return cluster


def duration(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            seconds = units.seconds(text, "it")
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if seconds < least:
            raise argparse.ArgumentTypeError(f"{text!r} is less than {least:g} s")
        return seconds

    return parse


def _interval(text: str) -> tuple[float | None, int | None]:
    """Seconds, or steps."""
    if text == "never":
        return None, None
    if counted := re.fullmatch(r"(\d+) ?steps?", text):
        return None, whole(1, 2**62)(counted[1])
    if text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit: write {text}s or {text}steps")
    return duration(least=0.001)(text), None
