"""The cluster that a run's log shows: hosts, speeds, delays and links."""

import math
from dataclasses import replace as changed
from statistics import median

import msgspec
import numpy as np
from msgspec.structs import replace

from paceline.cluster.description import Cluster, Delay, Machine, NetworkLink
from paceline.codecs import as_codec
from paceline.errors import UsageError
from paceline.net.peer_state import FASTEST
from paceline.report.records import Array, RunRecord
from paceline.sim.planner.exchanges import PAYLOAD
from paceline.sim.planner.forecast import Setting, forecast
from paceline.sim.planner.profile import Choice, Profile
from paceline.strategies import Sandblaster, as_strategy

_LEAST_UPDATES = 4
_LATE = 1.5  # times a worker's usual lease, from which on the rest is a delay
_NARROWEST, _WIDEST = 1e4, 2e10  # bytes a second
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
        """With the links that the workers have measured.

        Their bandwidth may be unknown, or only a lower bound: the workers share a server's link,
        and nothing beyond `FASTEST` is measured. It is then raised to the one at which the run's
        own choice is predicted as it was.
        """
        links = self._measured_links()
        known = [link.bandwidth for link in links if link.bandwidth]
        option = next((o for o in profile.options if o.stands_for(self.choice)), None)
        if option is None:
            raise UsageError(
                f"{self._run.path} ran with {self.choice}, which this script does not allow. Name "
                "the script of that run."
            )
        servers = self._run.settings.get("servers")
        setting = Setting(profile, cluster, servers if isinstance(servers, int) else 1)

        def at(least: float) -> Cluster:
            *own, server = [
                replace(link, bandwidth=max(least, link.bandwidth or min(known, default=0.0)))
                for link in links
            ]
            workers = [replace(w, link=link) for w, link in zip(cluster.workers, own, strict=True)]
            return replace(cluster, workers=tuple(workers), server=server)

        if known and min(known) < FASTEST and option.exchange == "allreduce":
            return at(0.0)

        def step(bandwidth: float) -> float:
            return forecast(changed(setting, cluster=at(bandwidth)), option).step

        least, seen = _NOTICEABLE * step(_WIDEST), self._step()
        low, high = _NARROWEST, _WIDEST
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if step(middle) > max(seen, least) else (low, middle)
        if seen < 1.2 * least and not (known and min(known) < FASTEST):
            self.remarks.append(
                "The links hardly slowed that run, so they may be much faster than is assumed "
                "here. A short run of plain sync would show."
            )
        return at(math.sqrt(low * high))

    def _measured_links(self) -> list[NetworkLink]:
        """Each worker's, and last the server's.

        A worker knows only its round trip to the coordinator. Half of the shortest is put down to
        the head's link, which is right if all hosts are equally far apart.
        """
        events = [[e for e in self._run.links if e.worker == rank] for rank in self._ranks]
        trips = [median([e.round_trip for e in each] or [0.0]) for each in events]
        rates = [median([e.bandwidth for e in each if e.bandwidth] or [0.0]) for each in events]
        head = min(filter(None, trips), default=0.0) / 4
        links = [
            NetworkLink(rate / PAYLOAD or None, trip / 2 - head if trip else head)
            for trip, rate in zip(trips, rates, strict=True)
        ]
        return [*links, NetworkLink(max(rates) / PAYLOAD or None, head)]

    def _step(self) -> float:
        """Seconds for a batch, until any worker was set aside.

        It is the median of several stretches, since epochs end with pauses.
        """
        updates = self._run.updates
        left = min([c.time for c in self._run.changes if c.kind == "set aside"], default=math.inf)
        last = max(_LEAST_UPDATES, int(np.searchsorted(updates.time, left))) - 1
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
    middle = mean * math.exp(-variance / 2)
    return Delay.lognormal(middle, math.sqrt(variance), len(delays) / leases)
