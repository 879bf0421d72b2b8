"""The order of samples in a pass, drawn from the user's own loader."""

import weakref
from collections.abc import Iterable, Sized
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
)

from paceline.core.messages import Span
from paceline.errors import UsageError
from paceline.state import tree

_MOST_SAMPLES = 4_000_000  # in one pass of several epochs, whose order is all in memory

_started: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()


class Order:
    def __init__(self, indices: Any, sizes: Any, epoch_ends: list[int]) -> None:
        self._indices = indices  # an array of integers, or a list of whatever the sampler gives
        self.sizes: list[int] = np.asarray(sizes).tolist()
        self.epoch_ends = epoch_ends
        self._starts = [0, *accumulate(self.sizes)]

    def state(self) -> dict[str, Any]:
        sizes = np.asarray(self.sizes, dtype=np.int32)
        return {"indices": self._indices, "sizes": sizes, "epoch_ends": self.epoch_ends}

    def indices(self, span: Span) -> list[Any]:
        start = self._starts[span.batch]
        indices = self._indices[start + span.start : start + span.stop]
        return indices if isinstance(indices, list) else list(indices.tolist())


def generators_of(loader: object) -> list[torch.Generator]:
    if not isinstance(loader, DataLoader):
        return []
    owners = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    found = [getattr(owner, "generator", None) for owner in owners]
    return [each for each in found if isinstance(each, torch.Generator)]


class Shufflers:
    """The generators that loaders have of their own, each loader known by its sizes."""

    def __init__(self) -> None:
        self._generators: dict[str, list[torch.Generator]] = {}
        self._saved: dict[str, list[torch.Tensor]] = {}  # for loaders that have yet to come

    def meet(self, loader: DataLoader[Any]) -> None:
        """Before its order is drawn."""
        size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
        key = f"{len(loader)} batches of {size}"  # checkpoints store it
        self._generators[key] = own = generators_of(loader)
        if key in self._saved:
            _started.add(loader)
            for generator, state in zip(own, self._saved.pop(key), strict=False):
                generator.set_state(state)

    def state(self) -> dict[str, list[torch.Tensor]]:
        present = {key: [g.get_state() for g in own] for key, own in self._generators.items()}
        return present | self._saved

    def restore(self, state: dict[str, list[torch.Tensor]]) -> None:
        self._saved = dict(state)


def draw(loader: DataLoader[Any], epochs: int) -> tuple[Order, torch.Generator]:
    """Draw up to `epochs` epochs, using the random generators just as iterating would.

    Also returns a generator from which a `DataLoader` seeds its processes as this one would have.
    """
    seeds = torch.Generator()
    seeds.set_state((loader.generator or torch.default_generator).get_state())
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
                "the epoch, or pass local=True to run.batches."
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


def require_shareable(loader: object) -> DataLoader[Any]:
    local = "If each worker has its own, pass local=True."
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"run.batches needs a DataLoader, and got a {type(loader).__name__}. Put a progress "
            f"bar on the outside: tqdm(run.batches(loader)). Other data cannot be shared. {local}"
        )
    if isinstance(loader.dataset, IterableDataset):
        raise UsageError(f"an IterableDataset has no indices to share among workers. {local}")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise UsageError(
            f"{type(loader).__name__} has its own __iter__, which would be bypassed. Use a plain "
            f"DataLoader. {local}"
        )
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            raise UsageError(
                "a DistributedSampler would leave out data: paceline splits each batch itself. "
                "Use shuffle=True, with the batch size of all workers together."
            )
    try:
        len(loader)
    except TypeError:
        raise UsageError(f"the loader's sampler has no length. Give it one. {local}") from None
    return loader


def dataset_traits(dataset: object) -> dict[str, str]:
    """What must be the same on every worker for an index to mean the same sample.

    Checkpoints store these very words, and the digest.
    """
    length = str(len(dataset)) if isinstance(dataset, Sized) else "unknown"
    return {"the dataset's length": length, "Subset indices": tree.digest(_selection(dataset))}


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
