"""The order of samples in a pass, drawn from the user's own loader.

It comes from the main worker's original random stream, which is set aside during a pass. So it is
the order that one process would draw.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Sized
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
)

from paceline.coordinator.ledger import requeue
from paceline.coordinator.messages import Span
from paceline.errors import UsageError
from paceline.state import randomness, tree
from paceline.torch_internals import LoaderIterator
from paceline.worker.data.reachable import reachable

_MOST_SAMPLES = 4_000_000  # in one pass of several epochs, whose order is all in memory
_MOST_GONE = 8  # loaders that the script has let go of, whose generators it may still hold

_States = list[torch.Tensor]

_started: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()


class Order:
    def __init__(self, indices: Any, sizes: Any, epoch_ends: list[int], drawn: Any = None) -> None:
        self._indices = indices  # an array of integers, or a list of whatever the sampler gives
        self.sizes: list[int] = np.asarray(sizes).tolist()
        self.epoch_ends = list(epoch_ends)
        self._starts = [0, *accumulate(self.sizes)]
        # Once rows have moved: for each, its batch and its place in that, as they were drawn.
        self._drawn: np.ndarray | None = drawn

    def state(self) -> dict[str, Any]:
        sizes = np.asarray(self.sizes, dtype=np.int32)
        state = {"indices": self._indices, "sizes": sizes, "epoch_ends": self.epoch_ends}
        return state if self._drawn is None else state | {"drawn": self._drawn}

    def requeue(self, spans: list[Span], batch: int) -> None:
        """Move these rows to the end of a later batch."""
        numbers = np.repeat(np.arange(len(self.sizes)), self.sizes)  # each row's batch
        moved = np.zeros(len(numbers), dtype=np.int64)
        if self._drawn is None:
            within = np.arange(len(numbers)) - np.asarray(self._starts)[numbers]
            self._drawn = np.stack([numbers, within], axis=1).astype(np.int32)
        targets = requeue(self.sizes, self.epoch_ends, spans, batch)
        for turn, (span, target) in enumerate(zip(spans, targets, strict=True), 1):
            start = self._starts[span.batch]
            rows = slice(start + span.start, start + span.stop)
            numbers[rows], moved[rows] = target, turn
        places, indices = np.lexsort((moved, numbers)), self._indices
        self._indices = (
            [indices[p] for p in places] if isinstance(indices, list) else indices[places]
        )
        self._starts, self._drawn = [0, *accumulate(self.sizes)], self._drawn[places]

    def is_added(self, batch: int) -> bool:
        """Moved rows come last in a batch, so the first row tells."""
        return self._drawn is not None and self._drawn[self._starts[batch], 0] != batch

    def as_drawn(self, span: Span) -> list[Span]:
        """Where those rows were before any had moved."""
        if self._drawn is None:
            return [span]
        start, spans = self._starts[span.batch], list[Span]()
        for batch, row in self._drawn[start + span.start : start + span.stop].tolist():
            follows = spans and (spans[-1].batch, spans[-1].stop) == (batch, row)
            spans.append(Span(batch, spans.pop().start if follows else row, row + 1))
        return spans

    def drawn_indices(self, batch: int) -> list[Any]:
        """Those of a whole batch, before any rows had moved."""
        if self._drawn is None:
            return self.indices(Span(batch, 0, self.sizes[batch]))
        places = np.flatnonzero(self._drawn[:, 0] == batch)
        found = [self._indices[place] for place in places[np.argsort(self._drawn[places, 1])]]
        return found if isinstance(self._indices, list) else [*map(int, found)]

    def indices(self, span: Span) -> list[Any]:
        start = self._starts[span.batch]
        indices = self._indices[start + span.start : start + span.stop]
        return indices if isinstance(indices, list) else list(indices.tolist())


def generators_of(loader: object) -> list[torch.Generator]:
    if not isinstance(loader, DataLoader):
        return []
    owners = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    named = [getattr(owner, "generator", None) for owner in owners]
    found = [each for each in named if isinstance(each, torch.Generator)]
    # Checkpoints store the states in this order, so those of nested samplers come last.
    return found + [each for each in _in_samplers(loader, torch.Generator) if each not in found]


def _in_samplers(loader: DataLoader[Any] | LoaderIterator, kind: type) -> list[Any]:
    is_loader = isinstance(loader, DataLoader)
    names = ("sampler", "batch_sampler") if is_loader else ("_index_sampler",)
    samplers = [getattr(loader, name, None) for name in names]
    return reachable(samplers, (kind,), stop_at=(Dataset, DataLoader))


class _Met:
    """A loader that the script has passed to `run.batches`. Its generators may outlive it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
        self.sizes = f"{len(loader)} batches of {size}"  # checkpoints store it
        self.loader = weakref.ref(loader)
        self.generators = generators_of(loader)
        self.again = False  # whether it has come more than once

    def continues(self, earlier: "_Met") -> bool:
        same = self.generators == earlier.generators and self.sizes == earlier.sizes
        return same and bool(self.generators or self.loader() is earlier.loader())

    def states(self) -> _States:
        return [generator.get_state() for generator in self.generators]


