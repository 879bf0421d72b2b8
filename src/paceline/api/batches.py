"""What `run.batches` returns, and which kind of loop its arguments call for."""

import atexit
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from functools import partial
from typing import Any
from weakref import WeakSet

from paceline.api.numbers import whole
from paceline.errors import UsageError
from paceline.worker.data import order as orders
from paceline.worker.loops import Loops
from paceline.worker.variables.following import Follower
from paceline.worker.worker import Worker

_MOST_IDLE_CALLS = 100_000  # more than any loop over a range of epochs would make

_open: WeakSet[Generator[Any, None, None]] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Python would close one that a global variable holds only after it has cleared our modules."""
    for batches in list(_open):
        if not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()


class Batches:
    def __init__(
        self, follower: Follower, start: Callable[[], Iterator[Any]], loader: object, epochs: int
    ) -> None:
        self._follower = follower
        self._start = start
        self._loader = loader
        self._epochs = epochs

    def __iter__(self) -> Iterator[Any]:
        batches = self._follower.batches(self._start(), self._loader)
        if isinstance(batches, Generator):
            _open.add(batches)
        return batches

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


class BatchesFactory:
    """Args:
    several: whether the script stands for several simulated workers.
    """

    def __init__(self, worker: Worker, loops: Loops, follower: Follower, several: bool) -> None:
        self._worker = worker
        self._loops = loops
        self._follower = follower
        self._several = several
        self._idle_calls = 0  # since the run was stopped

    def make(
        self, loader: Any, epochs: int, weight: Any, local: bool, check: bool, per_worker: bool
    ) -> Batches:
        self._idle_calls += self._worker.session.stopped
        if self._idle_calls > _MOST_IDLE_CALLS:
            raise UsageError(
                "the run has been stopped, and the script keeps asking for batches. Loop over "
                "run.epochs, or end the loop when run.stopped is true."
            )
        whole(epochs, "epochs=", least=1)
        if weight is not None and not callable(weight):
            raise UsageError("weight= must be a function from a batch to a number.")
        if local:
            return self._local(loader, epochs, weight, check)
        orders.require_shareable(loader)
        if isinstance(loader, Iterator) and epochs > 1:
            raise UsageError("an iterator lasts one epoch. Make a new one in each of run.epochs.")
        loop = self._loops.shared if orders.is_indexed(loader) else self._loops.stream

        def start() -> Iterator[Any]:
            self._worker.per_worker = per_worker
            return loop(loader, epochs, weight, check)

        return Batches(self._follower, start, loader, epochs)

    def _local(self, loader: Any, epochs: int, weight: Any, check: bool) -> Batches:
        if self._worker.micro_batch:
            raise UsageError("micro_batch= cannot cut local batches. Make them smaller instead.")
        own = self._worker.session.rank
        factory = loader if callable(loader) and not isinstance(loader, Iterable) else None
        first = factory(own) if factory else loader
        if self._several and not factory:
            raise UsageError(
                "one script stands for all the simulated workers, so with local=True it must say "
                "what each has. Pass a function from a rank to that worker's batches."
            )
        if not isinstance(first, Iterable):
            raise UsageError(f"local=True needs an iterable, not a {type(first).__name__}.")
        if isinstance(first, Iterator) and epochs > 1 and not factory:
            raise UsageError("an iterator lasts one epoch. Pass a function from rank to a new one.")

        def batches(rank: int) -> Iterator[Any]:
            for epoch in range(epochs):
                yield from factory(rank) if factory and (epoch or rank != own) else first

        start = partial(self._loops.local, batches, epochs, weight, first, check)
        return Batches(self._follower, start, first, epochs)
