"""The workers of a pass that wait for a grant, and what they are lent.

A worker that the policy has refused is not asked again until something has changed for it. So a
contribution costs the same however many workers wait.
"""

from collections import deque

from paceline.coordinator.ledger import Lease
from paceline.coordinator.messages import FLUSH, Grant, Span
from paceline.coordinator.run_state import RunState
from paceline.strategies.base import Scene


class Dispatcher:
    def __init__(self, run_state: RunState, scene: Scene) -> None:
        self.metrics: dict[str, float] = {}  # to pass on with each grant
        self.scales: dict[int, float] = {}  # the loss scale that each lease was granted with
        self.told: set[int] = set()  # that the pass is over
        self._run_state = run_state
        self._scene = scene
        self._keeping = scene.kept
        self._read: dict[int, int] = {}  # the version that each worker last fetched
        # An idle worker is in one of the other three, unless its local data has ended.
        self._idle = dict.fromkeys(run_state.team.live)
        self._line = deque(filter(scene.ledger.supplies, self._idle))
        self._laden: list[int] = []  # those that push what they keep, rather than wait
        self._refused: dict[int, None] = {}

    def rest(self, worker: int) -> None:
        """The worker waits for a grant."""
        if worker not in self._idle:
            self._idle[worker] = None
            if worker in self._keeping:
                self._laden.append(worker)
            elif self._scene.ledger.supplies(worker):
                self._line.append(worker)

    def wake(self) -> None:
        """Ask again for all that the policy has refused."""
        if self._refused:
            self._line.extendleft(reversed(self._refused))
            self._refused = {}

    def refresh(self, worker: int) -> None:
        """Send weights with the worker's next lease, whatever the policy's terms."""
        self._read.pop(worker, None)

    def lose(self, worker: int) -> None:
        self._idle.pop(worker, None)
        self._refused.pop(worker, None)
        self.refresh(worker)  # in case it comes back
        if worker in self._line:
            self._line.remove(worker)

    def lend(self) -> None:
        run_state, ledger = self._run_state, self._scene.ledger
        lent = self._serve_laden() + self._serve_line()
        if lent:
            whole = len(lent) == len(ledger.leases) and not (run_state.log.buffer or ledger.queued)
            workers = [lease.worker for lease, _ in lent]
            run_state.route.lending(workers, whole and run_state.policy.lockstep)
        for lease, fetch in lent:
            self._grant(lease, fetch)

    def dismiss(self, cut: bool, pause: bool = False, idle: bool = False) -> None:
        """Tell the idle workers that the pass is over, or is to `pause`."""
        log = self._run_state.log
        self._line.clear()
        self._refused.clear()
        for worker in list(self._idle):
            self.told.add(worker)
            grant = Grant(
                None, log.version, log.steps, self.metrics, cut=cut, pause=pause, idle=idle
            )
            self._send(worker, grant)

    def _serve_laden(self) -> list[tuple[Lease, bool]]:
        laden, self._laden = self._laden, []
        return [
            self._lease(worker, self._run_state.policy.offer(worker, self._scene) or FLUSH)
            for worker in laden
            if worker in self._keeping
        ]

    def _serve_line(self) -> list[tuple[Lease, bool]]:
        policy, ledger, line = self._run_state.policy, self._scene.ledger, self._line
        lent, passed_over = [], []
        while line and (policy.duplicates or not ledger.drained):
            worker = line.popleft()
            if span := policy.offer(worker, self._scene):
                lent.append(self._lease(worker, span))
            elif ledger.avoids(worker):  # it may have the next span that comes back
                passed_over.append(worker)
            else:
                self._refused[worker] = None
            while ledger.summoned:
                if (owner := ledger.summoned.popleft()) in self._refused:
                    del self._refused[owner]
                    line.append(owner)
        line.extendleft(passed_over)
        return lent

    def _lease(self, worker: int, span: Span) -> tuple[Lease, bool]:
        """Enter a lease in the ledger. Returns it, and whether weights come with it."""
        run_state, policy = self._run_state, self._run_state.policy
        fetch, keep = (policy.flush_fetches, False) if span is FLUSH else policy.terms(worker)
        if fetch := fetch or worker not in self._read:
            self._read[worker] = run_state.log.version
        lease = Lease(worker, span, self._read[worker], run_state.out.now, keep)
        self._scene.ledger.lend(lease)
        return lease, fetch

    def _grant(self, lease: Lease, fetch: bool) -> None:
        run_state, worker, log = self._run_state, lease.worker, self._run_state.log
        grant = Grant(lease.span, log.version, log.steps, self.metrics)
        grant.fetch, grant.keep = fetch, lease.keep
        if self._scene.prefetch:
            grant.ahead = run_state.policy.ahead(worker, self._scene)
        if not run_state.route.durable:
            grant.append = worker in log.unfolded
        elif term := log.fold(worker):
            run_state.route.fold(term)
        self._send(worker, grant)

    def _send(self, worker: int, grant: Grant) -> None:
        run_state = self._run_state
        del self._idle[worker]
        if run_state.loss_scale:
            grant.loss_scale = self.scales[worker] = run_state.loss_scale.scale
        run_state.policy.brief(grant, self._scene)
        run_state.route.grant(worker, grant, run_state.lag)
