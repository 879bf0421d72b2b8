"""Where a worker's pieces come from: a dataset that all have, or an iterable of its own."""

import copy
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from paceline.api.checks.summaries import Summary
from paceline.coordinator.messages import Span
from paceline.parallel.task import length
from paceline.state import randomness
from paceline.worker.data.loading import Prefetcher, Request
from paceline.worker.data.order import Order, draw, splittable

EXHAUSTED = object()


class Feed(Protocol):
    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        """The pieces of a new lease. The spans `ahead` are likely to be the next leases."""

    def load(self, piece: Span) -> tuple[Any, int]:
        """A piece, or `EXHAUSTED`, and its number of samples."""

    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        """A whole span. If the data has ended, an earlier batch with a size of 0."""

    def has_more(self) -> bool | None:
        """None if the coordinator knows where the data ends."""

    def can_repeat(self) -> bool:
        """Whether `load_or_repeat` has anything to give."""

    def requeue(self, spans: list[Span], batch: int) -> None:
        """Lost rows join that batch, as in `coordinator.ledger.requeue`."""

    def batches_in(self, span: Span) -> float:
        """Its size, in whole loader batches."""

    def share_of(self, span: Span) -> float:
        """Its size, as a part of its own batch."""

    def locate(self, piece: Span) -> tuple[Span, int]:
        """The rows that were loaded for it, and the size of their batch, or 0 for local data."""

    def describe(self, piece: Span) -> str: ...

    def close(self) -> None: ...


class LocalFeed:
    """`rank` says whose batches are wanted, which changes if the script stands for several."""

    def __init__(self, batches: Callable[[int], Iterator[Any]], rank: Callable[[], int]) -> None:
        self._batches = cache(batches)
        self._rank = rank
        self._next: list[Any] = []  # that `has_more` has read
        self._last: deque[Any] = deque(maxlen=1)

    def skip(self, batches: int) -> None:
        if batches:
            self._last.extend(islice(self._batches(self._rank()), batches))

    def has_more(self) -> bool:
        self._next = self._next or [next(self._batches(self._rank()), EXHAUSTED)]
        return self._next[0] is not EXHAUSTED

    def can_repeat(self) -> bool:
        return self.has_more() or bool(self._last)

    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        if not self.has_more():
            return copy.deepcopy(self._last[0]), 0
        batch, size = self.load(span)
        self._last.append(batch)
        return batch, size

    def requeue(self, spans: list[Span], batch: int) -> None:
        raise NotImplementedError  # local rows are lost with their worker

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        return [span]

    def load(self, piece: Span) -> tuple[Any, int]:
        batch = self._next.pop() if self._next else next(self._batches(self._rank()), EXHAUSTED)
        return batch, length(batch) or 1

    def batches_in(self, span: Span) -> float:
        return 1.0

    def share_of(self, span: Span) -> float:
        return 1.0

    def locate(self, piece: Span) -> tuple[Span, int]:
        return piece, 0

    def describe(self, piece: Span) -> str:
        return "a batch of local data"

    def close(self) -> None:
        self._batches.cache_clear()


class DatasetFeed:
    """Args:
    seeds: the generator from which the loader seeds its processes.
    most: the most samples in a piece.
    seed: of the pass. With it, each piece is loaded and computed under random streams that follow
        from its place in the pass, so that no two pieces of a run draw the same numbers.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        seeds: torch.Generator,
        most: int | None,
        seed: int | None,
    ) -> None:
        self.order = order
        self.whole = not splittable(loader)
        self._loader = loader
        self._largest = max(order.sizes, default=1)
        self._most = most
        self.seed = seed
        self._prefetcher = _prefetchers.get(loader) or Prefetcher(loader, seeds)
        if loader.persistent_workers:
            _prefetchers[loader] = self._prefetcher
            self._prefetcher.forget()
        self._coming: list[Span] = []

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        pieces = self._pieces(span)
        self._coming = pieces + [piece for later in ahead for piece in self._pieces(later)]
        return pieces

    def load(self, piece: Span) -> tuple[Any, int]:
        coming, self._coming = self._coming, self._coming[1:]
        batch = self._prefetcher.take(coming, self._request)
        if self.seed is not None and self._loader.num_workers:  # or the load has seeded them
            randomness.seed_cpu(randomness.derive(self.seed, "body", *piece))
        return batch, piece.size

    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        self._coming = [span, *ahead]
        return self.load(span)

    def has_more(self) -> None:
        return None

    def can_repeat(self) -> bool:
        return True

    def requeue(self, spans: list[Span], batch: int) -> None:
        self.order.requeue(spans, batch)
        self._prefetcher.forget()

    def summaries(self, indices: list[Any], seed: int, times: int) -> list[Summary]:
        """Of these samples, loaded up to so many times under one seed. Empty if that fails."""
        request = Request(indices[0] if self.whole else indices, seed, times)
        try:
            found: list[Summary] = self._prefetcher.take([object()], lambda key: request)
        except Exception:  # training will meet the error, and say which samples cause it
            return []
        return found

    def restarted(self, seed: int) -> "DatasetFeed":
        """The same data, through new loader processes with other seeds."""
        other = copy.copy(self)
        other._prefetcher = Prefetcher(self._loader, torch.Generator().manual_seed(seed))
        return other

    def batches_in(self, span: Span) -> float:
        return span.size / self._largest

    def share_of(self, span: Span) -> float:
        return span.size / self.order.sizes[span.batch]

    def locate(self, piece: Span) -> tuple[Span, int]:
        return piece, self.order.sizes[piece.batch]

    def describe(self, piece: Span) -> str:
        indices = self.order.indices(piece)
        more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
        return f"samples {indices[:64]}{more}"

    def close(self) -> None:
        self._prefetcher.forget()

    def _request(self, piece: Span) -> Request:
        indices = self.order.indices(piece)
        seed = None if self.seed is None else randomness.derive(self.seed, "load", *piece)
        return Request(indices[0] if self.whole else indices, seed)

    def _pieces(self, span: Span) -> list[Span]:
        if not self._most or span.size <= self._most:
            return [span]
        count = math.ceil(span.size / self._most)
        edges = [span.start + span.size * number // count for number in range(count + 1)]
        return [Span(span.batch, edges[number], edges[number + 1]) for number in range(count)]


class SpareBatches:
    """A piece of each loader, for loops that are done. It is loaded once, and only if needed."""

    def __init__(self) -> None:
        self._loaded: weakref.WeakKeyDictionary[DataLoader[Any], list[Any]]
        self._loaded = weakref.WeakKeyDictionary()

    def of(self, loader: DataLoader[Any], workers: int, most: int | None) -> Iterator[Any]:
        """It uses the random generators, which the takeover of the run's pass then restores."""
        if loader not in self._loaded:
            order, seeds = draw(loader, 1)
            seeds.seed()
            feed, pieces = DatasetFeed(loader, order, seeds, most, None), []
            for size in order.sizes[:1]:
                share = min(size, max(2, math.ceil(size / workers)))
                pieces.append(feed.load(feed.cut(Span(0, 0, share), [])[0])[0])
            feed.close()
            self._loaded[loader] = pieces
        yield from copy.deepcopy(self._loaded[loader])  # the body may change it


def prefetch_depth(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


_prefetchers: weakref.WeakKeyDictionary[DataLoader[Any], Prefetcher] = weakref.WeakKeyDictionary()
