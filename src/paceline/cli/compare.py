"""`paceline compare`."""

import argparse
import signal
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from paceline.codecs import as_codec
from paceline.errors import UsageError
from paceline.launcher import machine
from paceline.launcher import options as flags
from paceline.report.view import View
from paceline.strategies import as_strategy
from paceline.worker.job import Job

_USUAL = ["sync", "async", "adaptive"]


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="simulate several strategies over the same seeds",
        description="Simulate a script under each strategy and each seed, on all cores, and print "
        "a table. The same command continues after an interruption.",
        usage="paceline compare [options] [-m] SCRIPT [ARGUMENT ...]",
        allow_abbrev=False,
    )
    flags.add_cluster_flags(parser, workers=4, simulated=True)
    parser.add_argument(
        "--strategy",
        dest="strategies",
        action="append",
        metavar="SPEC",
        help=f"once for each; the others are held against the first (default: {', '.join(_USUAL)})",
    )
    parser.add_argument(
        "--compress",
        dest="codecs",
        action="append",
        metavar="SPEC",
        help="once for each codec, or none, to try with every strategy (then sync by default)",
    )
    parser.add_argument(
        "--seeds",
        type=flags.whole(1, 10_000),
        default=3,
        metavar="N",
        help="how many runs of each strategy (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=flags.whole(0, 2**62),
        default=1,
        metavar="N",
        help="the first seed (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="the folder for the runs and their report (default: runs/compare-SCRIPT-CLUSTER)",
    )
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="for the table (default: the first that evaluate= returns, or the training loss)",
    )
    parser.add_argument(
        "--jobs",
        type=flags.whole(1, 4096),
        metavar="N",
        help="how many runs at a time (default: one for each core, or one if there is a GPU)",
    )
    flags.add_simulation_flags(parser)
    flags.add_script(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    from paceline.sim.trials import run_trials  # not needed for --help

    view = View()
    folder, jobs = _plan(options, view)
    by_seed = [job for same_seed in zip(*jobs.values(), strict=True) for job in same_seed]
    processes = options.jobs or (1 if machine.gpus() else machine.cores())
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        failed = run_trials(folder, by_seed, view, processes)
    except KeyboardInterrupt as interruption:
        view.note(f"interrupted. The finished runs are in {folder}; the same command continues")
        return 128 + int(interruption.args[0] if interruption.args else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if len(failed) < len(by_seed):
        _present(folder, jobs, failed, options.metric, view)
    if failed:
        view.note(f"error: {len(failed)} of {len(by_seed)} runs failed, and are not in the table")
    return int(bool(failed))


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def _plan(options: argparse.Namespace, view: View) -> tuple[Path, dict[str, list[Job]]]:
    from paceline.sim.measure import with_batch_seconds
    from paceline.sim.trials import stored_settings

    pairs = [
        (str(as_strategy(strategy)), codec and str(as_codec(codec) or "none"))
        for strategy in options.strategies or (["sync"] if options.codecs else _USUAL)
        for codec in options.codecs or [None]
    ]
    names = ["+".join(filter(None, pair)) for pair in pairs]
    if len(set(names)) < len(names):
        raise UsageError(f"{max(names, key=names.count)} is given twice. Keep one.")
    base = flags.make_job(options, *flags.script_of(options, "compare"))
    script = base.program.rpartition(".")[2] if base.is_module else Path(base.program).stem
    setting = Path(options.cluster).stem if options.cluster else base.workers
    folder = Path(base.out or f"runs/compare-{script}-{setting}").absolute()

    def jobs(base: Job) -> dict[str, list[Job]]:
        return {
            name: [
                replace(like, seed=seed, out=str(folder / name.replace(":", ",") / f"seed-{seed}"))
                for seed in range(base.seed, base.seed + options.seeds)
            ]
            for name, (strategy, codec) in zip(names, pairs, strict=True)
            for like in [replace(base, strategy=strategy, compress=codec)]
        }

    # Runs that are continued keep the time that was measured when they began.
    earlier = [stored_settings(job) for group in jobs(base).values() for job in group]
    seconds = next((stored.get("batch_seconds") for stored in earlier if stored), None)
    if isinstance(seconds, float) and not options.measure:
        return folder, jobs(replace(base, batch_seconds=seconds))
    return folder, jobs(with_batch_seconds(base, view, options.measure))


def _present(
    folder: Path, jobs: dict[str, list[Job]], failed: list[Job], metric: str | None, view: View
) -> None:
    from paceline.report.comparison import comparison
    from paceline.report.page.document import write_report
    from paceline.report.records import read_run

    runs = {
        name: [read_run(job.out or "") for job in group if job not in failed]
        for name, group in jobs.items()
    }
    view.output("\n".join(comparison(runs, metric)), is_error=False)
    paths = [Path(job.out or "") for group in jobs.values() for job in group]
    write_report([path for path in paths if path.exists()], folder / "report.html")
    view.note(f"the runs are in {folder}, and their report is {folder / 'report.html'}")
