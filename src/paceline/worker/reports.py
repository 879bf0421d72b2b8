"""What a contribution tells the coordinator besides its gradient: sizes, times, and what must be
the same on all workers."""

from collections.abc import Callable

import torch

from paceline.coordinator.messages import Contribution, Grant, Span
from paceline.net.link import Link
from paceline.state import randomness
from paceline.state.layout import HeapHoles
from paceline.worker.data.feed import Feed, LocalFeed
from paceline.worker.readouts import learning_rate
from paceline.worker.worker import Worker

_COMPARE_EVERY = 16  # updates, between those for which `coordinator.agreement` gets its numbers


class Reports:
    """It lasts for one pass."""

    def __init__(self, worker: Worker, feed: Feed) -> None:
        self.leases = 0  # that the worker has had
        self._worker = worker
        self._trimmed_at = 0  # steps
        self._feed = feed
        self._compares = False  # this lease is one whose weights and draws are compared
        self._keeps = False  # the worker keeps this lease's gradient
        self._origins: dict[str, tuple[object, bool]] = {}  # of the streams, as the piece began
        self._seed: int | None = None  # of torch's stream, likewise

    def blank(self, waited: float) -> Contribution:
        return Contribution(
            self._worker.session.rank, 0, 0.0, 0.0, [], {}, made="nothing", waited=waited
        )

    def note_grant(self, grant: Grant) -> None:
        self._keeps = grant.keep

    def begin_lease(self, grant: Grant) -> None:
        if grant.steps.bit_count() == 1 and grant.steps != self._trimmed_at:  # ever more rarely
            self._trimmed_at = grant.steps
            HeapHoles().add(self._worker.context.replica.trained_bytes)
        self.leases += 1
        self._compares = self.leases <= 2 or not grant.version % _COMPARE_EVERY

    def note_streams(self) -> None:
        """Before the body."""
        if self._worker.recovery:
            self._seed = torch.initial_seed()
            self._origins = randomness.origins() if self._compares else {}

    def add_draws(self, contribution: Contribution, piece: Span | None) -> None:
        """The body may have seeded the generators, and every worker's body in the same way."""
        for name, (origin, drawn) in randomness.origins().items() if self._origins else ():
            if drawn and origin != self._origins.get(name, (None,))[0]:
                owner = self._worker.session.rank if isinstance(self._feed, LocalFeed) else piece
                contribution.draws[f"{name}:{origin}"] = str(owner)
        if self._seed not in (None, torch.initial_seed()):
            randomness.reseed(self._worker.session.rank, self._worker.steps)

    def add_state(self, contribution: Contribution) -> None:
        """What the coordinator compares among the workers."""
        worker = self._worker
        if worker.recovery:
            worker.recovery.report(contribution, self._compares)
            if self._compares and worker.context.strategy._lockstep:
                contribution.teachers = worker.cutting.check.teachers.changed(worker.steps)

    def add_measures(
        self,
        contribution: Contribution,
        span: Span | None,
        count_bytes: Callable[[Contribution], None] = lambda contribution: None,
    ) -> None:
        worker = self._worker
        if span and (contribution.samples or contribution.skipped):
            contribution.batches = self._feed.batches_in(span)
            contribution.share = self._feed.share_of(span)
        self._feed.report(contribution)
        contribution.tokens = worker.tokens.take()
        contribution.lr = learning_rate(worker.context.optimizers)
        if isinstance(channel := worker.session.channel, Link):
            contribution.round_trip, contribution.kept = channel.round_trip, self._keeps
            contribution.bandwidth = worker.exchange.bandwidth
        count_bytes(contribution)
        if worker.recovery:  # it is live
            worker.context.clocks.empty_into(contribution)
        if worker.pace:
            worker.pace(contribution)
