"""Where a worker's pieces come from: a dataset that all have, or an iterable of its own."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from paceline.core.messages import Span
from paceline.parallel.task import length
from paceline.runtime.order import Order, splittable

EXHAUSTED = object()


class Feed(Protocol):
    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        """The pieces of a new lease. The spans `ahead` are likely to be the next leases."""

    def load(self, piece: Span) -> tuple[Any, int]:
        """A piece, or `EXHAUSTED`, and its number of samples."""

    def batches_in(self, span: Span) -> float:
        """Its size, in whole loader batches."""

    def share_of(self, span: Span) -> float:
        """Its size, as a part of its own batch."""

    def describe(self, piece: Span) -> str: ...

    def close(self) -> None: ...


class LocalFeed:
    """`rank` says whose batches are wanted, which changes if the script stands for several."""

    def __init__(self, batches: Callable[[int], Iterator[Any]], rank: Callable[[], int]) -> None:
        self._batches = cache(batches)
        self._rank = rank

    def skip(self, batches: int) -> None:
        if batches:
            deque(islice(self._batches(self._rank()), batches), maxlen=0)

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        return [span]

    def load(self, piece: Span) -> tuple[Any, int]:
        batch = next(self._batches(self._rank()), EXHAUSTED)
        return batch, length(batch) or 1

    def batches_in(self, span: Span) -> float:
        return 1.0

    def share_of(self, span: Span) -> float:
        return 1.0

    def describe(self, piece: Span) -> str:
        return "a batch of local data"

    def close(self) -> None:
        self._batches.cache_clear()


class DatasetFeed:
    def __init__(
        self, loader: DataLoader[Any], order: Order, seeds: torch.Generator, most: int | None
    ) -> None:
        self._order = order
        self._largest = max(order.sizes, default=1)
        self._most = most
        self._whole = not splittable(loader)
        self._prefetcher = _prefetchers.get(loader) or _Prefetcher(loader, seeds)
        if loader.persistent_workers:
            _prefetchers[loader] = self._prefetcher
        self._prefetcher.restart(self._request)
        self._coming: list[Span] = []

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        pieces = self._pieces(span)
        self._coming = pieces + [piece for later in ahead for piece in self._pieces(later)]
        return pieces

    def load(self, piece: Span) -> tuple[Any, int]:
        coming, self._coming = self._coming, self._coming[1:]
        return self._prefetcher.take(coming), piece.size

    def batches_in(self, span: Span) -> float:
        return span.size / self._largest

    def share_of(self, span: Span) -> float:
        return span.size / self._order.sizes[span.batch]

    def describe(self, piece: Span) -> str:
        indices = self._order.indices(piece)
        more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
        return f"samples {indices[:64]}{more}"

    def close(self) -> None:
        self._prefetcher.pause()

    def _request(self, piece: Span) -> Any:
        indices = self._order.indices(piece)
        return indices[0] if self._whole else indices

    def _pieces(self, span: Span) -> list[Span]:
        if not self._most or span.size <= self._most:
            return [span]
        count = math.ceil(span.size / self._most)
        edges = [span.start + span.size * number // count for number in range(count + 1)]
        return [Span(span.batch, edges[number], edges[number + 1]) for number in range(count)]


def prefetch_depth(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


class _Requests:
    """An endless sampler. A loader's processes must always be asked for something, so it asks for
    an empty batch when no piece is wanted."""

    def __init__(self) -> None:
        self.wanted: deque[tuple[Span, Any]] = deque()
        self.asked: deque[Span | None] = deque()

    def __iter__(self) -> Iterator[Any]:
        while True:
            piece, request = self.wanted.popleft() if self.wanted else (None, [])
            self.asked.append(piece)
            yield request


class _CollateUnlessEmpty:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Any:
        return None if isinstance(samples, list) and not samples else self._collate(samples)


class _Prefetcher:
    """A `DataLoader` with the user's settings, which loads the pieces that it is asked for."""

    def __init__(self, loader: DataLoader[Any], seeds: torch.Generator) -> None:
        self._requests = _Requests()
        self._persistent = loader.persistent_workers
        batched = loader.batch_sampler is not None
        sampling: dict[str, Any] = (
            {"batch_sampler": self._requests}
            if batched
            else {"sampler": self._requests, "batch_size": None}
        )
        self._loader = DataLoader(
            loader.dataset,
            num_workers=loader.num_workers,
            collate_fn=_CollateUnlessEmpty(loader.collate_fn) if batched else loader.collate_fn,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=seeds,
            prefetch_factor=loader.prefetch_factor,
            **sampling,
        )
        self._results: Iterator[Any] | None = None
        self._loaded: dict[Span, tuple[Any, Exception | None]] = {}
        self._request: Callable[[Span], Any] = list

    def restart(self, request: Callable[[Span], Any]) -> None:
        self._request = request

    def pause(self) -> None:
        """The pass is over, and its spans will mean other samples in the next."""
        self._request = list
        self._loaded.clear()
        asked = self._requests.asked
        self._requests.asked = deque([None] * len(asked))
        if not self._persistent:
            self._results = None

    def take(self, coming: list[Span]) -> Any:
        """Return the first of the coming pieces, and have the others loaded meanwhile."""
        requests, piece = self._requests, coming[0]
        self._loaded = loaded = {
            span: self._loaded[span] for span in coming if span in self._loaded
        }
        missing = [span for span in coming if span not in loaded and span not in requests.asked]
        requests.wanted = deque([(span, self._request(span)) for span in missing])
        if self._results is None:
            self._results = iter(self._loader)
        result: tuple[Any, Exception | None]
        while piece not in loaded:
            try:
                result = next(self._results), None
            except Exception as error:  # it belongs to whoever comes to need that piece
                result = None, error
            if not requests.asked:  # the loader itself has failed
                raise result[1] or RuntimeError("the data loader has ended")
            if span := requests.asked.popleft():
                loaded[span] = result
        batch, failure = loaded.pop(piece)
        if failure:
            raise failure
        return batch


_prefetchers: weakref.WeakKeyDictionary[DataLoader[Any], _Prefetcher] = weakref.WeakKeyDictionary()
