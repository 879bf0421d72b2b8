"""Where a worker's pieces come from: a dataset that all have, or an iterable of its own.

`worker.data.streams` has the third kind, an iterable that all have.
"""

import copy
import math
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from paceline.coordinator.data_agreement import LOCAL_BATCHES
from paceline.coordinator.messages import Contribution, DataReport, Span, Summary
from paceline.errors import UsageError
from paceline.parallel.task import length
from paceline.state import randomness
from paceline.worker.checks.summaries import summarize
from paceline.worker.data.collation import Collation, rows_of
from paceline.worker.data.loading import Prefetcher, Request
from paceline.worker.data.order import Order, draw, splittable
from paceline.worker.data.padding import Padding
from paceline.worker.data.rows import RowFinder, Rows, copied, joined, scaled

EXHAUSTED = object()
NO_ROWS = object()

_MOST_EXAMINED = 32  # batches, in search of one from which a `collate_fn` keeps something
_THRIFT = 100  # times as long is trained as it took to examine a `collate_fn`, before the next time


class Feed(ABC):
    most: int | None = None  # rows in a piece
    whole = False  # its batches cannot be cut, and each counts as one row

    @abstractmethod
    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        """The pieces of a new lease. The spans `ahead` are likely to be the next leases."""

    @abstractmethod
    def load(self, piece: Span) -> tuple[Any, int]:
        """A piece and its number of samples. It is `EXHAUSTED` if the data has ended, and
        `NO_ROWS` if the batch has none for this worker."""

    @property
    def unfinished(self) -> bool:
        """Whether the last piece was too large to load at once, and is to be loaded again."""
        return False

    @abstractmethod
    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        """A whole span. If that has no rows, some others with a size of 0."""

    def reaches(self, batch: int) -> bool:
        """False if all workers' data has ended before that batch."""
        return True

    def has_more(self) -> bool | None:
        """None if the workers need not ask each other."""
        return None

    def can_repeat(self) -> bool:
        """Whether `load_or_repeat` has anything to give."""
        return True

    @abstractmethod
    def requeue(self, spans: list[Span], batch: int) -> None:
        """Lost rows join that batch, as in `coordinator.ledger.requeue`."""

    def is_added(self, batch: int) -> bool:
        """Whether it has only lost rows, and so is no batch of the loader's."""
        return False

    def keep_a_copy(self) -> None:  # noqa: B027
        """Of what `load_or_repeat` has just given, which the body may change before `put_back`."""

    def put_back(self) -> None:  # noqa: B027
        """That batch is to be given again."""

    def release(self, settled: int) -> None:  # noqa: B027
        """No batch before that one will be asked for again."""

    @abstractmethod
    def report(self, contribution: Contribution) -> None:
        """Add what the coordinator must know of the data that was loaded for it."""

    @abstractmethod
    def batches_in(self, span: Span) -> float:
        """Its size, in whole loader batches."""

    @abstractmethod
    def share_of(self, span: Span) -> float:
        """Its size, as a part of its own batch."""

    @abstractmethod
    def locate(self, piece: Span) -> tuple[Span, int]:
        """The rows that were loaded for it, and the size of their batch, or 0 for local data."""

    @abstractmethod
    def describe(self, piece: Span) -> str: ...

    def finish(self, rounds: int, ended: bool) -> None:  # noqa: B027
        """The pass is over after so many batches, with which the data has `ended` or not."""

    @abstractmethod
    def close(self) -> None: ...


class LocalFeed(Feed):
    """Args:
    rank: says whose batches are wanted, which changes if the script stands for several.
    checks: whether the first batches are compared with those of other workers.
    on_lease: is called before each batch that makes a step by itself.
    """

    def __init__(
        self,
        batches: Callable[[int], Iterator[Any]],
        rank: Callable[[], int],
        checks: bool = False,
        on_lease: Callable[[], None] = lambda: None,
    ) -> None:
        self._batches = cache(batches)
        self._rank = rank
        self._checks = checks
        self._on_lease = on_lease
        self._next: list[Any] = []  # that `has_more` has read, and then any that is put back
        self._last: deque[Any] = deque(maxlen=1)
        self._loaded: Counter[int] = Counter()  # by rank
        self._summaries: dict[int, Summary] = {}  # that have yet to be reported

    def skip(self, batches: int) -> None:
        if batches:
            self._last.extend(islice(self._batches(self._rank()), batches))

    def has_more(self) -> bool:
        self._next = self._next or [next(self._batches(self._rank()), EXHAUSTED)]
        return self._next[-1] is not EXHAUSTED

    def can_repeat(self) -> bool:
        return self.has_more() or bool(self._last)

    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        if not self.has_more():
            return copy.deepcopy(self._last[0]), 0
        batch, size = self.load(span)
        self._last.append(batch)
        return batch, size

    def keep_a_copy(self) -> None:
        self._last.append(copied(self._last[0]))

    def put_back(self) -> None:
        self._next.append(self._last[0])
        self._loaded[self._rank()] -= 1

    def requeue(self, spans: list[Span], batch: int) -> None:
        raise NotImplementedError  # local rows are lost with their worker

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        self._on_lease()
        return [span]

    def load(self, piece: Span) -> tuple[Any, int]:
        batch = self._next.pop() if self._next else next(self._batches(self._rank()), EXHAUSTED)
        number, rows = self._loaded[self._rank()], length(batch)
        self._loaded[self._rank()] += 1
        if self._checks and rows and number < LOCAL_BATCHES:  # a bare number only counts steps
            self._summaries[number] = summarize(batch)
        return batch, rows or 1

    def report(self, contribution: Contribution) -> None:
        if self._summaries:
            contribution.data, self._summaries = DataReport(self._summaries), {}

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


