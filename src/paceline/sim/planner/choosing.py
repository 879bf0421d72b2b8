"""From a job to a printed plan."""

import msgspec
from msgspec.structs import replace

from paceline.errors import UsageError
from paceline.launcher import machine
from paceline.launcher.job import Job
from paceline.report.records import read_run
from paceline.report.view import View
from paceline.sim.cluster.description import Cluster
from paceline.sim.measure import run_apart
from paceline.sim.planner import table
from paceline.sim.planner.forecast import Setting, rank
from paceline.sim.planner.observed import Observed
from paceline.sim.planner.profile import USUAL, Choice, Profile, ProfileRequest
from paceline.sim.planner.topology import Topology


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
        lines = ([] if observed.described else table.observations(cluster)) + observed.remarks
    processors = (len(machine.gpus()) or 1) if profile.basics.gpu else machine.cores()
    crowding = max(1.0, len(cluster.workers) / processors) if here else 1.0
    setting = Setting(profile, cluster, job.servers, crowding)
    ranked = rank(setting)
    lines += [*table.facts(setting), "", *table.table(ranked, profile), ""]
    view.output("\n".join(lines + table.verdict(ranked, setting, job)), is_error=False)
    if not trial:
        return 0
    from paceline.sim.planner.trial import try_out  # it imports torch

    return int(bool(try_out(ranked, setting, job, view)))


def on_one_host(cluster: Cluster) -> Cluster:
    workers = tuple(replace(worker, host="here") for worker in cluster.workers)
    return Cluster(workers, server_host="here")


def measure(job: Job, cluster: Cluster, more: list[Choice]) -> Profile | None:
    """With the threads that a worker would have, if its host were this machine."""
    topology = Topology(cluster)
    choices = list(dict.fromkeys([*USUAL, *more]))
    order = ProfileRequest(
        choices, len(cluster.workers), len(topology.sizes), job.servers, bool(job.parallel)
    )
    threads = machine.thread_environment(max(topology.sizes.values()))
    text = msgspec.json.encode(order).decode()
    found = run_apart(job, "paceline.sim.planner.probe", text, environment=threads)
    profile: Profile | None = msgspec.json.decode(found, type=Profile | None)
    return profile
