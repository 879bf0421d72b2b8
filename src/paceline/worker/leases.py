"""A worker's dealings with the coordinator during a pass: it takes grants, and answers them."""

from collections.abc import Callable
from time import perf_counter

from paceline.coordinator.messages import FLUSH, Contribution, Grant
from paceline.optim.rule import inner
from paceline.state import schedulers
from paceline.worker.committed import CommittedModel
from paceline.worker.data.feed import Feed
from paceline.worker.reports import Reports
from paceline.worker.worker import Worker


class Leases:
    """It lasts for one pass."""

    def __init__(
        self, worker: Worker, feed: Feed, reports: Reports, committed: CommittedModel
    ) -> None:
        self.grant = Grant(None, 0, 0, {})  # the latest
        self.over = False
        self.loss_scale = 1.0  # by which the script's gradients are multiplied
        self.changed_buffers: list[int] = []  # that the next grant puts back, unless it appends
        self.waited = 0.0  # seconds, for the latest grant
        self._worker = worker
        self._feed = feed
        self._reports = reports
        self._committed = committed
        self._open = False
        self._scaler_state: dict[str, float] = {}

    def take(self, run_out: Callable[[], None] | None) -> Grant:
        """Wait for a lease, an SPMD window or the end of the pass, through any pauses.

        Args:
            run_out: is given if the script has left its loop, and goes through an SPMD window.
        """
        worker = self._worker
        worker.session.watchdog.enter("waiting")
        try:
            if not self._open:
                self._open = True
                self._open_exchange()
            start = perf_counter()
            while (grant := self._follow_run(start, run_out)).span is None and not grant.spmd:
                if not self._outlasts(grant):
                    self._close(grant)
                    break
            if grant.span is not None:
                self._begin_lease(grant)
            return grant
        finally:
            worker.session.watchdog.enter("script")

    def submit(self, contribution: Contribution) -> None:
        worker = self._worker
        if worker.local:
            worker.local.take(contribution, self.grant.keep)
            # Or its own linger.
            worker.exchange.updated_buffers.update(worker.context.replica.buffers)
        if worker.context.strategy._probes and contribution.touched:
            held, weights = worker.context.gradients.held, worker.context.replica.committed
            contribution.squared = inner(held, held)
            contribution.read = inner(held, dict(enumerate(weights)))
        self._reports.add_measures(contribution, self.grant.span, worker.exchange.count_bytes)
        worker.exchange.submit(contribution)

    def use_loss_scale(self, scale: float) -> None:
        self.loss_scale, scaler = scale, self._worker.scaler
        self._scaler_state = self._scaler_state or scaler.state_dict()  # which waits for a GPU
        scaler.load_state_dict(self._scaler_state | {"scale": scale})

    def _begin_lease(self, grant: Grant) -> None:
        worker = self._worker
        if worker.recovery:
            worker.recovery.answer()
        if worker.on_lease:
            worker.on_lease()
        worker.guards.note_weights()
        self._reports.begin_lease(grant)

    def _outlasts(self, grant: Grant) -> bool:
        """Whether the pass goes on, after a pause. If not, the exchange is closed."""
        exchange, recovery = self._worker.exchange, self._worker.recovery
        stays_open = grant.pause and exchange.stays_open
        if not stays_open:
            self._close_exchange()
        goes_on = bool(grant.pause and recovery and recovery.attend())
        if goes_on:
            (exchange.carry_on if stays_open else self._open_exchange)()
        elif stays_open:
            self._close_exchange()
        return goes_on

    def _follow_run(self, start: float, run_out: Callable[[], None] | None) -> Grant:
        """Wait for a grant, and bring the model and the schedule to where the run stands."""
        worker = self._worker
        context, exchange = worker.context, worker.exchange
        while (grant := self._next_grant(run_out)).span == FLUSH:
            self.submit(self._reports.blank(0.0))
        self.waited = perf_counter() - start
        if not grant.append:
            context.gradients.reset()
            context.replica.restore_buffers(exchange.updated_buffers.union(self.changed_buffers))
            exchange.updated_buffers.clear()
        worker.steps, worker.workers = grant.steps, grant.workers
        if grant.main == worker.session.rank:
            worker.session.take_lead()
        self._feed.release(grant.settled)
        worker.metrics.follow(grant.metrics)
        schedulers.follow(context.optimizers, grant.schedulers)
        context.optimizers.schedule(grant.steps if grant.scheduled is None else grant.scheduled)
        worker.guards.note_settings()
        if grant.loss_scale is not None and worker.form != "script":
            self.use_loss_scale(grant.loss_scale)
        return grant

    def _next_grant(self, run_out: Callable[[], None] | None) -> Grant:
        worker = self._worker
        # Work is granted ahead, before the coordinator has heard that the loop has ended.
        while ((grant := worker.exchange.next_grant()).span or grant.spmd) and run_out:
            if grant.spmd:
                run_out()
        self.grant = grant
        self._reports.note_grant(grant)
        if worker.local and grant.span:
            worker.local.granted(worker.session.rank, grant)
        return grant

    def _open_exchange(self) -> None:
        worker = self._worker
        worker.context.replica.open()
        worker.exchange.open()
        if worker.local:
            worker.local.open()

    def _close_exchange(self) -> None:
        worker, self.changed_buffers = self._worker, []
        self._committed.forget()
        worker.guards.forget_weights()
        worker.exchange.close()
        if worker.local:
            worker.local.close()

    def _close(self, grant: Grant) -> None:
        self.over = True
        self._worker.metrics.close()
        self._feed.finish(grant.settled, ended=not grant.cut)
        self._feed.close()
        self._worker.session.pass_closed()
