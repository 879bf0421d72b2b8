"""What `paceline plan` prints."""

import shlex
from collections.abc import Sequence

from paceline.launcher.job import Job
from paceline.report.comparison import aligned
from paceline.report.view import counted
from paceline.sim.cluster.description import Cluster
from paceline.sim.planner.forecast import Forecast, Setting
from paceline.sim.planner.profile import Choice, Profile
from paceline.sim.planner.topology import Topology

_TIE = 1.1


def facts(setting: Setting) -> list[str]:
    profile, cluster = setting.profile, setting.cluster
    batch = f"A batch of {profile.batch:,}" if profile.batch else "A batch"
    hosts = counted(len(Topology(cluster).sizes), "host")
    return [
        f"{batch} takes {_ms(profile.compute(1.0))} ms here, the optimizer "
        f"{_ms(profile.basics.step)} ms, and one worker alone {_ms(profile.alone)} ms in all.",
        f"The model has {profile.basics.size / 1e6:,.3g} MB. Predicted for "
        f"{counted(len(cluster.workers), 'worker')} on {hosts}, in ms for each loader batch:",
    ]


def observations(cluster: Cluster) -> list[str]:
    """What has been read from a run."""
    speeds = [worker.speed for worker in cluster.workers]
    span = " to ".join(dict.fromkeys(f"{speed:.2g}" for speed in (min(speeds), max(speeds))))
    line = f"From the run: workers at {span} times the speed here"
    if late := max(w.delay.probability if w.delay else 0.0 for w in cluster.workers):
        line += f", late on up to {late:.0%} of their leases"
    if bandwidth := cluster.workers[0].link.bandwidth:
        line += f", and links of about {float(f'{bandwidth * 8e-6:.2g}'):,g} Mbit/s"
    return [f"{line}."]


def table(ranked: Sequence[Forecast], profile: Profile) -> list[str]:
    rows = [["flags", "step", "compute", "wire", "codec", "waiting", "exact", "limit"]]
    for each in ranked:
        times = map(_ms, (each.step, each.compute, each.wire, each.codec, each.waiting))
        exact = "yes" if each.choice.exact else "no"
        rows.append([" ".join(flags(each.choice, profile)), *times, exact, each.limit])
    return aligned(rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows])


def verdict(ranked: Sequence[Forecast], setting: Setting, job: Job) -> list[str]:
    profile, fastest = setting.profile, ranked[0]
    lines = []
    if exact := best_exact(ranked):
        lines += ["The best exact choice, which computes what one process would:"]
        lines += [f"  {command(exact.choice, setting, job)}"]
        if profile.by_piece:
            lines += ["  (apart from batch statistics and random layers, which see each piece)"]
        if exact.step > profile.alone and len(setting.cluster.workers) > 1:
            lines += ["  It is slower than one worker alone on this machine."]
    if exact and exact.step <= _TIE * fastest.step:
        lines += ["No other choice is predicted to be more than a tenth faster."]
    else:
        gain = f"{exact.step / fastest.step:.2g} times as fast" if exact else "the fastest"
        lines += [
            f"In batches a second, this is {gain}:",
            f"  {command(fastest.choice, setting, job)}",
            "It changes the mathematics, as all rows without a yes do. They may need more batches "
            "or another",
            "learning rate, and speed says nothing of that. Try them with --trial, or with "
            "paceline compare.",
        ]
    reasons: dict[str, list[str]] = {}
    for name, reason in profile.refused.items():
        reasons.setdefault(reason, []).append(name)
    return lines + [f"Left out, {', '.join(names)}: {why}" for why, names in reasons.items()]


def best_exact(ranked: Sequence[Forecast]) -> Forecast | None:
    return next((each for each in ranked if each.choice.exact), None)


def flags(choice: Choice, profile: Profile) -> list[str]:
    codec = choice.codec or ("none" if "compress" in profile.own else None)
    return ["--strategy", choice.strategy, *(["--compress", codec] if codec else [])]


def command(choice: Choice, setting: Setting, job: Job) -> str:
    """On several hosts it is the head's, which prints the command for the others."""
    topology, workers = Topology(setting.cluster), len(setting.cluster.workers)
    words = ["paceline", "run", "-n", str(workers)]
    if not topology.one_host:
        head = topology.sizes[setting.cluster.server_host or topology.hosts[0]]
        words[3:] = [str(head), "--listen", "HOST:PORT", "--min-workers", str(workers)]
    words += flags(choice, setting.profile)
    exchange = next(o.exchange for o in setting.profile.options if o.choice == choice)
    if setting.servers > 1 and exchange == "server":
        words += ["--servers", str(setting.servers)]
    if "parallel" in setting.profile.own:
        words += ["--parallel", "none"]
    return shlex.join([*words, *["-m"] * job.is_module, job.program, *job.arguments])


def _ms(seconds: float) -> str:
    value = 1000 * seconds
    return "0" if not value else f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"
