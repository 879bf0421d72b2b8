"""The times of workers that average their weights in the background, and the plans that they take.

The coordinator lends a batch only when all have ended the last. Such workers do not wait for that,
so each has a clock of its own here, which may be behind the coordinator's.
"""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from paceline.cluster.topology import Topology
from paceline.comm.virtual.network import Network
from paceline.coordinator.exchange_time import BOUNDARY, HANDLING, AllreduceTime, fragment_time
from paceline.coordinator.messages import Grant
from paceline.strategies.background import AveragingPlan, Background, Timings, Workload


class _Arrival(NamedTuple):
    """Of a fragment's means, which are on their way."""

    time: float
    size: int
    seconds: float  # since the last worker has sent it


class BackgroundNetwork(Network):
    """Args:
    entries, dense: of the parameters that are trained, as in `Workload`.
    """

    _boundary = BOUNDARY

    def __init__(self, topology: Topology, strategy: Background, entries: int, dense: int) -> None:
        super().__init__(topology)
        self.chooser = strategy._chooser()
        self._load = Workload(entries, dense, [*topology.sizes.values()], strategy.via == "server")
        self._members: list[int] = []
        self._free_at: dict[int, float] = {}  # when each worker can begin its next share
        self._work: dict[int, float] = {}  # its seconds on the batch in hand
        self._link_free_at = 0.0
        self._arrivals: deque[_Arrival] = deque()

    @property
    def plan(self) -> AveragingPlan:
        return self.chooser.mildest()

    def begin(self, members: Collection[int], step: float) -> None:
        """New workers time their links, as live ones do. A share takes them `step` seconds."""
        untimed, self._members = not set(members).issubset(self._members), list(members)
        if untimed and self.chooser.measures:
            self.chooser.forget()
            size = self._load.dense
            empty, full = (self._time(n).seconds + 2 * HANDLING for n in (0, size))
            probe = Timings([step], [0.0], empty, [(size, full)])
            self.chooser.observe([probe] * len(members), self._load)

    def pull(self, worker: int, size: float, now: float, grant: Grant) -> float:
        return max(self._free_at.setdefault(worker, now), self._opens_at)

    def worked(self, worker: int, start: float, done: float) -> None:
        self._free_at[worker] = done
        self._work[worker] = self._work.get(worker, 0.0) + done - start

    def send(self, size: int) -> float:
        """All have ended a batch, and send `size` bytes. Returns what they wait, added up."""
        self._arrivals.append(self._carry(size))
        due, exchanges = 0.0, []
        while len(self._arrivals) > self.plan.delay:
            due, merged, seconds = self._arrivals.popleft()
            exchanges.append((merged, seconds + 2 * HANDLING))
        waits = {w: max(0.0, due - self._free_at.get(w, due)) for w in self._members}
        self._free_at |= {w: max(due, self._free_at.get(w, due)) for w in self._members}
        work, self._work = self._work, {}
        told = [Timings([work.get(w, 0.0)], [wait], 0.0, exchanges) for w, wait in waits.items()]
        self.chooser.observe(told, self._load)
        return sum(waits.values())

    def bring_together(self, live: Collection[int], size: int, now: float) -> None:
        """They send `size` bytes, wait for all means, and confirm that to each other."""
        members, self._members = self._members, [w for w in self._members if w in live]
        self._link_free_at = max(self._link_free_at, now)
        end = self._carry(size).time + self._topology.wire(self._members).latency if size else now
        if set(live) != set(members):  # they form a new group
            end += self.between_passes(live)
        if not set(live).issubset(members):  # and a joiner gets the model
            end += self._load.dense / self._topology.wire(live).bandwidth
        self._free_at = dict.fromkeys(live, end)
        self._arrivals.clear()
        self._work.clear()

    def reopen(self, live: Collection[int], now: float) -> None:
        super().reopen(live, now)
        self._free_at.clear()

    def _carry(self, size: int) -> _Arrival:
        """The link is free for the next fragment while this one crosses it."""
        members, time = self._members, self._time(size)
        sent = max([self._free_at.get(worker, 0.0) for worker in members], default=0.0)
        start = max(self._link_free_at, sent)
        self._link_free_at = start + time.sent / self._topology.wire(members).bandwidth
        return _Arrival(start + time.seconds, size, start + time.seconds - sent)

    def _time(self, size: int) -> AllreduceTime:
        topology = self._topology
        members = sorted(self._members, key=topology.beside_server, reverse=True)
        wire = topology.wire(members)
        return fragment_time(size, topology.counts(members), wire, self._load.relayed)
