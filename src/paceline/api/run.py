"""`Run`: what a script holds while it trains."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from paceline.api.batches import Batches, BatchesFactory
from paceline.api.lifetime import Lifetime
from paceline.api.numbers import metrics_of, total_like, whole
from paceline.errors import UsageError
from paceline.parallel.exchange.worker import SplitExchange
from paceline.parallel.task import arguments
from paceline.torch_internals import disable_dynamo
from paceline.worker import endings
from paceline.worker.evaluation import is_evaluating
from paceline.worker.loops import Loops
from paceline.worker.resume.places import site_of
from paceline.worker.split_passes import SplitPass
from paceline.worker.spmd.collectives import Collectives, require_rows
from paceline.worker.spmd.forms import mentions_gather, steps_in_loop
from paceline.worker.spmd.sync_batch_norm import synchronizing, syncs_batch_norm
from paceline.worker.validation import Validation
from paceline.worker.variables.following import Follower
from paceline.worker.worker import Worker

Value = TypeVar("Value", Tensor, float)


class Run:
    """One worker's handle on a run, from `paceline.join`.

    The run ends with the script, or with the `with` block if it is used in one.
    """

    def __init__(self, worker: Worker, model_file: Path | None, several: bool = False) -> None:
        self._several = several  # whether it stands for several simulated workers
        self._worker = worker
        self._session = worker.session
        self._cuts = bool(worker.recovery or worker.micro_batch or several)  # or it may, at least
        self._loops = Loops(worker)
        self._validation = Validation(worker, self._loops)
        self._follower = Follower(worker, self._loops, several)
        self._batches = BatchesFactory(worker, self._loops, self._follower, several)
        self._lifetime = Lifetime(worker, self._loops, model_file)
        self._multiples: dict[object, int] = {}  # for each call of `every`, the last one seen
        if worker.timeout or model_file or several:  # others wait for it to end
            self._open()

    @property
    def rank(self) -> int:
        """This worker's number, from 0. The main worker need not be number 0."""
        return self._session.rank

    @property
    def is_main(self) -> bool:
        """True on at most one worker. If that is lost, another takes its place."""
        if self._loops.in_pass:
            self._worker.attends = True
        elif self._loops.open:
            self._loops.rest()
        return self._session.is_main and not (self._loops.places.skipping or self._loops.repeating)

    @property
    def steps(self) -> int:
        """How many loader batches have been committed."""
        self._loops.settle()
        return self._worker.steps

    @property
    def workers(self) -> int:
        """How many workers there are now."""
        return self._worker.workers

    @property
    def metrics(self) -> dict[str, float]:
        """This epoch's weighted means, over all workers, of what `step` was given."""
        self._loops.settle()
        self._worker.metrics.catch_up()
        return dict(self._worker.metrics.shown)

    @property
    def stopped(self) -> bool:
        """Whether the run has been ended, so that `batches` has nothing more to yield."""
        if not self._loops.in_pass and self._loops.open:
            self._loops.rest()
        return self._session.stopped

    def epochs(self, epochs: int | range) -> Iterator[int]:
        """Yield the numbers of the run's epochs, until they end or some worker calls `stop`."""
        if not isinstance(epochs, range):
            epochs = range(whole(epochs, "run.epochs' argument", least=0))
        self._open()
        self._loops.site = site_of(sys._getframe(1))
        return self._follower.epochs(self._loops.epochs(epochs))

    def batches(
        self,
        loader: Any,
        *,
        epochs: int = 1,
        weight: Callable[[Any], Any] | None = None,
        local: bool = False,
        check_data: bool = True,
        per_worker: bool = False,
    ) -> Batches:
        """This worker's pieces of an epoch. Leaving the loop ends the epoch for all workers.

        Args:
            loader: a `DataLoader` or any other iterable of batches, built in the same way on every
                worker.
            epochs: stream this many epochs, without the pause between them.
            weight: from a piece, the number that its loss is a mean over. By default that is read
                from the loss.
            local: `loader` is any iterable that only this worker has, or a function from `rank`
                to one. Its batches are not split, and are lost with the worker.
            check_data: refuse a worker whose samples differ from the others', or from those that
                the run had before it was resumed. With `local`, refuse workers that have the same.
            per_worker: each piece has a loss of its own, as under DDP, and their gradients are
                averaged. A loss that compares the rows of a batch is then not refused.
        """
        self._open()
        self._loops.require_open()
        self._loops.site = site_of(sys._getframe(1))
        if self._worker.form == "unknown":
            self._worker.guess_form(*steps_in_loop(sys._getframe(1), self))
        if not self._worker.must_meet and self._cuts:
            model = self._worker.context.replica.model
            found = syncs_batch_norm(model) or mentions_gather(sys._getframe(1), self, model)
            self._worker.must_meet = found
        return self._batches.make(loader, epochs, weight, local, check_data, per_worker)

    def step(self, loss: Tensor | float, **metrics: Tensor | float) -> None:
        """End a piece, in place of `optimizer.step()` and `optimizer.zero_grad()`.

        `loss` is the piece's mean loss, whose gradient `backward` has left in the parameters. It
        and the other numbers are averaged into `metrics`.
        """
        if self._loops.repeating:
            self._worker.choose_form("run")
            self._worker.context.gradients.discard()
            self._worker.metrics.suggest(metrics_of(loss, metrics)())
            return
        if self._loops.current is None:
            raise UsageError("run.step belongs in a loop over run.batches(loader).")
        self._loops.current.step(metrics_of(loss, metrics))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A `backward()` inside only adds to this worker's gradient, and the next outside it
        exchanges the sum. The result is the same, with less traffic."""
        before, self._worker.no_sync = self._worker.no_sync, True
        try:
            yield
        finally:
            self._worker.no_sync = before

    def mean(self, value: Value) -> Value:
        """From a mean over this worker's rows to the mean over the batch's. Every worker must
        call it, in the loop's body. A tensor comes back without its gradient."""
        return self._total(value, "mean")

    def sum(self, value: Value) -> Value:
        """Likewise for a sum, such as the number of right answers."""
        return self._total(value, "sum")

    def gather(self, tensor: Tensor) -> Tensor:
        """All workers' rows of the tensor, in the batch's order and with gradients.

        Every worker must call it. One that has the whole batch, as in validation, gets `tensor`.
        """
        return self._gather(tensor)

    def evaluate(
        self,
        loader: Iterable[Any],
        fn: Callable[[Any], Mapping[str, Any]],
        *,
        weight: Callable[[Any], Any] | None = None,
    ) -> dict[str, float]:
        """The means, over all of the loader's rows, of the numbers that `fn(batch)` names.

        The workers that call it share the batches, in eval mode and without gradients, and all get
        the result.

        Args:
            fn: from a batch to its means by name, such as `{"loss": 0.3, "accuracy": 0.9}`.
            weight: from a batch, the number that those are means over, if not its rows.
        """
        return self._validation.evaluate(loader, fn, weight)

    def backward(self, x: Any, y: Any, *, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        """Compute `loss_fn(model(x), y)` and its gradient, scaled if there is a scaler.

        A dict that has the name of forward's first argument is passed as keywords. Under
        `parallel=`, x and y must have the piece's samples along their first dimension.
        """
        if isinstance(self._loops.current, SplitPass):
            return self._loops.current.backward(x, y, loss_fn)
        if self._loops.repeating and isinstance(self._worker.exchange, SplitExchange):
            return torch.zeros(())  # the whole model's pass may not fit in one process
        model = self._worker.context.replica.model
        args, kwargs = arguments(model, x)
        loss = loss_fn(model(*args, **kwargs), y)
        scaler = self._worker.scaler
        (scaler.scale(loss) if scaler else loss).backward()
        return loss.detach()

    def every(self, n: int) -> bool:
        """True on the main worker, once each time that `steps` has passed a multiple of `n`.

        The model is then the committed one. Each place that calls it keeps its own count.
        """
        caller = sys._getframe(1)
        place = caller.f_code, caller.f_lasti, whole(n, "run.every's argument", least=1)
        if self._loops.repeating:
            return False
        current = self._loops.current if self._loops.in_pass else None
        multiple = (current.steps_made if current else self.steps) // n
        passed = multiple > self._multiples.get(place, max(0, self._loops.first_steps - 1) // n)
        is_main = self.is_main
        if is_main or not self._several:
            self._multiples[place] = multiple
        if is_main and passed and self._loops.current:
            self._session.watchdog.enter("script")  # validation may follow
            self._worker.guards.steps.body = None  # which may train a probe
            self._loops.current.show_committed()
        return is_main and passed

    def stop(self) -> None:
        """End the run for all workers. Their loops end as if the data had."""
        if not self._loops.behind:  # the run has gone on from here before
            self._session.stopped = True

    def __enter__(self) -> Self:
        self._lifetime.enter()
        self._open()
        endings.forget(self)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._lifetime.exit(error)

    @disable_dynamo  # unlike `torch.compiler.disable`, it imports nothing until it is called
    def _gather(self, tensor: Tensor) -> Tensor:
        require_rows(tensor)
        collectives = self._collectives("run.gather")
        return collectives.gather(tensor) if collectives else tensor

    def _collectives(self, user: str) -> Collectives | None:
        loops = self._loops
        if not (loops.current and loops.in_pass) or loops.repeating or is_evaluating():
            return None
        return loops.current.collectives(user)

    def _total(self, value: Any, name: str) -> Any:
        current, loops = self._loops.current, self._loops
        if not (loops.in_pass or loops.repeating):
            raise UsageError(
                f"run.{name} is over the rows of a batch, so it belongs in the loop over "
                f"run.batches. For an epoch's total, add up what it returns there."
            )
        if current is None or loops.repeating:
            return total_like(value, name, lambda own: own)
        return total_like(value, name, lambda own: current.total(own, name == "mean"))

    def _open(self) -> None:
        if not self._lifetime.unopened:
            return
        worker, model = self._worker, self._worker.context.replica.model
        endings.register(self, launched=bool(worker.timeout))
        syncs = self._cuts and not isinstance(worker.exchange, SplitExchange)
        self._lifetime.open(synchronizing(model, self._collectives) if syncs else nullcontext())
