"""The cluster that a run's log shows: hosts, speeds, delays and links."""

import math
from dataclasses import replace as changed

import msgspec
import numpy as np
from msgspec.structs import replace

from paceline.codecs import as_codec
from paceline.errors import UsageError
from paceline.report.records import Array, RunRecord
from paceline.sim.cluster.description import Cluster, Delay, Machine, NetworkLink
from paceline.sim.planner.forecast import Setting, forecast
from paceline.sim.planner.profile import Choice, Profile
from paceline.strategies import Sandblaster, as_strategy

_LEAST_UPDATES = 4
_LATE = 1.5  # times a worker's usual lease, from which on the rest is a delay
_SLOWEST, _FASTEST = 1e4, 2e10  # bytes a second
_HALVINGS = 11
_NOTICEABLE = 1.1  # times the step with free links


class Observed:
    """Raises `UsageError` if the run shows too little."""

    def __init__(self, run: RunRecord) -> None:
        self.choice = Choice(run.strategy or "sync", run.codec)
        self.predictable = _predictable(self.choice)
        self.remarks: list[str] = []
        self._run = run
        self.described = run.settings.get("cluster") is not None
        self.cluster = self._from_settings() if self.described else self._hosts()

    def fitted(self, profile: Profile) -> Cluster:
        """With the speeds and links that explain the run."""
        if self.described:
            return self.cluster
        workers = [self._paced(profile, *each) for each in enumerate(self.cluster.workers)]
        cluster = replace(self.cluster, workers=tuple(workers))
        if all(worker.host == cluster.server_host for worker in workers):
            return cluster
        return self._linked(profile, cluster)

    def _from_settings(self) -> Cluster:
        try:
            cluster = msgspec.convert(self._run.settings["cluster"], Cluster)
        except msgspec.ValidationError as error:
            raise UsageError(f"the settings of {self._run.path} are damaged: {error}.") from None
        self.remarks.append(f"The run was {self._run.label}, so its cluster file is what counts.")
        return cluster

    def _hosts(self) -> Cluster:
        run, path = self._run, self._run.path
        if run.parallel or not self.predictable:
            raise UsageError(
                f"{path} ran with {run.parallel or self.choice}, whose times say little about "
                "other choices. Name another run, or describe the machines with --cluster."
            )
        work = run.committed
        if len(run.updates.time) < _LEAST_UPDATES or not np.isfinite(work.busy).all():
            raise UsageError(f"{path} has too few timed updates to plan from. Name a longer run.")
        if not run.hosts:
            self.remarks.append("The log names no hosts, so each worker counts as one.")
        hosts = dict(enumerate(run.hosts))
        self._ranks = [int(rank) for rank in np.unique(work.worker)]
        workers = [
            Machine(f"worker-{r}", host=f"own-{r}" if hosts.get(r) is None else f"host-{hosts[r]}")
            for r in self._ranks
        ]
        # Servers run beside the launcher, as do the first workers.
        server = workers[0].host if run.server_host is None else f"host-{run.server_host}"
        shared = any(worker.host == server for worker in workers)
        return Cluster(tuple(workers), server_host=server if shared else None)

    def _paced(self, profile: Profile, position: int, machine: Machine) -> Machine:
        work = self._run.committed
        own = np.flatnonzero((work.worker == self._ranks[position]) & (work.samples > 0))
        own = own[len(own) // 10 :]  # the first are cold
        if not len(own):
            return machine
        parts = work.samples[own] / profile.batch if profile.batch else np.ones(len(own))
        here = np.array([profile.compute(part) for part in parts])
        ratios = work.busy[own] / here
        late = ratios > _LATE * np.quantile(ratios, 0.1)
        slowness = max(float(ratios[~late].mean()), 1e-6)
        delays = (work.busy[own] - slowness * here)[late]
        return replace(machine, speed=1 / slowness, delay=_delay(delays, len(own)))

    def _linked(self, profile: Profile, cluster: Cluster) -> Cluster:
        """With the one bandwidth at which the run's own choice is predicted as it was."""
        option = next((o for o in profile.options if o.stands_for(self.choice)), None)
        if option is None:
            raise UsageError(
                f"{self._run.path} ran with {self.choice}, which this script does not allow. Name "
                "the script of that run."
            )
        servers = self._run.settings.get("servers")
        setting = Setting(profile, cluster, servers if isinstance(servers, int) else 1)

        def at(bandwidth: float) -> Cluster:
            link = NetworkLink(bandwidth)
            workers = tuple(replace(worker, link=link) for worker in cluster.workers)
            return replace(cluster, workers=workers, server=link)

        def step(bandwidth: float) -> float:
            return forecast(changed(setting, cluster=at(bandwidth)), option).step

        least, seen = _NOTICEABLE * step(_FASTEST), self._step()
        low, high = _SLOWEST, _FASTEST
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if step(middle) > max(seen, least) else (low, middle)
        if seen < 1.2 * least:
            self.remarks.append(
                "The links hardly slowed that run, so they may be much faster than is assumed "
                "here. A short run of plain sync would show."
            )
        return at(math.sqrt(low * high))

    def _step(self) -> float:
        """Seconds for a batch. The median of several stretches, since epochs end with pauses."""
        updates = self._run.updates
        last = len(updates.time) - 1
        each = max(1, 4 * len(self.cluster.workers) * (not self.choice.strategy.startswith("sync")))
        first = max(1, last // 10)
        edges = np.linspace(first, last, max(2, min(16, (last - first) // each))).astype(int)
        seconds, steps = np.diff(updates.time[edges]), np.diff(updates.steps[edges])
        return float(np.median(seconds / np.maximum(steps, 1)))


def _predictable(choice: Choice) -> bool:
    """A script's own strategy or codec is unknown here, and a line search needs real losses."""
    try:
        as_codec(choice.codec)
        return not isinstance(as_strategy(choice.strategy), Sandblaster)
    except UsageError:
        return False


def _delay(delays: Array, leases: int) -> Delay | None:
    """The lognormal one with the same mean and variance."""
    if not len(delays) or (mean := float(delays.mean())) <= 0:
        return None
    variance = math.log1p(float(delays.var()) / mean**2)
    median = mean * math.exp(-variance / 2)
    return Delay.lognormal(median, math.sqrt(variance), len(delays) / leases)
