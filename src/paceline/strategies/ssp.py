"""Stale synchronous parallel (Ho et al. 2013): asynchronous, but nobody gets far ahead.

A worker's *clock* is the number of batches that it has finished in this pass, and its *lead* is how
far that is above the lowest clock. The bound is on leads, and not on staleness.
"""

from dataclasses import dataclass

from paceline.coordinator import spec
from paceline.coordinator.ledger import Lease, LocalLedger
from paceline.coordinator.messages import Contribution, Span
from paceline.coordinator.policy import Policy, Scene
from paceline.strategies.asynchronous import Asynchronous, AsyncPolicy
from paceline.strategies.base import next_whole_batch


@dataclass(frozen=True, kw_only=True)
class SSP(Asynchronous):
    """Apply each gradient as it arrives, and hold back a worker that is too far ahead.

    Args:
        bound: the most batches by which a worker may lead the slowest when it starts another.
    """

    name = "ssp"
    use = "workers stall now and then, but are equally fast in the long run"

    bound: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        spec.require_at_least(self.name, self, bound=0)

    def _policy(self) -> Policy:
        return SSPPolicy(self)


class SSPPolicy(AsyncPolicy):
    def __init__(self, options: SSP) -> None:
        super().__init__(options)
        self._bound = options.bound
        self._clocks: dict[int, int] = {}  # of the workers that still take part
        self._lowest = 0
        self._slowest: set[int] = set()
        self._leads: dict[int, int] = {}  # at the start of each worker's last lease
        self._lead = 0  # of the last contribution
        self._largest_lead = 0
        self._risen = False

    def opened(self, scene: Scene) -> None:
        self._clocks, self._lowest, self._slowest = {}, 0, set()
        self.regrouped(scene)

    def regrouped(self, scene: Scene) -> None:
        ledger = scene.ledger
        workers = ledger.supplied if isinstance(ledger, LocalLedger) else scene.team.live
        for worker in self._clocks.keys() - workers:
            del self._clocks[worker]
            self._slowest.discard(worker)
        if len(self._clocks) < len(workers):  # a newcomer starts level with the slowest
            newcomers = [worker for worker in workers if worker not in self._clocks]
            self._clocks |= dict.fromkeys(newcomers, self._lowest)
            self._slowest.update(newcomers)
        self._review()

    def offer(self, worker: int, scene: Scene) -> Span | None:
        if worker not in self._clocks or self._held(worker):
            return None
        ledger, span = scene.ledger, next_whole_batch(worker, scene)
        if span is None and ledger.queued and not ledger.leases and self._holds_all_others(worker):
            span = ledger.reclaim(worker, alone=True)  # it was meant for one of them
        if span:
            lead = self._leads[worker] = self._clocks[worker] - self._lowest
            self._largest_lead = max(self._largest_lead, lead)
        return span

    def contributed(self, lease: Lease, contribution: Contribution) -> None:
        self._lead = self._leads[lease.worker]
        self._clocks[lease.worker] += 1
        self._slowest.discard(lease.worker)
        self._review()

    def wakes(self) -> bool:
        return self._risen

    def notes(self) -> dict[str, float]:
        return {"lead": self._lead}

    def summary(self) -> str | None:
        lead = f"the largest lead was {self._largest_lead}, with a bound of {self._bound}"
        return "; ".join(filter(None, [lead, super().summary()]))

    def _held(self, worker: int) -> bool:
        return self._clocks[worker] - self._lowest > self._bound

    def _holds_all_others(self, worker: int) -> bool:
        return all(self._held(other) for other in self._clocks if other != worker)

    def _review(self) -> None:
        self._risen = not self._slowest
        if self._risen:
            self._lowest = lowest = min(self._clocks.values(), default=0)
            self._slowest = {worker for worker, clock in self._clocks.items() if clock == lowest}
