"""From a job to the plan that `paceline plan` prints."""

import math
import shlex
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from paceline.cluster.description import Cluster
from paceline.cluster.topology import Topology
from paceline.errors import UsageError
from paceline.launcher import machine
from paceline.report.comparison import aligned
from paceline.report.records import read_run
from paceline.report.view import View, counted
from paceline.sim.measure import run_apart
from paceline.sim.planner.forecast import Forecast, Setting, best_exact, rank
from paceline.sim.planner.observed import Observed
from paceline.sim.planner.profile import USUAL, Choice, Profile, ProfileRequest
from paceline.strategies.auto import flags_for
from paceline.worker.job import Job

_TIE = 1.1


def plan(job: Job, here: bool, run: str | None, trial: bool) -> int | None:
    """Returns the exit status, or None if the script splits its model.

    Args:
        here: the job's workers are all on this machine.
        run: the folder of a run whose cluster takes the place of the job's.
    """
    assert job.cluster
    view = View()
    observed = Observed(read_run(run)) if run is not None else None
    cluster = observed.cluster if observed else on_one_host(job.cluster) if here else job.cluster
    view.note("starting the script, to measure it for a few seconds")
    profile = measure(job, cluster, [observed.choice] if observed and observed.predictable else [])
    if profile is None:
        return None
    if not profile.options:
        raise UsageError(f"no strategy takes this script: {next(iter(profile.refused.values()))}")
    lines = []
    if observed:
        cluster = observed.fitted(profile)
        lines = ([] if observed.described else _observations(cluster)) + observed.remarks
    processors = (len(machine.gpus()) or 1) if profile.basics.gpu else machine.cores()
    crowding = max(1.0, len(cluster.workers) / processors) if here else 1.0
    setting = Setting(profile, cluster, job.servers, crowding)
    ranked = rank(setting)
    lines += [*_facts(setting), "", *_table(ranked, profile), ""]
    view.output("\n".join(lines + verdict(ranked, setting, job)), is_error=False)
    if not trial:
        return 0
    from paceline.sim.planner.trial import try_out  # it imports torch

    return int(bool(try_out(ranked, setting, job, view)))


def on_one_host(cluster: Cluster) -> Cluster:
    workers = tuple(replace(worker, host="here") for worker in cluster.workers)
    return Cluster(workers, server_host="here")


def measure(
    job: Job, cluster: Cluster, more: list[Choice], usual: Sequence[Choice] = USUAL
) -> Profile | None:
    """With the threads that a worker would have, if its host were this machine."""
    topology = Topology(cluster)
    choices = list(dict.fromkeys([*usual, *more]))
    order = ProfileRequest(choices, len(cluster.workers), job.servers, bool(job.parallel))
    threads = machine.thread_environment(max(topology.sizes.values()))
    text = msgspec.json.encode(order).decode()
    found = run_apart(job, "paceline.sim.planner.probe", text, environment=threads)
    profile: Profile | None = msgspec.json.decode(found, type=Profile | None)
    return profile


def _facts(setting: Setting) -> list[str]:
    profile, cluster = setting.profile, setting.cluster
    batch = f"A batch of {profile.batch:,}" if profile.batch else "A batch"
    hosts = counted(len(Topology(cluster).sizes), "host")
    return [
        f"{batch} takes {_ms(profile.compute(1.0))} ms here, the optimizer "
        f"{_ms(profile.basics.step)} ms, and one worker alone {_ms(profile.alone)} ms in all.",
        f"The model has {profile.basics.size / 1e6:,.3g} MB. Predicted for "
        f"{counted(len(cluster.workers), 'worker')} on {hosts}, in ms for each loader batch:",
    ]


def _observations(cluster: Cluster) -> list[str]:
    """What has been read from a run."""
    speeds = [worker.speed for worker in cluster.workers]
    span = " to ".join(dict.fromkeys(f"{speed:.2g}" for speed in (min(speeds), max(speeds))))
    line = f"From the run: workers at {span} times the speed here"
    if late := max(w.delay.probability if w.delay else 0.0 for w in cluster.workers):
        line += f", late on up to {late:.0%} of their leases"
    wire = Topology(cluster).wire(range(len(cluster.workers)))
    if math.isfinite(wire.bandwidth):
        line += f", and links of about {wire}"
    return [f"{line}."]


