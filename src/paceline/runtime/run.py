"""`Run`: what a script holds while it trains."""

import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor

from paceline.core.messages import Left, Plan, Raised, Remark
from paceline.errors import RunFailed, UsageError
from paceline.runtime import order as orders
from paceline.runtime.feed import DatasetFeed, Feed, LocalFeed, prefetch_depth
from paceline.runtime.passes import Pass, Worker
from paceline.state.saving import save_model

_MOST_IDLE_CALLS = 100_000  # more than any loop over a range of epochs would make
_SAME_EPOCH = "the epoch that they are in (all must leave a loop over run.epochs, or use run.stop)"


class Run:
    """One worker's handle on a run. `paceline.join` makes it, and it is used in a `with` block."""

    def __init__(self, worker: Worker, model_file: Path | None, several: bool = False) -> None:
        self._several = several  # whether it stands for several simulated workers
        self._worker = worker
        self._session = worker.session
        self._model_file = model_file
        self._open = False
        self._closed = False
        self._pass: Pass | None = None
        self._epoch = 0
        self._idle_calls = 0  # of `batches`, since the run was stopped
        self._last_epoch: int | None = None  # known inside a loop over `epochs`
        self._multiples: dict[object, int] = {}  # for each call of `every`, the last one seen

    @property
    def rank(self) -> int:
        """This worker's number, from 0. The main worker need not be number 0."""
        return self._session.rank

    @property
    def is_main(self) -> bool:
        """True on at most one worker. It moves only between epochs and at the end of the block."""
        if self._pass and not self._pass.left:
            self._worker.attends = True
        elif self._open:
            self._rest()
        return self._session.is_main

    @property
    def steps(self) -> int:
        """How many loader batches have been committed."""
        self._settle()
        return self._worker.steps

    @property
    def metrics(self) -> dict[str, float]:
        """This epoch's weighted means, over all workers, of what `step` was given."""
        self._settle()
        return dict(self._worker.metrics)

    @property
    def stopped(self) -> bool:
        """Whether the run has been ended, so that `batches` has nothing more to yield."""
        if not (self._pass and not self._pass.left) and self._open:
            self._rest()
        return self._session.stopped

    def epochs(self, epochs: int | range) -> Iterator[int]:
        """Yield the numbers of the run's epochs, until they end or some worker calls `stop`."""
        if not isinstance(epochs, range):
            epochs = range(_whole(epochs, "run.epochs' argument", least=0))
        return self._epochs(epochs)

    def batches(
        self,
        loader: Any,
        *,
        epochs: int = 1,
        weight: Callable[[Any], Any] | None = None,
        local: bool = False,
    ) -> "_Batches":
        """This worker's pieces of an epoch. Leaving the loop ends the epoch for all workers.

        Args:
            loader: a `DataLoader`, built in the same way on every worker.
            epochs: stream this many epochs, without the pause between them.
            weight: from a piece, the number that its loss is a mean over, if not its samples.
            local: `loader` is any iterable that only this worker has, or a function from `rank`
                to one. Its batches are not split, and are lost with the worker.
        """
        self._require_open()
        self._idle_calls += self._session.stopped
        if self._idle_calls > _MOST_IDLE_CALLS:
            raise UsageError(
                "the run has been stopped, and the script keeps asking for batches. Loop over "
                "run.epochs, or end the loop when run.stopped is true."
            )
        _whole(epochs, "epochs=", least=1)
        if weight is not None and not callable(weight):
            raise UsageError("weight= must be a function from a batch to a number.")
        if not local:
            loader = orders.require_shareable(loader)
            return _Batches(lambda: self._shared(loader, epochs, weight), loader, epochs)
        if self._worker.micro_batch:
            raise UsageError("micro_batch= cannot cut local batches. Make them smaller instead.")
        factory = loader if callable(loader) and not isinstance(loader, Iterable) else None
        first = factory(self.rank) if factory else loader
        if self._several and not factory:
            raise UsageError(
                "one script stands for all the simulated workers, so with local=True it must say "
                "what each has. Pass a function from a rank to that worker's batches."
            )
        if not isinstance(first, Iterable):
            raise UsageError(f"local=True needs an iterable, not a {type(first).__name__}.")
        if isinstance(first, Iterator) and epochs > 1 and not factory:
            raise UsageError("an iterator lasts one epoch. Pass a function from rank to a new one.")

        own = self.rank

        def batches(rank: int) -> Iterator[Any]:
            for epoch in range(epochs):
                yield from factory(rank) if factory and (epoch or rank != own) else first

        return _Batches(lambda: self._local(batches, epochs, weight), first, epochs)

    def step(self, loss: Tensor | float, **metrics: Tensor | float) -> None:
        """End a piece, in place of `optimizer.step()` and `optimizer.zero_grad()`.

        `loss` is the piece's mean loss, whose gradient `backward` has left in the parameters. It
        and the other numbers are averaged into `metrics`.
        """
        if self._pass is None:
            raise UsageError("run.step belongs in a loop over run.batches(loader).")
        self._pass.step({name: _number(name, v) for name, v in {"loss": loss, **metrics}.items()})

    def backward(self, x: Any, y: Any, *, loss_fn: Callable[[Any, Any], Tensor]) -> Tensor:
        """Compute `loss_fn(model(x), y)` and its gradient, scaled if there is a scaler."""
        loss = loss_fn(self._worker.kit.replica.model(x), y)
        scaler = self._worker.scaler
        (scaler.scale(loss) if scaler else loss).backward()
        return loss.detach()

    def every(self, n: int) -> bool:
        """True on the main worker, once each time that `steps` has passed a multiple of `n`.

        The model is then the committed one. Each place that calls it keeps its own count.
        """
        caller = sys._getframe(1)
        place = caller.f_code, caller.f_lasti, _whole(n, "run.every's argument", least=1)
        multiple = self.steps // n
        passed = multiple > self._multiples.get(place, 0)
        is_main = self.is_main
        if is_main or not self._several:
            self._multiples[place] = multiple
        if is_main and passed and self._pass:
            self._pass.show_committed()
        return is_main and passed

    def stop(self) -> None:
        """End the run for all workers. Their loops end as if the data had."""
        self._session.stopped = True

    def __enter__(self) -> Self:
        if self._open or self._closed:
            raise UsageError("a run is entered once. Call paceline.join for another.")
        self._open = True
        self._worker.guards.install()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        worker = self._worker
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                try:
                    self._finish()
                except BaseException as late:
                    self._confess(late)
                    raise
            else:
                self._confess(error)
        finally:
            if self._pass:  # its generator may be collected when there is nobody left to tell
                self._pass.left = True
            self._open, self._closed, self._pass = False, True, None
            worker.guards.remove()
            worker.exchange.leave()
            with suppress(RunFailed):
                worker.kit.loan.end()
            self._session.channel.close()

    def _epochs(self, epochs: range) -> Iterator[int]:
        try:
            for epoch in epochs:
                self._rest()
                if self._session.stopped:
                    return
                self._epoch, self._last_epoch = epoch, epochs[-1]
                yield epoch
        finally:
            self._last_epoch = None

    def _shared(self, loader: Any, epochs: int, weight: Any) -> Iterator[Any]:
        self._rest()
        session, first = self._session, self._epoch
        last = first + epochs - 1 if epochs > 1 else self._last_epoch
        traits = orders.dataset_traits(loader.dataset) if session.parts else {}
        traits |= {"batches an epoch": str(len(loader)), "the last epoch": str(last)}
        done = 0
        while done < epochs and not session.stopped:
            own, seeds = orders.draw(loader, epochs - done)
            plan = Plan(own.sizes, first + done, own.epoch_ends, last, prefetch_depth(loader))
            order = self._meet(plan, traits, own)
            if session.stopped or order is None:
                return
            if session.has_streams:  # each worker's loader processes get streams of their own
                seeds.manual_seed(int(torch.randint(2**62, (), device="cpu")))
            feed = DatasetFeed(loader, order, seeds, self._worker.micro_batch)
            done += len(order.epoch_ends)
            if (yield from self._train(feed, weight, first + done)):
                return
            if done < epochs:
                self._rest()

    def _local(
        self, batches: Callable[[int], Iterator[Any]], epochs: int, weight: Any
    ) -> Iterator[Any]:
        self._rest()
        if not self._session.stopped:
            self._meet(Plan(None, self._epoch, [0], self._last_epoch), {"data": "local"}, None)
        if not self._session.stopped:
            feed = LocalFeed(batches, lambda: self.rank)
            yield from self._train(feed, weight, self._epoch + epochs)

    def _meet(
        self, plan: Plan, traits: dict[str, str], order: orders.Order | None
    ) -> orders.Order | None:
        worker = self._worker
        worker.guards.check_structure()
        traits = {_SAME_EPOCH: str(plan.epoch)} | traits
        if worker.evaluator and self._session.is_main:
            worker.evaluator.now(worker.steps)
        return self._session.begin_pass(plan, traits, order)

    def _train(self, feed: Feed, weight: Any, next_epoch: int) -> Generator[Any, None, bool]:
        """Returns whether the pass was cut short."""
        if self._last_epoch is None:
            self._epoch = next_epoch
        self._pass = this = Pass(self._worker, feed, weight)
        yield from this.pieces()
        self._settle()
        return this.cut

    def _settle(self) -> None:
        """If the script has left a loop over batches, end that pass."""
        if self._pass and self._pass.left:
            self._pass.end()
            self._pass = None

    def _rest(self) -> None:
        self._require_open()
        if self._pass:
            self._pass.left = True
        self._settle()
        self._session.rest()

    def _require_open(self) -> None:
        if not self._open:
            raise UsageError("use the run inside its block: with paceline.join(...) as run:")

    def _finish(self) -> None:
        worker, session = self._worker, self._session
        self._rest()
        if worker.evaluator and session.is_main:
            worker.evaluator.now(worker.steps)
        session.reach_exit()
        if worker.on_exit:
            worker.on_exit()
        worker.kit.loan.end()
        if session.is_main and self._model_file:
            try:
                save_model(worker.kit.replica.model, self._model_file)
            except OSError as error:  # the script may still save the model elsewhere
                session.channel.send(Remark(f"{self._model_file} could not be written: {error}"))
        session.say_goodbye(Left())

    def _confess(self, error: BaseException) -> None:
        if not self._session.parts:
            return
        self._session.is_main = False  # there may be a successor
        if not isinstance(error, RunFailed):
            text = traceback.format_exception_only(error)[-1].strip()
            samples = self._pass.samples if self._pass else None
            with suppress(RunFailed):
                self._session.say_goodbye(Raised(text, isinstance(error, UsageError), samples))


class _Batches:
    def __init__(self, start: Callable[[], Iterator[Any]], loader: object, epochs: int) -> None:
        self._start = start
        self._loader = loader
        self._epochs = epochs

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def __len__(self) -> int:
        """The loader's length. A worker's loop may run more or less often."""
        if not isinstance(self._loader, Sized):
            raise TypeError(f"a {type(self._loader).__name__} has no length")
        return len(self._loader) * self._epochs


def _whole(value: object, name: str, least: int) -> int:
    index = getattr(value, "__index__", None)
    if index is None or isinstance(value, bool) or index() < least:
        raise UsageError(f"{name} is {value!r}, but must be a whole number, at least {least}.")
    return int(index())


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        what = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UsageError(f"run.step's {name} must be one number, a mean, and is {what}.") from None
