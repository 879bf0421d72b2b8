"""A worker's part in `run.evaluate`. `coordinator.evaluations` deals out the batches."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from paceline.coordinator.evaluations import AskBatches, BatchResult, Deal, weighted_means
from paceline.errors import RunFailed, UsageError
from paceline.net.link import Link
from paceline.parallel.task import length
from paceline.state import randomness, tree
from paceline.state.devices import gpus_in_use
from paceline.worker.data.order import dataset_traits, generators_of
from paceline.worker.evaluation import evaluating, numbers_by_name
from paceline.worker.variables.stack import script_frames

if TYPE_CHECKING:
    from paceline.worker.loops import Loops
    from paceline.worker.worker import Worker

Score = Callable[[int, Any], BatchResult]

_MOST_BYTES = 64 * 2**20  # of all the outputs of an evaluation, which pass through the coordinator


class Validation:
    def __init__(self, worker: "Worker", loops: "Loops") -> None:
        self._worker = worker
        self._loops = loops
        self._steps = 0
        self._calls: Counter[str] = Counter()  # at these steps, by where in the script they are
        self._skipped: dict[str, dict[str, float]] = {}  # results for epochs that are done

    def evaluate(
        self, loader: Any, function: Callable[[Any], Any], weigh: Callable[[Any], Any] | None
    ) -> dict[str, float]:
        worker, loops = self._worker, self._loops
        if not isinstance(loader, Iterable):
            raise UsageError(f"run.evaluate needs batches, and got a {type(loader).__name__}.")
        if not callable(function) or not (weigh is None or callable(weigh)):
            raise UsageError("run.evaluate's fn and weight= must be functions of a batch.")

        def score(number: int, batch: Any) -> BatchResult:
            worker.session.watchdog.enter("script")
            weight = _weight_of(batch, weigh)
            _seed("compute", number)
            return BatchResult(weight, numbers_by_name(function(batch), "run.evaluate's function"))

        if loops.open:
            loops.settle()
        if loops.current and loops.in_pass:
            loops.current.show_committed()
        with evaluating(self._modules()), _reseeded(generators_of(loader)):
            batches = _numbered(loader)
            link = worker.session.channel
            if not (batches and isinstance(link, Link) and loops.open):
                return _alone(batches.load(range(batches.count)) if batches else loader, score)
            key = self._key(batches)
            if not loops.behind:
                return self._share(link, key, batches, score).means or {}
            # A script that skips its own loop over epochs has the same weights in each of them.
            if key not in self._skipped:
                self._skipped[key] = _alone(batches.load(range(batches.count)), score)
            return dict(self._skipped[key])

    def outputs(self, loader: Any, function: Callable[[int, Any], Any]) -> dict[int, Any]:
        """What the function gives for each batch and its number, which the workers share.

        It is empty if they cannot, as when the results are too large to send, or no plain data.
        """
        worker, loops, link = self._worker, self._loops, self._worker.session.channel
        if not (isinstance(link, Link) and loops.open and worker.workers > 1) or loops.behind:
            return {}
        room = True

        def score(number: int, batch: Any) -> BatchResult:
            nonlocal room
            worker.session.watchdog.enter("script")
            _seed("compute", number)
            output = function(number, batch) if room else None
            blob = tree.encode(output) if room and tree.encodable(output) else None
            room = bool(blob and batches and sum(map(len, blob)) * batches.count <= _MOST_BYTES)
            return BatchResult(0.0, {}, blob if room else None)

        loops.settle()
        with evaluating(self._modules()), _reseeded(generators_of(loader)):
            batches = _numbered(loader)
            deal = self._share(link, self._key(batches), batches, score) if batches else Deal("")
        whole = batches and len(deal.outputs) == batches.count
        return {number: tree.decode(blob) for number, blob in deal.outputs.items() if whole}

    def _key(self, batches: "_Numbered") -> str:
        return tree.digest([self._call(), self._weights(), batches.traits()])

    def _share(self, link: Link, key: str, batches: "_Numbered", score: Score) -> Deal:
        key = f"{key} at {self._steps}"
        results: dict[int, BatchResult] = {}
        held: deque[int] = deque()  # that the loader has been given, which may read ahead

        def ask(waits: bool) -> Deal:
            link.send(AskBatches(key, batches.count, dict(results), waits))
            results.clear()
            with self._worker.session.watchdog.during("waiting"):
                while (deal := link.expect(Deal)).key != key:
                    pass  # it answers a call that was interrupted
            return deal

        def dealt(deal: Deal) -> Iterator[int]:
            while deal.batches:
                held.extend(deal.batches)
                yield from deal.batches
                deal = ask(waits=False)

        try:
            while (deal := ask(waits=True)).means is None:
                for batch in batches.load(dealt(deal)):
                    number = held.popleft()
                    results[number] = score(number, batch)
        except BaseException:  # the script may catch it, and the others must not wait
            with suppress(RunFailed):
                link.send(AskBatches(key, batches.count, results, quits=True))
            raise
        return deal

    def _call(self) -> tuple[str, int]:
        """It is the same on workers that make this call, even if some have made others."""
        if self._steps != self._worker.steps:
            self._steps, self._calls = self._worker.steps, Counter()
        site = str([(Path(f.f_code.co_filename).name, f.f_lineno) for f in script_frames()])
        self._calls[site] += 1
        return site, self._calls[site]

    def _modules(self) -> list[nn.Module]:
        kept = [each for each in self._worker.keep.values() if isinstance(each, nn.Module)]
        return [self._worker.context.replica.model, *kept]

    def _weights(self) -> str:
        """Workers share the batches only if their weights are the same, and those of an average.

        Those that average in the background share them all the same, and so decide alike.
        """
        if self._worker.exchange.parted:
            return ""
        replica = self._worker.context.replica
        states = [[*each.parameters(), *each.buffers()] for each in self._modules()]
        return tree.digest([replica.outline(), *states[1:]] if replica.lender else states)


class _Numbered:
    """Batches that can be loaded in any order."""

    def __init__(self, source: DataLoader[Any] | Sequence[Any]) -> None:
        self._source = source
        self._indices: Sequence[Any] = range(len(source))
        if isinstance(source, DataLoader):
            _seed("order")
            self._indices = list(source.batch_sampler or source.sampler)
        self.count = len(self._indices)

    def traits(self) -> object:
        """They differ between workers that each have data of their own."""
        if not isinstance(self._source, DataLoader):
            return self.count, self._source[0]
        dataset, first = self._source.dataset, self._indices[0]
        _seed("load", 0)
        sample = None
        with suppress(Exception):  # it may load only whole batches, or only in a loader's process
            sample = dataset[first[0] if self._source.batch_sampler else first]
        return self._indices, dataset_traits(dataset), sample

    def load(self, numbers: Iterable[int]) -> Iterator[Any]:
        source = self._source
        if not isinstance(source, DataLoader):
            return map(source.__getitem__, numbers)

        def indices() -> Iterator[Any]:
            for number in numbers:
                _seed("load", number)
                yield self._indices[number]

        batched = source.batch_sampler is not None
        order = {"batch_sampler": indices()} if batched else {"sampler": indices()}
        return iter(
            DataLoader(
                source.dataset,
                batch_size=1 if batched else None,
                num_workers=source.num_workers,
                collate_fn=source.collate_fn,
                pin_memory=source.pin_memory,
                timeout=source.timeout,
                worker_init_fn=source.worker_init_fn,
                multiprocessing_context=source.multiprocessing_context,
                prefetch_factor=source.prefetch_factor,
                **order,  # type: ignore[arg-type]
            )
        )


def _numbered(loader: object) -> _Numbered | None:
    """None for a stream, which each caller has to read by itself, and for no batches at all."""
    if isinstance(loader, DataLoader):
        plain = type(loader).__iter__ is DataLoader.__iter__
        if not plain or isinstance(loader.dataset, IterableDataset):
            return None
    elif not isinstance(loader, Sequence):
        return None
    batches = _Numbered(loader)
    return batches if batches.count else None


def _alone(batches: Iterable[Any], score: Score) -> dict[str, float]:
    results = {number: score(number, batch) for number, batch in enumerate(batches)}
    if not results:
        raise UsageError(
            "run.evaluate got no batches. If it is given a generator, make a new one for each call."
        )
    return weighted_means(results)


def _weight_of(batch: Any, weigh: Callable[[Any], Any] | None) -> float:
    weight = weigh(batch) if weigh else length(batch)
    if weight is None:
        raise UsageError(
            f"run.evaluate cannot count the rows of a {type(batch).__name__} that has no tensor. "
            "Pass weight=, a function from a batch to its number of samples."
        )
    if not 0 <= float(weight) < math.inf:
        raise UsageError(f"weight= gave {weight}. It must give the means' denominator, 0 or more.")
    return float(weight)


def _seed(*place: object) -> None:
    """So a batch gives the same numbers on whichever worker it is computed."""
    seed = randomness.derive("evaluate", *place)
    randomness.seed_cpu(seed)
    for gpu in gpus_in_use().values():
        gpu.manual_seed(seed)


@contextmanager
def _reseeded(generators: list[torch.Generator]) -> Iterator[None]:
    """A loader's own, which may also shuffle the training data."""
    states = [generator.get_state() for generator in generators]
    for number, generator in enumerate(generators):
        generator.manual_seed(number)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