def _table(ranked: Sequence[Forecast], profile: Profile) -> list[str]:
    rows = [["flags", "step", "compute", "wire", "codec", "waiting", "exact", "limit"]]
    for each in ranked:
        times = map(_ms, (each.step, each.compute, each.wire, each.codec, each.waiting))
        exact = "yes" if each.choice.exact else "no"
        rows.append([" ".join(_flags(each.choice, profile)), *times, exact, each.limit])
    return aligned(rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows])


def verdict(ranked: Sequence[Forecast], setting: Setting, job: Job) -> list[str]:
    """The lines under the table, which say what to run."""
    profile, advisable = setting.profile, [each for each in ranked if each.choice.advisable]
    fastest = advisable[0] if advisable else None
    lines = []
    if exact := best_exact(ranked):
        lines += ["The best exact choice, which computes what one process would:"]
        lines += [f"  {_command(exact.choice, setting, job)}"]
        if profile.by_piece:
            lines += ["  (apart from batch statistics and random layers, which see each piece)"]
        lines += _against_one(exact, setting)
    best = exact
    auto = next((each for each in advisable if each.choice == Choice("auto")), None)
    if auto and auto.plan and exact and _TIE * auto.step < exact.step:
        best = auto
        lines += [
            f"This is {exact.step / auto.step:.2g} times as fast, and changes the mathematics no "
            "more than it must:",
            f"  {_command(auto.choice, setting, job)}",
            f"  It would take about {flags_for(auto.plan)}.",
            *_against_one(auto, setting),
        ]
    if best and fastest and best.step <= _TIE * fastest.step:
        lines += ["No other choice that is advised is predicted to be more than a tenth faster."]
    elif fastest:
        gain = (
            f"{exact.step / fastest.step:.2g} times as fast as the exact one"
            if exact
            else "the fastest"
        )
        lines += [
            f"In batches a second, this is {gain}:",
            f"  {_command(fastest.choice, setting, job)}",
            "It changes the mathematics, as all rows without a yes do. They may need more batches "
            "or another",
            "learning rate, and speed says nothing of that. Try them with --trial, or with "
            "paceline compare.",
        ]
    if others := [str(each.choice) for each in ranked if not each.choice.advisable]:
        lines += [f"Not advised, since they can learn much less than sync: {', '.join(others)}."]
    reasons: dict[str, list[str]] = {}
    for name, reason in profile.refused.items():
        reasons.setdefault(reason, []).append(name)
    return lines + [f"Left out, {', '.join(names)}: {why}" for why, names in reasons.items()]


def _against_one(forecast: Forecast, setting: Setting) -> list[str]:
    slower = forecast.step > setting.profile.alone and len(setting.cluster.workers) > 1
    return ["  It is slower than one worker alone on this machine."] * slower


def _flags(choice: Choice, profile: Profile) -> list[str]:
    codec = choice.codec or ("none" if "compress" in profile.own else None)
    return ["--strategy", choice.strategy, *(["--compress", codec] if codec else [])]


def _command(choice: Choice, setting: Setting, job: Job) -> str:
    """On several hosts it is the head's, which prints the command for the others."""
    topology, workers = Topology(setting.cluster), len(setting.cluster.workers)
    words = ["paceline", "run", "-n", str(workers)]
    if not topology.one_host:
        head = topology.sizes[setting.cluster.server_host or topology.hosts[0]]
        words[3:] = [str(head), "--listen", "HOST:PORT", "--min-workers", str(workers)]
    words += _flags(choice, setting.profile)
    exchange = next(o.exchange for o in setting.profile.options if o.choice == choice)
    if setting.servers > 1 and exchange == "server":
        words += ["--servers", str(setting.servers)]
    if "parallel" in setting.profile.own:
        words += ["--parallel", "none"]
    return shlex.join([*words, *["-m"] * job.is_module, job.program, *job.arguments])


def _ms(seconds: float) -> str:
    value = 1000 * seconds
    return "0" if not value else f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"
