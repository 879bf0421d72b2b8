"""Times a window's batches for the chooser of `auto`, and tells the user what that has chosen."""

from time import perf_counter

from paceline.comm.background.exchange import BackgroundExchange
from paceline.coordinator.messages import Remark
from paceline.errors import UsageError
from paceline.strategies.background import Timings, Workload
from paceline.worker.spmd.progress import BackgroundNote
from paceline.worker.worker import Worker


class Choosing:
    """It lasts for one window.

    Args:
        indices: the parameters that are trained.
    """

    def __init__(self, worker: Worker, exchange: BackgroundExchange, indices: list[int]) -> None:
        self.stays_exact = False
        self.began, self.waited = perf_counter(), 0.0  # of the batch in hand
        trained = [worker.context.replica.parameters[index] for index in indices]
        self.dense = sum([each.nbytes for each in trained])
        self._entries = sum([each.numel() for each in trained])
        self._worker, self._exchange, self._chooser = worker, exchange, exchange.chooser

    def require_exact(self, why: str) -> None:
        if not self._chooser.measures:
            raise UsageError(f"{self._worker.setting} does not go with {why}. Use local-sgd.")
        self.stays_exact = True
        if self._exchange.is_far:
            self._remark(f"auto stays with sync because of {why}. For a slow link, use local-sgd")

    def begin_batch(self) -> None:
        self.began, self.waited = perf_counter(), 0.0

    def end_batch(self) -> None:
        if self._chooser.measures and not self.stays_exact:
            self._exchange.timings.work.append(self._work())
            self._exchange.timings.waits.append(self.waited)

    def timings_at_backward(self) -> Timings:
        timings = self._exchange.timings
        if timings.latency and not timings.work:  # the first choice cannot wait for a batch
            timings.work, timings.waits = [self._work()], [0.0]
        return timings

    def time_exchange(self, size: int, seconds: float) -> None:
        if self._chooser.measures:
            self._exchange.timings.exchanges.append((size, seconds))

    def observe(self, told: list[BackgroundNote]) -> None:
        exchange = self._exchange
        if self._chooser.measures:
            relayed = exchange.protocol.root is not None
            load = Workload(self._entries, self.dense, exchange.hosts, relayed)
            self._chooser.observe([each.timings or Timings() for each in told], load)
            self.tell_user(closing=False)

    def tell_user(self, closing: bool) -> None:
        if news := self._chooser.news(closing):
            self._remark(news)

    def _work(self) -> float:
        return perf_counter() - self.began - self.waited

    def _remark(self, text: str) -> None:
        if self._worker.session.rank == self._exchange.protocol.members[0]:
            self._worker.session.channel.send(Remark(text))