class Shufflers:
    """The generators that loaders have of their own.

    Another process knows a loader by its sizes and seeds, and those that are alike in both by the
    order in which they last came.
    """

    def __init__(self) -> None:
        self._met: list[_Met] = []  # the latest is last, as in `_saved` and in `state`
        self._saved: list[tuple[str, _States]] = []  # for loaders that have yet to come

    def meet(self, loader: DataLoader[Any]) -> None:
        """Before its order is drawn or taken over, or its loop is skipped."""
        this = _Met(loader)
        others = [met for met in self._met if not this.continues(met)]
        this.again = len(others) < len(self._met)
        if not this.again and (alike := self._alike(this)):
            self._give(this, alike[0], others)  # loaders take turns, so the longest unused
        gone = [met for met in others if met.loader() is None][:-_MOST_GONE]
        self._met = [*(met for met in others if met not in gone), this]

    def state(self, between_epochs: bool = False) -> dict[str, _States]:
        """`between_epochs` leaves out the loaders that the script makes anew for each."""
        entries, seen = [], set()
        gone = [met for met in self._met if met.loader() is None and not met.again]
        anew = [(met.sizes, _seeds(met.states())) for met in gone if between_epochs]
        for met in reversed(self._met):
            states = met.states()
            kind = met.sizes, _seeds(states)
            needed = kind not in seen or met.loader() is not None  # or it was made anew
            if met.again or (needed and kind not in anew):
                entries.append((met.sizes, states))
            seen.add(kind)
        counts: Counter[str] = Counter()
        keyed = []
        for sizes, states in [*entries, *reversed(self._saved)]:
            counts[sizes] += 1
            keyed.append((sizes if counts[sizes] == 1 else f"{sizes} #{counts[sizes]}", states))
        return dict(reversed(keyed))

    def restore(self, state: dict[str, _States], shared: bool) -> None:
        """If the pass is `shared`, its loader is the last that was met, whatever its seeds."""
        self._saved = [(key.partition(" #")[0], states) for key, states in state.items()]
        later: list[_Met] = []
        for met in reversed(self._met):
            if alike := self._alike(met, any_seeds=shared and not later):
                self._give(met, alike[-1], later)
            later.append(met)

    def _alike(self, met: _Met, any_seeds: bool = False) -> list[int]:
        own = _seeds(met.states())  # a checkpoint may lack the last, those of nested samplers
        return [
            index
            for index, (sizes, states) in enumerate(self._saved)
            if sizes == met.sizes and (any_seeds or _seeds(states) == own[: len(states) or None])
        ]

    def _give(self, met: _Met, index: int, settled: list[_Met]) -> None:
        """A generator that it shares with a `settled` loader may have moved on since."""
        if (loader := met.loader()) is not None:
            _started.add(loader)
        for generator, state in zip(met.generators, self._saved.pop(index)[1], strict=False):
            if not any(generator in other.generators for other in settled):
                generator.set_state(state)


