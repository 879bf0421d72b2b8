"""The clock, the coordinator, and the workers that the one script stands for.

Outside of passes the script is the main worker, and the others say whatever it says.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from paceline.cluster.description import Cluster, Pace
from paceline.cluster.topology import Topology
from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.errors import RunFailed

SERVER = m.server_address(0)


class World:
    """The script's channel to the coordinator.

    Args:
        batch_seconds: the measured time of a loader batch, for machines that state none.
        servers: how many share the model. It changes the timing, and not the arithmetic.
        duration: the time at which the run is stopped.
    """

    measures = False
    """Whether the run only times the script's body, on one worker."""

    def __init__(
        self,
        cluster: Cluster,
        seed: int = 0,
        batch_seconds: float = 1.0,
        servers: int = 1,
        duration: float | None = None,
    ) -> None:
        self.cluster = cluster
        self.topology = Topology(cluster)
        self.servers = servers
        self.coordinator = Coordinator(cluster.founders, 1, math.inf)
        self.team = self.coordinator.team
        self.now = 0.0
        self.rank = 0  # the worker that the script is at present
        self.plan: m.Plan | None = None
        self.cut = False  # whether this pass has been ended early
        self.for_server: deque[m.Message] = deque()
        self.on_answer: Callable[[m.Norm | m.Ruling], None] = lambda answer: None
        self.evaluate: Callable[[], None] = lambda: None
        self._batch_seconds = batch_seconds
        self._duration = math.inf if duration is None else duration
        self._paces = [Pace(machine, seed, rank) for rank, machine in enumerate(cluster.workers)]
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._inbox: deque[m.Message] = deque()
        self._told: set[int] = set()  # workers that have the pass's last grant
        self._expired = False
        for rank, machine in enumerate(cluster.workers):
            if machine.join:
                self.at(machine.join, self._admit)
            if machine.die is not None:
                self.at(machine.die, self._kill, rank)

    @property
    def pass_over(self) -> bool:
        live = self.team.live
        return len(self._told) >= len(live) and self._told.issuperset(live)

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action, arguments))

    def pace(self, contribution: m.Contribution) -> None:
        """Give a contribution the time that its machine would have taken."""
        batches = contribution.batches
        contribution.busy = self._paces[self.rank].busy(batches, batches * self._batch_seconds)

    def share_seconds(self, workers: Iterable[int]) -> float:
        """What a batch takes them if their shares follow their speeds, without any delay."""
        machines = [self.cluster.workers[worker] for worker in workers]
        times = [(each.compute or self._batch_seconds) / each.speed for each in machines]
        return 1 / sum([1 / max(seconds, 1e-9) for seconds in times])

    def step(self) -> None:
        """Let time pass until the next thing happens."""
        if self._agenda[0][0] > self._duration and not self._expired:
            self._advance(self._duration)
            self._expired = True
            self._end(min(self.team.live), stop=True)
            return
        time, _, action, arguments = heapq.heappop(self._agenda)
        self._advance(min(time, self._duration))
        action(*arguments)

    def stop_soon(self) -> None:
        """Stop the run before any more time passes."""
        self._duration = min(self._duration, self.now)

    def tell(self, sender: int, message: m.Message) -> None:
        self.coordinator.receive(sender, message, self.now)
        self._collect()

    def finish_pass(self, worker: int) -> None:
        self._told.add(worker)

    def send(self, message: m.Message) -> None:
        match message:
            case m.Hello():
                for address in (*self.team.live, SERVER):
                    self.tell(address, message)
                self.tell(SERVER, m.Arrive("join", {}))
            case m.End() if not self.pass_over:
                self._end(self.rank, message.stop)
            case m.End():
                self.end_for_all(message.stop)
            case m.Arrive() | m.Left():
                if isinstance(message, m.Arrive) and message.plan:
                    self.plan, self.cut, self._told = message.plan, False, set()
                for worker in sorted(self.team.live, key=lambda worker: worker != self.rank):
                    self.tell(worker, message)
            case _:
                self.tell(self.rank if self.rank in self.team.live else SERVER, message)

    def end_for_all(self, stop: bool) -> None:
        for worker in self.team.live:
            self.tell(worker, m.End(stop))

    def receive(self) -> m.Message:
        return self._inbox.popleft()

    def close(self) -> None:
        pass

    def passing(self, time: float) -> None:
        """The clock is about to move on to `time`."""

    def happened(self) -> None:
        """The coordinator may have recorded events."""

    def _advance(self, time: float) -> None:
        self.passing(time)
        self.now = time

    def _end(self, worker: int, stop: bool) -> None:
        self.cut = True
        self.tell(worker, m.End(stop))

    def _admit(self) -> None:
        if not self._expired:
            self.coordinator.admit(self.now)
            self._collect()

    def _kill(self, worker: int) -> None:
        if not self._expired:
            self.tell(worker, m.Gone(worker, "the cluster file has it die"))

    def _collect(self) -> None:
        coordinator = self.coordinator
        for address, message in coordinator.out.take_messages():
            if address == self.team.main and isinstance(message, m.Rest | m.Proceed | m.Dismiss):
                # A pass that is cut short is ended more than once, and each End gets a Rest.
                if not (type(message) is m.Rest and m.Rest in map(type, self._inbox)):
                    self._inbox.append(message)
            elif isinstance(message, m.Norm | m.Ruling):
                self.on_answer(message)
            elif address == SERVER:
                self.for_server.append(message)
        if coordinator.out.events:
            self.happened()
        if coordinator.outcome and coordinator.outcome.failure:
            raise RunFailed(coordinator.outcome.failure)
