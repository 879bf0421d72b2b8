"""The workers of a pass that wait for a grant, and what they are lent.

A worker that the policy has refused is not asked again until something has changed for it. So a
contribution costs the same however many workers wait.

A worker on another machine that steps by itself is granted its inner steps ahead: enough of them
to last until the coordinator's answer to the one in hand can arrive.
"""

import math
from collections import deque
from collections.abc import Mapping
from itertools import chain
from typing import cast

from paceline.coordinator.ledger import Lease, Promise
from paceline.coordinator.log import Staged
from paceline.coordinator.messages import FLUSH, Contribution, Grant, Span
from paceline.coordinator.policy import Scene
from paceline.coordinator.run_state import RunState

_MOST_AHEAD = 1024


class Dispatcher:
    def __init__(self, run_state: RunState, scene: Scene) -> None:
        self.metrics: dict[str, float] = {}  # to pass on with each grant
        self.scales: dict[int, float] = {}  # the loss scale that each lease was granted with
        self.told: set[int] = set()  # that the pass is over
        self._run_state = run_state
        self._scene = scene
        self._keeping = cast(Mapping[int, list[Staged]], scene.kept)
        self._read: dict[int, int] = {}  # the version that each worker last fetched
        # An idle worker is in one of the other three, unless its local data has ended.
        self._idle = dict.fromkeys(run_state.team.live)
        self._line = deque(filter(scene.ledger.supplies, self._idle))
        self._laden: list[int] = []  # those that push what they keep, rather than wait
        self._refused: dict[int, None] = {}
        self._short: dict[int, None] = {}  # workers that may have too few leases ahead
        self._numbers: dict[int, int] = {}  # of each worker's latest grant
        self._scheduling: set[int] = set()  # workers that have been told of the body's schedulers
        self._revoked: dict[int, int] = {}  # leases granted ahead, that will still be answered

    def answered(self, contribution: Contribution) -> None:
        """The worker goes on with a lease that it has been promised, or else waits for a grant."""
        run_state, ledger, worker = self._run_state, self._scene.ledger, contribution.worker
        if contribution.round_trip and contribution.samples:
            steps = 1.25 * contribution.round_trip / max(contribution.busy, 1e-4)
            run_state.team.members[worker].ahead = min(1 + math.ceil(steps), _MOST_AHEAD)
        if self._revoked.get(worker):
            self._revoked[worker] -= 1
        elif promised := ledger.promised.get(worker):
            promise = promised.popleft()
            if not promised:
                del ledger.promised[worker]
            if promise.fetch:
                self._idle[worker] = None
                self._grant(*self._enter(worker, promise.span, promise.keep, True))
            else:
                self._enter(worker, promise.span, promise.keep, False)
                self.scales[worker] = promise.loss_scale or 1.0
        else:
            self.rest(worker)

    def revoke(self) -> None:
        """Before the ledger is abandoned."""
        for worker, promised in self._scene.ledger.promised.items():
            self._revoked[worker] = sum([not promise.fetch for promise in promised])

    def rest(self, worker: int) -> None:
        """The worker waits for a grant."""
        self._revoked.pop(worker, None)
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
        self._revoked.pop(worker, None)
        self._scheduling.discard(worker)
        self.refresh(worker)  # in case it comes back
        if worker in self._line:
            self._line.remove(worker)

    def assume(self, lease: Lease) -> None:
        """The worker has taken this lease from a window."""
        worker, scale = lease.worker, self._run_state.loss_scale
        self.lose(worker)
        self._scene.ledger.lend(lease)
        if scale:
            self.scales[worker] = scale.scale

    def lend(self) -> None:
        for lease, fetch in self._serve_laden() + self._serve_line():
            self._grant(lease, fetch)
        while self._short:  # in turns, so that none takes the whole of a short round
            self._short = dict.fromkeys(filter(self._promise, self._short))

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
            grant.settled = self._scene.ledger.next_batch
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

    def _promise(self, worker: int) -> bool:
        """Give it one more lease ahead, if it needs that and its last is an inner step."""
        run_state, scene, policy = self._run_state, self._scene, self._run_state.policy
        lease, promised = scene.ledger.leases.get(worker), scene.ledger.promised.get(worker, ())
        inner = promised[-1].keep and not promised[-1].fetch if promised else lease and lease.keep
        if not inner or len(promised) >= run_state.team.members[worker].ahead:
            return False
        span = policy.offer(worker, scene) or FLUSH
        fetch, keep = self._terms(worker, span)
        scale = run_state.loss_scale.scale if run_state.loss_scale else None
        scene.ledger.promised.setdefault(worker, deque()).append(Promise(span, keep, fetch, scale))
        if not fetch:
            run_state.out.send(worker, grant := self._grant_for(worker, span, keep, fetch))
            grant.loss_scale = scale
            self._brief(worker, grant)
        return True

    def _terms(self, worker: int, span: Span) -> tuple[bool, bool]:
        """Whether weights come with it, and whether its gradient is kept."""
        policy = self._run_state.policy
        fetch, keep = (policy.flush_fetches, False) if span is FLUSH else policy.terms(worker)
        return fetch or worker not in self._read, keep

    def _lease(self, worker: int, span: Span) -> tuple[Lease, bool]:
        fetch, keep = self._terms(worker, span)
        return self._enter(worker, span, keep, fetch)

    def _enter(self, worker: int, span: Span, keep: bool, fetch: bool) -> tuple[Lease, bool]:
        """Enter a lease in the ledger. Returns it, and whether weights come with it."""
        run_state = self._run_state
        if fetch:
            self._read[worker] = run_state.log.version
        lease = Lease(worker, span, self._read[worker], run_state.out.now, keep)
        self._scene.ledger.lend(lease)
        if keep:
            self._short[worker] = None
        return lease, fetch

    def _grant_for(self, worker: int, span: Span, keep: bool, fetch: bool) -> Grant:
        log = self._run_state.log
        grant = Grant(span, log.version, log.steps, self.metrics, keep=keep, fetch=fetch)
        grant.workers = len(self._run_state.team.live)
        grant.caution = self._run_state.team.limits.caution()
        self._numbers[worker] = grant.number = self._numbers.get(worker, 0) + 1
        staged = chain(log.buffer, *self._keeping.values())
        grant.settled = self._scene.ledger.settled(each.lease.span for each in staged)
        if self._scene.prefetch:
            grant.ahead = self._run_state.policy.ahead(worker, self._scene)
        return grant

    def _grant(self, lease: Lease, fetch: bool) -> None:
        run_state, worker, log = self._run_state, lease.worker, self._run_state.log
        grant = self._grant_for(worker, lease.span, lease.keep, fetch)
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
        grant.workers = len(run_state.team.live)
        self._brief(worker, grant)
        run_state.route.grant(worker, grant, run_state.lag)

    def _brief(self, worker: int, grant: Grant) -> None:
        grant.main, grant.must_meet = self._scene.main, self._scene.must_meet
        self._run_state.policy.brief(grant, self._scene)
        if (schedulers := self._run_state.log.schedulers) and worker not in self._scheduling:
            self._scheduling.add(worker)
            grant.schedulers = schedulers