class DatasetFeed(Feed):
    """Args:
    seeds: the generator from which the loader seeds its processes.
    most: the most samples in a piece.
    seed: of the pass. With it, each piece is loaded and computed under random streams that follow
        from its place in the pass, so that no two pieces of a run draw the same numbers.
    plain: whether every piece is a whole batch and a whole update, as in a plain loop.
    on_padding: hears how the loader pads, and may find that masked. Unless it does, each piece is
        padded as far as its batch. Without it, none is.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        order: Order,
        seeds: torch.Generator,
        most: int | None,
        seed: int | None,
        plain: bool = False,
        on_padding: Callable[[Padding | None], None] | None = None,
    ) -> None:
        self.order = order
        self.whole = not splittable(loader)
        self._loader = loader
        self._largest = max(order.sizes, default=1)
        self.most = most
        self.seed = seed
        self._prefetcher = _prefetchers.get(loader) or Prefetcher(loader, seeds)
        if loader.persistent_workers:
            _prefetchers[loader] = self._prefetcher
            self._prefetcher.forget()
        self._coming: list[Span] = []
        own_collate = loader.batch_sampler is not None and loader.collate_fn is not default_collate
        self._examines = own_collate and self._largest > 1 and not plain
        self._on_padding = on_padding
        self._pads = False  # as far as the whole batch
        self._filtered = 0  # since the last report
        self._finder = RowFinder()
        self._collated: dict[int, tuple[Any, int]] = {}  # the latest whole batch, and its rows

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        pieces = pieces_of(span, self.most)
        self._coming = pieces + [each for later in ahead for each in pieces_of(later, self.most)]
        return pieces

    def load(self, piece: Span) -> tuple[Any, int]:
        coming, self._coming = self._coming, self._coming[1:]
        batch, rows = self._take(coming)
        self._filtered += piece.size - rows
        return batch if rows or piece.size == self.order.sizes[piece.batch] else NO_ROWS, rows

    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        batch, rows = self._take([span, *ahead])
        self._filtered = span.size - rows
        if rows:
            return batch, rows
        # The body must not see an empty batch, and skip it, unless it would in one process.
        whole = Span(span.batch, 0, self.order.sizes[span.batch])
        for other in [*pieces_of(whole, max(2, span.size)), whole]:
            batch, rows = self._take([other, *ahead])
            if rows > 1:
                break
        return batch, 0

    def requeue(self, spans: list[Span], batch: int) -> None:
        self.order.requeue(spans, batch)
        self._prefetcher.forget()

    def is_added(self, batch: int) -> bool:
        return self.order.is_added(batch)

    def report(self, contribution: Contribution) -> None:
        contribution.filtered, self._filtered = self._filtered, 0

    def summaries(self, indices: list[Any], seed: int, times: int) -> list[Summary]:
        """Of these samples, loaded up to so many times under one seed. Empty if that fails."""
        return self._try(Request(indices[0] if self.whole else indices, seed, times)) or []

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
        if self._on_padding:
            self._on_padding(None)

    @cached_property
    def _collation(self) -> Collation | None:
        """None for torch's own function. One that has mixed samples once may do so again."""
        if not self._examines:
            return None
        known, due = _collations.get(self._loader, (Collation(padding=Padding()), 0.0))
        if not known.whole and (start := perf_counter()) >= due:
            batches = map(self.order.drawn_indices, range(len(self.order.sizes))[:_MOST_EXAMINED])
            if found := self._examine(batches, known):
                known = Collation(found.counter or known.counter, found.whole, known.padding)
                end = perf_counter()
                _collations[self._loader] = known, end + _THRIFT * (end - start)
        return known

    def _examine(self, batches: Iterable[list[Any]], known: Collation) -> Collation | None:
        requests = (Request(each, 0, examines=True) for each in batches if len(each) > 1)
        with randomness.preserved():
            found: Collation | None = next(filter(None, map(self._try, requests)), None)
        if found and found.padding is not None and known.padding is not None:
            known.padding.learn(found.padding)
        return found

    def _try(self, request: Request) -> Any:
        try:
            return self._prefetcher.take([object()], lambda key: request)
        except Exception:  # training will meet the error, and say which samples cause it
            return None

    def _take(self, coming: list[Span]) -> tuple[Any, int]:
        piece, known = coming[0], self._collation
        if known and known.whole:
            batch, rows = self._cut_from_whole(coming, known)
        else:
            batch, rows = self._load_share(coming, known)
        # Otherwise the load has seeded them for this piece.
        whole = self._pads or (known and known.whole)
        if self.seed is not None and (self._loader.num_workers or whole):
            randomness.seed_cpu(randomness.derive(self.seed, "body", *piece))
        return batch, rows

    def _load_share(self, coming: list[Span], known: Collation | None) -> tuple[Any, int]:
        piece = coming[0]
        if not known:
            return self._prefetcher.take(coming, self._request), piece.size
        padding, is_cut = known.padding, piece.size < self.order.sizes[piece.batch]
        if not self._on_padding or padding is None:
            return self._prefetcher.take(coming, self._request)  # type: ignore[no-any-return]
        if is_cut:
            self._on_padding(padding)
        padded, self._pads = self._pads, bool(padding) and not padding.masked
        if self._pads and not padded:  # what has been loaded ahead has too little
            self._prefetcher.discard()
        batch, rows = self._prefetcher.take(coming, self._request)
        if is_cut and rows and padding.surprises(batch):  # as when the data is sorted by length
            own, first = self.order.indices(piece), self.order.drawn_indices(0)
            self._examine([own + first[: max(1, len(first) - len(own))]], known)
            self._prefetcher.discard()
            return self._load_share(coming, known)
        return batch, rows

    def _cut_from_whole(self, coming: list[Span], known: Collation) -> tuple[Any, int]:
        """A lost worker's rows are cut from the batch in which they were drawn."""
        later = [span.batch for each in coming[1:] for span in self.order.as_drawn(each)]
        parts: list[tuple[Rows, int, int]] = []
        spans = self.order.as_drawn(coming[0])
        for span in spans:
            if span.batch not in self._collated:
                keys = list(dict.fromkeys([span.batch, *later]))
                self._collated = {span.batch: self._prefetcher.take(keys, self._whole_request)}
            size = len(self.order.drawn_indices(span.batch))
            if len(spans) == 1 and span.size == size:
                batch, count = self._collated.pop(span.batch)
                return batch, count
            batch, count = self._collated[span.batch]
            if count:
                rows = rows_of(batch, size, known, self._finder)
                parts.append((rows, *scaled(span, size, rows.count)))
        if not all(rows.fits(parts[0][0]) for rows, _, _ in parts):
            raise UsageError(
                f"the loader's collate_fn {known.whole}, so the rows of a lost worker cannot be "
                "collated with another batch, and their shapes do not fit it. Pad all batches to "
                "one size, or pass iter(loader), under which such rows make a batch of their own."
            )
        return joined(parts) if parts else batch, sum(stop - start for _, start, stop in parts)

    def _request(self, piece: Span) -> Request:
        if known := self._collation:
            whole = Span(piece.batch, 0, self.order.sizes[piece.batch])
            pads = self._pads and piece != whole
            padding = replace(known.padding, examples=[]) if pads and known.padding else None
            share = piece, known._replace(padding=padding)
            seed = self._seed_of(whole if pads else piece)
            return Request(self.order.indices(whole), seed, share=share)
        indices = self.order.indices(piece)
        return Request(indices[0] if self.whole else indices, self._seed_of(piece))

    def _whole_request(self, batch: int) -> Request:
        assert self._collation
        indices = self.order.drawn_indices(batch)
        whole, known = Span(batch, 0, len(indices)), self._collation._replace(padding=None)
        return Request(indices, self._seed_of(whole), share=(whole, known))

    def _seed_of(self, piece: Span) -> int | None:
        return None if self.seed is None else randomness.derive(self.seed, "load", *piece)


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
                pieces.append(feed.load_or_repeat(pieces_of(Span(0, 0, share), most)[0], [])[0])
            feed.close()
            self._loaded[loader] = pieces
        yield from copy.deepcopy(self._loaded[loader])  # the body may change it


def pieces_of(span: Span, most: int | None) -> list[Span]:
    if not most or span.size <= most:
        return [span]
    count = math.ceil(span.size / most)
    edges = [span.start + span.size * number // count for number in range(count + 1)]
    return [Span(span.batch, edges[number], edges[number + 1]) for number in range(count)]


def prefetch_depth(loader: DataLoader[Any]) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


_prefetchers: weakref.WeakKeyDictionary[DataLoader[Any], Prefetcher] = weakref.WeakKeyDictionary()
# With the time from which each loader's function is to be examined again.
_collations: weakref.WeakKeyDictionary[DataLoader[Any], tuple[Collation, float]]
_collations = weakref.WeakKeyDictionary()
