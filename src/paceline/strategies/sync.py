"""Synchronous SGD, with the loader's batch as the unit: the mathematics of one worker."""

from dataclasses import dataclass

from paceline.coordinator.ledger import Lease, LocalLedger
from paceline.coordinator.messages import Contribution, ExchangeName, Span
from paceline.coordinator.policy import Policy, Scene, Strategy
from paceline.coordinator.shares import Shares, capped
from paceline.strategies.base import Algorithm, Via, exchanges_for


@dataclass(frozen=True, kw_only=True)
class Sync(Strategy):
    """Split each loader batch among the workers, and make one update of it.

    Args:
        via: how tensors travel. The default is allreduce, or servers for sparse gradients.
        split: if false, an update averages N whole batches, N being the workers launched.
        balance: whether shares follow each worker's measured speed, or stay equal.
        algorithm: the allreduce between hosts. The default is chosen by size.
        overlap: whether gradients leave for other hosts while backward is still running. By
            default they do, unless there is a codec other than fp16, bf16 and fixed.
    """

    name = "sync"
    use = "you want the result of one process, as you get by default"
    _lockstep = True

    via: Via | None = None
    split: bool = True
    balance: bool = True
    algorithm: Algorithm | None = None
    overlap: bool | None = None

    @property
    def _cuts(self) -> bool:
        return self.split

    def _exchanges(self) -> tuple[ExchangeName, ...]:
        return exchanges_for(self.via, self.algorithm, ("allreduce", "server"))

    def _policy(self) -> Policy:
        return SyncPolicy(self)


class SyncPolicy(Policy):
    lockstep = Sync._lockstep

    def __init__(self, options: Sync) -> None:
        self.cuts, self.balances = options.split, options.balance
        self._shares = Shares(adaptive=options.balance)
        self._width = 1
        self._live: list[int] = []
        self._turns: dict[int, int] = {}  # each worker's place among those

    def offer(self, worker: int, scene: Scene) -> Span | None:
        ledger = scene.ledger
        if not (ledger.leases or scene.log.buffer or ledger.queued):
            self._open_round(scene)
        if span := ledger.claim(worker):
            return span
        if not ledger.queued or (worker in self._shares.benched and self._others_can(scene)):
            return None
        return ledger.reclaim(worker, alone=len(scene.team.live) == 1)

    def due(self, scene: Scene) -> bool:
        return not (scene.ledger.leases or scene.ledger.queued)

    def threshold(self, scene: Scene) -> int:
        return self._width

    def ahead(self, worker: int, scene: Scene) -> list[Span]:
        ledger, team = scene.ledger, scene.team
        first = ledger.next_batch
        if not self.cuts:
            turn, stride = self._turns[worker], team.founders
            batches = range(first + turn, len(ledger.sizes), stride)[: scene.prefetch]
            return [Span(batch, 0, ledger.sizes[batch]) for batch in batches]
        spans = []
        for batch in range(first, len(ledger.sizes))[: scene.prefetch]:
            if bounds := self._shares.cut(ledger.sizes[batch]).get(worker):
                spans.append(Span(batch, *bounds))
        return spans

    def plan(self, batch: int, scene: Scene) -> dict[int, Span]:
        spans = self._round_at(batch, scene)
        return dict(spans) if len(dict(spans)) == len(spans) else {}

    def benched(self) -> set[int]:
        return self._shares.benched

    def wakes(self) -> bool:
        return False  # the next round's reservations call those who have a part in it

    def opened(self, scene: Scene) -> None:
        self._live, self._shares.least_rows = list(scene.team.live), scene.least_rows
        self._turns = {worker: turn for turn, worker in enumerate(self._live)}

    def regrouped(self, scene: Scene) -> None:
        if len(self._live) != len(scene.team.live):
            self.opened(scene)

    def contributed(self, lease: Lease, contribution: Contribution) -> None:
        if not contribution.skipped:
            self._shares.observe(lease.worker, lease.span.size, contribution.busy)

    def _others_can(self, scene: Scene) -> bool:
        """Whether a span that came back is sure to find a worker that is not benched."""
        return len(scene.team.live.keys() - self._shares.benched) > 1

    def _open_round(self, scene: Scene) -> None:
        ledger = scene.ledger
        for worker, span in [] if ledger.halted else self._round_at(ledger.next_batch, scene):
            ledger.next_batch = span.batch + 1
            ledger.reserve(worker, span)

    def _round_at(self, batch: int, scene: Scene) -> list[tuple[int, Span]]:
        ledger, team, live = scene.ledger, scene.team, self._live
        if isinstance(ledger, LocalLedger):
            spans = [
                (worker, Span(batch if scene.spmd else own, 0, 0))
                for own, worker in enumerate(sorted(ledger.supplied), batch)
            ]
        elif not self.cuts:
            # As many batches after a death as before it, so that the result stays the same.
            batches = enumerate(range(batch, len(ledger.sizes))[: team.founders])
            spans = [(live[turn % len(live)], Span(b, 0, ledger.sizes[b])) for turn, b in batches]
        elif batch < len(ledger.sizes):
            main = team.main
            needed = [main] if main is not None and team.live[main].attends else []
            needed = live if scene.spmd else needed
            cuts = self._shares.next_round(ledger.sizes[batch], ledger.largest, live, needed)
            if ledger.sizes[batch] == ledger.largest and (takers := scene.link_costs.takers()):
                cuts = self._shares.cut_among(takers, ledger.sizes[batch])
            if team.limits.known and team.limits.batch:
                cuts = capped(cuts, team.limits.caps(live, ledger.sizes[batch]))
            spans = [(worker, Span(batch, *bounds)) for worker, bounds in cuts.items()]
        else:
            spans = []
        self._width = len(spans) or self._width
        return spans