def _seeds(states: _States) -> tuple[bytes, ...]:
    """A generator's state begins with its seed."""
    return tuple(bytes(state[:8].tolist()) for state in states)


def draw(loader: DataLoader[Any], epochs: int) -> tuple[Order, torch.Generator]:
    """Draw up to `epochs` epochs, using the random generators just as iterating would.

    Also returns a generator from which a `DataLoader` seeds its processes as this one would have.
    """
    seeds, source = torch.Generator(), loader.generator or torch.default_generator
    if source.device.type == "cpu":
        seeds.set_state(source.get_state())
    else:  # as a loader needs one under `torch.set_default_device`
        seeds.manual_seed(randomness.derive(source.get_state().tolist()))
    batches: list[list[Any]] = []
    ends: list[int] = []
    samples = 0
    while len(ends) < epochs and samples < _MOST_SAMPLES:
        sampler: Iterable[Any] = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        iterator = iter(sampler)
        if not (loader.persistent_workers and loader in _started):
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        _started.add(loader)
        drawn = list(islice(iterator, 2 * len(loader) + 1000))
        if len(drawn) == 2 * len(loader) + 1000:
            raise UsageError(
                f"the sampler goes on far beyond its length, {len(loader)}. Make it end with "
                "the epoch, or pass iter(loader) to run.batches."
            )
        epoch = [_listed(batch) if splittable(loader) else [batch] for batch in drawn]
        batches += filter(None, epoch)
        ends.append(len(batches))
        samples += sum(map(len, epoch))
    indices: Any = list(chain.from_iterable(batches))
    if all(issubclass(kind, int | np.integer) for kind in set(map(type, indices))):
        indices = np.array(indices, dtype=np.int64)
        if np.abs(indices).max(initial=0) < 2**31:
            indices = indices.astype(np.int32)
    return Order(indices, [len(batch) for batch in batches], ends), seeds


def splittable(loader: DataLoader[Any]) -> bool:
    """With `batch_size=None` the dataset makes whole batches, unless it is handed lists."""
    return loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)


def require_shareable(loader: object) -> None:
    if not isinstance(loader, Iterable):
        raise UsageError(
            "run.batches needs a DataLoader or another iterable of batches, and got a "
            f"{type(loader).__name__}. Put a dataset in a DataLoader. Call a generator function."
        )
    wrapped = reachable([loader], (DataLoader, LoaderIterator), stop_at=(Dataset,))
    if any(_in_samplers(each, DistributedSampler) for each in wrapped):
        raise UsageError(
            "a DistributedSampler would leave out data: paceline splits each batch itself. "
            "Use shuffle=True, with the batch size of all workers together."
        )


def is_indexed(loader: object) -> bool:
    """Whether any of its samples can be loaded by itself. If not, it is read as a stream."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return not isinstance(loader.dataset, IterableDataset) and has_length(loader)


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True


def dataset_traits(dataset: object) -> dict[str, str]:
    """What must be the same on every worker for an index to mean the same sample.

    Checkpoints store these very words, and the digest.
    """
    length = str(len(dataset)) if isinstance(dataset, Sized) else "unknown"
    return {
        "the dataset's length": length,
        "Subset indices": tree.digest(_selection(dataset), stored=True),
    }


def _selection(dataset: object) -> object:
    if isinstance(dataset, Subset):
        return [np.asarray(dataset.indices), _selection(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [dataset.cumulative_sizes, *map(_selection, dataset.datasets)]
    return None


def _listed(batch: Any) -> list[Any]:
    return (
        batch if type(batch) is list else batch.tolist() if hasattr(batch, "tolist") else [*batch]
    )
