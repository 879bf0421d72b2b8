"""Loads whichever samples are asked for, through a `DataLoader` with the user's settings.

Each request has a number, which comes back with its batch. So no timeout, `break` or change of
plan can hand one request the samples of another.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from paceline.coordinator.messages import Span, Summary
from paceline.state import randomness
from paceline.torch_internals import ExceptionWrapper
from paceline.worker.checks.summaries import summarize
from paceline.worker.data import collation, loader_signals
from paceline.worker.data.collation import Collation
from paceline.worker.data.generators import own_generators, seeded
from paceline.worker.data.rows import RowFinder, copied, scaled


class Request(NamedTuple):
    indices: Any
    seed: int | None = None  # of all random generators during the load. None leaves them alone
    summaries: int = 0  # if not 0, load this many times and return summaries in place of the batch
    examines: bool = False  # return the `Collation` that these samples show
    # With this, `indices` are those of a whole batch. Return these rows of it, and their number.
    share: tuple[Span, Collation] | None = None


class _Whole(NamedTuple):
    indices: Any
    seed: int | None
    samples: list[Any]
    batch: Any
    taken: int = 0  # the rows up to here


class _Source(Dataset[Any]):
    """Fetches and collates as torch does. It runs in the loader's processes, if there are any."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._init = loader.worker_init_fn
        self._generators: list[Any] | None = None
        self._whole: _Whole | None = None  # the latest, whose next rows may be asked for
        self._ignoring = loader_signals.flag  # a spawned process inherits nothing

    def start_process(self, number: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # as the script expects
        loader_signals.install(self._ignoring)
        if self._init:
            self._init(number)

    def __getitem__(self, numbered: tuple[int, Request] | None) -> tuple[int | None, Any]:
        if numbered is None:
            return None, None
        number, request = numbered
        try:
            return number, self._summaries(request) if request.summaries else self._load(request)
        except Exception:
            if (process := get_worker_info()) is None:
                raise
            # It is raised when the batch is needed, which a prefetched one may never be.
            return number, ExceptionWrapper(where=f"in DataLoader worker process {process.id}")

    def _summaries(self, request: Request) -> list[Summary]:
        """It stops after two that are equal."""
        found: list[Summary] = []
        while len(found) < request.summaries and not (len(found) == 2 and found[0] == found[1]):
            found.append(summarize(self._load(request)))
        return found

    def _load(self, request: Request) -> Any:
        if request.seed is None:
            return self._fetch(request)
        first = self._generators is None
        known = self._find_generators() if self._generators is None else self._generators
        # Workers may find their generators in different orders, and their summaries must agree.
        seeds = itertools.count(request.seed + 1, 0 if request.summaries else 1)
        randomness.seed_cpu(request.seed)
        with seeded(known, seeds):
            batch = self._fetch(request)
        if first and len(self._find_generators()) > len(known):  # the first load has made one
            return self._load(request)
        return batch

    def _find_generators(self) -> list[Any]:
        self._generators = own_generators(self._dataset, self._collate)
        return self._generators

    def _fetch(self, request: Request) -> Any:
        if request.share:
            span, known = request.share
            if known.padding:
                return self._padded_share(request, span, known)
            samples = self._samples(request.indices[span.start : span.stop])
            return self._share(samples, request.indices, span, known)
        samples = self._samples(request.indices)
        if request.examines:
            return collation.examine(samples, self._collate_seeded)
        return self._collate(samples)

    def _samples(self, indices: Any) -> Any:
        dataset = self._dataset
        if not self._batched:
            return dataset[indices]
        if several := getattr(dataset, "__getitems__", None):
            return several(indices)
        return [dataset[index] for index in indices]

    def _collate_seeded(self, samples: list[Any], seed: int) -> Any:
        with self._seeded(seed):
            return self._collate(samples)

    def _seeded(self, seed: int) -> AbstractContextManager[object]:
        randomness.seed_cpu(seed)
        return seeded(self._generators or [], itertools.count(seed + 1))

    def _padded_share(self, request: Request, span: Span, known: Collation) -> tuple[Any, int]:
        """The request has the whole batch's seed, so that all workers see the same lengths."""
        whole, indices, seed = self._whole, request.indices, request.seed
        if not (whole and whole[:2] == (indices, seed) and whole.taken <= span.start):
            samples = self._samples(indices)
            whole = _Whole(indices, seed, samples, self._collate(copied(samples)))
        self._whole = whole._replace(taken=span.stop) if span.stop < len(indices) else None
        assert known.padding
        if not collation.count(whole.batch, whole.samples, known.counter):
            return whole.batch, 0
        if known.padding.irregular:
            why = known._replace(whole="pads or crops each sample according to the others")
            rows = collation.rows_of(whole.batch, len(indices), why, RowFinder())
            start, stop = scaled(span, len(indices), rows.count)
            return rows.cut(start, stop), stop - start
        with nullcontext() if seed is None else self._seeded(randomness.derive(seed, *span)):
            batch, count = self._share(whole.samples[span.start : span.stop], indices, span, known)
        return known.padding.extended(batch, whole.batch), count

    def _share(
        self, samples: Any, indices: list[Any], span: Span, known: Collation
    ) -> tuple[Any, int]:
        if type(samples) is not list:  # `__getitems__` has made the batch
            return self._collate(samples), span.size
        try:
            batch = self._collate([*samples])
        except Exception:
            if span.size == len(indices):
                raise
            whole = self._samples(indices)
            own = whole[span.start : span.stop]  # the function may have changed `samples`
            if collation.all_dropped(own, whole, self._collate, known.counter):
                return None, 0
            # Unless one process would fail too, the size of the share is at fault.
            batch, why = self._collate([*whole]), f"fails on {span.size} samples"
            rows = collation.rows_of(batch, len(indices), Collation(None, why), RowFinder())
            return rows.cut(span.start, span.stop), span.size
        return batch, collation.count(batch, samples, known.counter)


class _Sampler:
    """It never ends. A loader must always be given something, so it gives None when idle."""

    def __init__(self) -> None:
        self.wanted: deque[tuple[Hashable, Request]] = deque()
        self.asked: dict[int, Hashable] = {}  # the key of each request that is out, by its number
        self._numbers = itertools.count()

    def __iter__(self) -> Iterator[tuple[int, Request] | None]:
        while True:
            if not self.wanted:
                yield None
                continue
            number = next(self._numbers)
            self.asked[number], request = self.wanted.popleft()
            yield number, request


def _unchanged(result: Any) -> Any:
    return result


class Prefetcher:
    """Args:
    seeds: the generator from which the loader seeds its processes.
    """

    def __init__(self, loader: DataLoader[Any], seeds: torch.Generator) -> None:
        self._sampler, source = _Sampler(), _Source(loader)
        self._direct = None if loader.num_workers or loader.pin_memory else source
        self._persistent = loader.persistent_workers
        self._loader = DataLoader(
            source,
            batch_size=None,
            sampler=self._sampler,
            num_workers=loader.num_workers,
            collate_fn=_unchanged,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=source.start_process,
            multiprocessing_context=loader.multiprocessing_context,
            generator=seeds,
            prefetch_factor=loader.prefetch_factor,
        )
        self._results: Iterator[Any] | None = None
        self._loaded: dict[Hashable, Any] = {}

    def take(self, coming: Sequence[Hashable], request: Callable[[Any], Request]) -> Any:
        """Return the batch of the first key, and have those of the others loaded meanwhile."""
        if self._direct:  # a loader would add nothing but time
            return self._direct[0, request(coming[0])][1]
        sampler = self._sampler
        self._loaded = loaded = {key: self._loaded[key] for key in coming if key in self._loaded}
        missing = [key for key in coming if key not in loaded and key not in sampler.asked.values()]
        sampler.wanted = deque([(key, request(key)) for key in missing])
        try:
            if self._results is None:
                self._results = self._begin()
            while coming[0] not in loaded:
                number, batch = next(self._results)
                if number in sampler.asked:
                    loaded[sampler.asked.pop(number)] = batch
        except BaseException as error:  # what is out may never come back
            self._results = None
            self.forget()
            if self._loader.num_workers and isinstance(error, ConnectionError | EOFError):
                raise RuntimeError("a DataLoader worker died while it sent a batch") from error
            raise
        if isinstance(batch := loaded.pop(coming[0]), ExceptionWrapper):
            batch.reraise()
        return batch

    def _begin(self) -> Iterator[Any]:
        """The loader draws a seed on the default device, and its generator is the CPU's."""
        elsewhere = torch.get_default_device().type != "cpu"
        with torch.device("cpu") if elsewhere else nullcontext():
            return iter(self._loader)

    def forget(self) -> None:
        """The keys will mean other samples from now on."""
        self.discard()
        if not self._persistent:
            self._results = None

    def discard(self) -> None:
        """What has been asked for so far."""
        self._loaded.clear()
        self._sampler.wanted.clear()
        self._sampler.asked.clear()


def is_loader_death(error: BaseException) -> bool:
    """Torch raises this from a signal handler, and so wherever the worker happens to be."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")
