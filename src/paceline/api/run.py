"""`Run`: what a script holds while it trains."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from paceline.coordinator.messages import Ending, Left, Remark
from paceline.coordinator.pauses import DEPARTED
from paceline.errors import RunFailed, UsageError
from paceline.parallel.exchange.worker import SplitExchange
from paceline.parallel.task import arguments
from paceline.recovery.resume.notice import NoticeHandler
from paceline.recovery.resume.places import site_of
from paceline.state.saving import save_model
from paceline.worker import endings
from paceline.worker.data import loader_signals
from paceline.worker.data import order as orders
from paceline.worker.evaluation import is_evaluating
from paceline.worker.loops import Loops
from paceline.worker.split_passes import SplitPass
from paceline.worker.spmd.collectives import Collectives, require_rows
from paceline.worker.spmd.forms import calls_only_run_step, mentions_gather
from paceline.worker.spmd.sync_batch_norm import synchronizing, syncs_batch_norm
from paceline.worker.validation import Validation
from paceline.worker.variables.following import Follower
from paceline.worker.worker import Worker

Value = TypeVar("Value", Tensor, float)

_MOST_IDLE_CALLS = 100_000  # more than any loop over a range of epochs would make
_MOST_PRIVATE_STEPS = 10  # before the first loop, without a remark


class Run:
    """One worker's handle on a run, from `paceline.join`.

    The run ends with the script, or with the `with` block if it is used in one.
    """

    def __init__(self, worker: Worker, model_file: Path | None, several: bool = False) -> None:
        self._several = several  # whether it stands for several simulated workers
        self._worker = worker
        self._session = worker.session
        self._cuts = bool(worker.recovery or worker.micro_batch or several)  # or it may, at least
        self._model_file = model_file
        self._loops = Loops(worker)
        self._validation = Validation(worker, self._loops)
        self._follower = Follower(worker, self._loops, several)
        self._exits = ExitStack()
        self._notice: NoticeHandler | None = None
        self._entered = self._closed = False
        self._idle_calls = 0  # of `batches`, since the run was stopped
        self._private_steps = 0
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
            epochs = range(_whole(epochs, "run.epochs' argument", least=0))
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
    ) -> "_Batches":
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
        if self._worker.form == "unknown" and calls_only_run_step(sys._getframe(1), self):
            self._worker.choose_form("run")
        if not self._worker.gathers and self._cuts:
            model = self._worker.context.replica.model
            found = syncs_batch_norm(model) or mentions_gather(sys._getframe(1), self, model)
            self._worker.gathers = found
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
            orders.require_shareable(loader)
            if isinstance(loader, Iterator) and epochs > 1:
                raise UsageError(
                    "an iterator lasts one epoch. Make a new one in each of run.epochs."
                )
            loop = self._loops.shared if orders.is_indexed(loader) else self._loops.stream
            start = partial(self._begin, per_worker, loop, loader, epochs, weight, check_data)
            return _Batches(self._follower, start, loader, epochs)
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

        start = partial(self._loops.local, batches, epochs, weight, first, check_data)
        return _Batches(self._follower, start, first, epochs)

    def step(self, loss: Tensor | float, **metrics: Tensor | float) -> None:
        """End a piece, in place of `optimizer.step()` and `optimizer.zero_grad()`.

        `loss` is the piece's mean loss, whose gradient `backward` has left in the parameters. It
        and the other numbers are averaged into `metrics`.
        """
        if self._loops.repeating:
            self._worker.choose_form("run")
            self._worker.context.gradients.discard()
            self._worker.metrics.suggest(_numbers(loss, metrics))
            return
        if self._loops.current is None:
            raise UsageError("run.step belongs in a loop over run.batches(loader).")
        self._loops.current.step(_numbers(loss, metrics))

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
        place = caller.f_code, caller.f_lasti, _whole(n, "run.every's argument", least=1)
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
        if self._entered or self._closed:
            raise UsageError("a run is entered once. Call paceline.join for another.")
        self._open()
        self._entered = True
        endings.forget(self)
        return self

    @torch._disable_dynamo  # unlike `torch.compiler.disable`, it imports nothing until it is called
    def _gather(self, tensor: Tensor) -> Tensor:
        require_rows(tensor)
        collectives = self._collectives("run.gather")
        return collectives.gather(tensor) if collectives else tensor

    def _collectives(self, user: str) -> Collectives | None:
        loops = self._loops
        if not (loops.current and loops.in_pass) or loops.repeating or is_evaluating():
            return None
        return loops.current.collectives(user)

    def _begin(
        self, per_worker: bool, loop: Callable[..., Iterator[Any]], *args: Any
    ) -> Iterator[Any]:
        self._worker.per_worker = per_worker
        return loop(*args)

    def _total(self, value: Any, name: str) -> Any:
        current, loops = self._loops.current, self._loops
        if not (loops.in_pass or loops.repeating):
            raise UsageError(
                f"run.{name} is over the rows of a batch, so it belongs in the loop over "
                f"run.batches. For an epoch's total, add up what it returns there."
            )
        try:
            tensor = torch.as_tensor(value).detach() if isinstance(value, Tensor) else None
            own = [float(value)] if tensor is None else tensor.double().flatten().tolist()
        except (TypeError, ValueError):
            raise UsageError(f"run.{name} takes a number or a tensor, not {value!r:.60}.") from None
        totals = current.total(own, name == "mean") if current and not loops.repeating else own
        if tensor is None:
            return round(totals[0]) if name == "sum" and isinstance(value, int) else totals[0]
        counts = torch.int64 if name == "sum" else torch.get_default_dtype()
        dtype = tensor.dtype if tensor.is_floating_point() else counts
        return (
            torch.tensor(totals, dtype=torch.float64, device="cpu")
            .to(tensor.device, dtype)
            .view(tensor.shape)
        )

    def _on_optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        loops = self._loops
        if loops.current and loops.in_pass:
            return loops.current.optimizer_step(number, step)
        if self._worker.form == "run":
            self._worker.choose_form("script")
        loops.settle()  # after a `break`, gradients from `no_sync` may have yet to be summed
        if self._worker.workers > 1 and not (self._worker.steps or loops.behind):
            self._note_private_step()
        return None if loops.repeating else step()

    def _note_private_step(self) -> None:
        """An optimizer steps outside a loop over `batches`, and none of those has trained yet."""
        if self._loops.has_been_idle and self._worker.context.gradients.present:
            raise UsageError(
                "optimizer.step() came after a loop over run.batches that had no backward(), so "
                "it would train on one worker's rows alone. Train in the body of that loop, and "
                "do not collect its batches first."
            )
        self._private_steps += 1
        if self._private_steps == _MOST_PRIVATE_STEPS and self._session.is_main:
            text = (
                "the script steps its optimizer outside any loop over run.batches, so every worker "
                "trains a model of its own. Take the batches from run.batches, which accepts any "
                "iterable, such as iter(get_batch, None)"
            )
            self._session.channel.send(Remark(text))

    def _open(self) -> None:
        if self._loops.open or self._closed:
            return
        endings.register(self, launched=bool(self._worker.timeout))
        worker, self._loops.open = self._worker, True
        self._exits.enter_context(worker.script.watching_scalers())
        if self._cuts and not isinstance(worker.exchange, SplitExchange):
            self._exits.enter_context(
                synchronizing(worker.context.replica.model, self._collectives)
            )
        worker.guards.install(self._on_optimizer_step, partial(worker.choose_form, "script"))
        self._exits.callback(worker.guards.remove)
        if timeout := self._worker.timeout:
            watchdog, tell = self._session.watchdog, self._session.channel.send
            self._exits.enter_context(watchdog.watching(timeout, tell))
        if (recovery := self._worker.recovery) and recovery.writer:
            self._notice = NoticeHandler(recovery.give_notice)
            self._exits.callback(self._notice.remove)
            self._exits.enter_context(loader_signals.ignored_in_loaders())

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        worker, loops = self._worker, self._loops
        exits = isinstance(error, SystemExit) and not error.code
        try:
            if error is None or (exits and (self._session.stopped or not loops.interrupted)):
                try:
                    self._finish(exits and self._entered)  # without a block, as in sys.exit(main())
                except BaseException as late:
                    self._confess(late)
                    if not (exits and DEPARTED in str(late)):
                        raise
            else:
                self._confess(error)
        finally:
            if loops.current:  # its generator may be collected with nobody left to tell
                loops.current.left = True
            loops.open, self._closed, loops.current = False, True, None
            self._exits.close()
            worker.exchange.leave()
            with suppress(RunFailed):
                worker.context.remote_state.end()
            self._session.channel.close()
        if self._notice and self._notice.postponed and isinstance(error, RunFailed | None):
            raise self._notice.postponed
        if loops.nothing_left and error is None:  # the code after the block has run before
            raise SystemExit(0)

    def _finish(self, exits: bool) -> None:
        """`exits` says that the script has called `sys.exit(0)`, where it may have been done."""
        worker, session, loops = self._worker, self._session, self._loops
        loops.repeating = False
        loops.rest()
        before = worker.recovery.finished_before if worker.recovery else None
        if before and (session.stopped if loops.behind else worker.steps == loops.first_steps):
            loops.nothing_left = True
        if before and loops.nothing_left:
            if session.is_main:
                session.channel.send(Remark("the run has finished already"))
            session.reach_exit(before)
            session.say_goodbye(Left())
            return
        if loops.behind:
            raise loops.places.missed()
        if worker.form == "unknown" and worker.steps > loops.first_steps and session.is_main:
            text = "the script has called backward(), but never optimizer.step() or run.step"
            result = "so nothing was trained, unless it changes the weights by hand"
            session.channel.send(Remark(f"{text}, {result}"))
        if worker.evaluator and session.is_main:
            worker.evaluator.now(worker.steps)
        saves = bool(worker.recovery and not loops.complete and worker.recovery.can_save_end())
        ending: Ending = "open" if saves or exits else "complete" if loops.complete else "left"
        session.reach_exit(ending, bool(session.parts) and (exits or not session.is_main), saves)
        session.watchdog.enter("waiting")  # a large model may be long on its way to the head
        if worker.on_exit:
            worker.on_exit()
        if session.is_main and self._model_file:
            self._save(self._model_file)
        worker.context.remote_state.end()
        if worker.recovery and worker.recovery.writer:
            worker.recovery.writer.wait()
        session.say_goodbye(Left())

    def _save(self, file: Path) -> None:
        worker = self._worker
        remote_store = worker.recovery.remote_store if worker.recovery else None
        try:
            with (
                remote_store.delivering(file) if remote_store else nullcontext(file) as path,
                worker.session.watchdog.during("script"),
            ):
                save_model(worker.context.replica.model, path)
        except OSError as error:  # the script may still save the model elsewhere
            cause = error.strerror or error
            worker.session.channel.send(Remark(f"{file.name} could not be written: {cause}"))

    def _confess(self, error: BaseException) -> None:
        if self._session.parts:
            current = self._loops.current
            samples, batch = (current.samples, current.batch) if current else (None, None)
            error = self._worker.script.variables.rows.explain(error)
            self._session.confess(error, samples, batch)


class _Batches:
    def __init__(
        self, follower: Follower, start: Callable[[], Iterator[Any]], loader: object, epochs: int
    ) -> None:
        self._follower = follower
        self._start = start
        self._loader = loader
        self._epochs = epochs

    def __iter__(self) -> Iterator[Any]:
        return self._follower.batches(self._start(), self._loader)

    def __getattr__(self, name: str) -> Any:
        """The loader's, so that a function can be given this in its place and read `dataset`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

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


def _numbers(loss: Any, metrics: dict[str, Any]) -> dict[str, float]:
    return {name: _number(name, value) for name, value in {"loss": loss, **metrics}.items()}


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        what = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UsageError(f"run.step's {name} must be one number, a mean, and is {what}.") from None
