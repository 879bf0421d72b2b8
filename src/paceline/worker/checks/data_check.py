"""Checks that an index means the same sample on every worker, and as it did before a resume.

At the start of each pass every worker loads a few small batches under one random stream, and
compares their summaries with the main worker's. The first batches stay the same from epoch to
epoch, which shows whether the script changes its data. The rest are new each time.

This is a second round of the barrier, since the data may depend on `keep=`, which the first
delivers.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

from paceline.coordinator.data_agreement import differing, distance, listed
from paceline.coordinator.messages import Span, Summary
from paceline.errors import UsageError
from paceline.state import randomness, tree
from paceline.worker.data.feed import DatasetFeed
from paceline.worker.resume.places import Place
from paceline.worker.resume.snapshots import require_fit
from paceline.worker.session import Session

_BATCH = 16  # samples, at most
_LEAST = 8  # samples in the batches that stay, and again in the new ones
_MOST_BATCHES = 32
_SECONDS = 0.1  # for further batches, at most
_SHARE_OF_TIME = 0.002  # of the time since the last check, likewise
_LOADS = 4  # of one batch, to see whether it changes with state that no seed reaches
_RELOADS, _RELOAD_SECONDS = 16, 10.0  # before a difference is believed

_FIX = (
    "Give every machine the same files, number classes by sorted() and not in the order of a set, "
    "and seed whatever builds the dataset: after join, each worker draws its own numbers. To "
    "change the data between epochs, put what changes in keep=, or derive it from the epoch's "
    "number alone, since a resumed or late worker skips the earlier epochs. If the difference is "
    "meant, pass check_data=False to run.batches."
)

Record = dict[str, Any]
"""What is known of one loop's data. Checkpoints store it, so keys can only be added.

traits: the dataset's length and split.
probes: the batches that were loaded. The first `fixed` of them stay from epoch to epoch.
series: the summaries of the first probe when it was first loaded, several times in a row.
random: the fields that differ from load to load whatever the seed, and so are not compared.
drawn: the digests of the global generators that the code at the top of the epoch has drawn from.
varies: whether the data has changed from one epoch to the next.
"""


class Probe(NamedTuple):
    indices: list[Any]
    seed: int
    summary: Summary | None = None  # None if it could not be loaded


class DataCheck:
    def __init__(self, session: Session) -> None:
        self.records: dict[str, Record] = {}  # by the loop's place within an epoch
        self._session = session
        self._top: dict[str, str] | None = None  # the generators as the epoch began, until a loop
        self._drawn: dict[str, str] = {}  # those that the epoch's first code has drawn from
        self._checked_at = perf_counter()

    def begin_epoch(self) -> None:
        self._top = _generators()

    def begin_loop(self) -> None:
        """Before the order of samples is drawn."""
        if (top := self._top) is not None:
            drawn = {name for name, (_, has) in randomness.origins().items() if has}
            self._drawn = {n: state for n, state in _generators().items() if state != top[n]}
            self._drawn = {n: state for n, state in self._drawn.items() if n in drawn}
        self._top = None

    def end_epochs(self) -> None:
        self._top, self._drawn = None, {}

    def verify(self, loop: Place, traits: dict[str, str], feed: DatasetFeed, joining: bool) -> None:
        """Compare with a restored record. Raises `UsageError` if the data differs."""
        record = self.records.get(_key(loop))
        if not (record and record["probes"] and record["traits"] == traits):
            return  # other traits are refused by name
        with self.checking():
            probes = [Probe(*probe) for probe in record["probes"]]
            series = feed.summaries(*probes[0][:2], _LOADS)
            own = {"series": series, "random": _changing(series), "probes": _load(feed, probes)}
            own["drawn"] = self._drawn
            source = "the run's" if joining else "the checkpoint's"
            record["random"] = _require_same(record, own, feed, source)

    def verify_finished(
        self, records: dict[str, Record], loop: Place, traits: dict[str, str], feed: DatasetFeed
    ) -> None:
        """For a loop of the last epoch before the checkpoint, which the script goes through."""
        self.records = dict(records)
        if record := records.get(_key(loop)):
            with self.checking():
                require_fit(record["traits"], traits)
            self.verify(loop, traits, feed, joining=False)

    def agree(self, loop: Place, traits: dict[str, str], feed: DatasetFeed) -> None:
        """All workers call it before a pass. Raises `UsageError` where the data differs."""
        earlier = self.records.get(key := _key(loop))
        with self.checking():
            self.records[key] = own = self._measure(earlier, traits, feed)
        if main := self._session.compare_data(own):
            if earlier and own["series"] is earlier["series"]:  # it has been compared before
                own = own | {"series": []}
            with self.checking():
                random_fields = _require_same(main, own, feed, "the main worker's")
            self.records[key] = main | {"random": random_fields}

    def _measure(self, earlier: Record | None, traits: dict[str, str], feed: DatasetFeed) -> Record:
        new, since = _new_probes(feed), perf_counter() - self._checked_at
        if earlier and earlier["traits"] == traits:
            fixed = [Probe(*probe) for probe in earlier["probes"][: earlier["fixed"]]]
            record = dict(earlier)
        else:
            fixed = _enough(new, feed)
            series = feed.summaries(*fixed[0][:2], _LOADS) if fixed else []
            record = {"traits": traits, "fixed": len(fixed), "series": series}
            record |= {"random": sorted(_changing(series)), "varies": bool(earlier)}
        probes = _load(feed, fixed + _enough(new, feed))
        seconds = min(_SECONDS, _SHARE_OF_TIME * since) if earlier else _SECONDS
        probes += _load(feed, islice(new, max(0, _MOST_BATCHES - len(probes))), seconds)
        record["varies"] |= bool(_differences(fixed, probes).keys() - record["random"])
        self._checked_at = perf_counter()
        return record | {"probes": probes, "drawn": self._drawn}

    @contextmanager
    def checking(self) -> Iterator[None]:
        """It leaves no trace in the random streams, and the script cannot catch its refusal."""
        try:
            with randomness.preserved():
                yield
        except UsageError as refusal:
            self._session.confess(refusal, None)
            raise


def _generators() -> dict[str, str]:
    stream = randomness.capture()
    return {name: tree.digest(stream[key]) for name, key in randomness.NAMES.items()}


def _key(loop: Place) -> str:
    return f"{loop[0]}.{loop[-1]}" if len(loop) > 1 else ""


def _new_probes(feed: DatasetFeed) -> Iterator[Probe]:
    """Parts of the pass's own batches, since only the sampler knows what the indices are."""
    sizes, draw = feed.order.sizes, random.Random(feed.seed)
    for batch in draw.sample(range(len(sizes)), min(len(sizes), _MOST_BATCHES)):
        start = draw.randrange(max(1, sizes[batch] - _BATCH + 1))
        span = Span(batch, start, min(start + _BATCH, sizes[batch]))
        yield Probe(feed.order.indices(span), draw.getrandbits(62))


def _enough(probes: Iterator[Probe], feed: DatasetFeed) -> list[Probe]:
    taken: list[Probe] = []
    for probe in probes:
        taken.append(probe)
        if feed.whole or sum(len(each.indices) for each in taken) >= _LEAST:
            break
    return taken


def _load(feed: DatasetFeed, probes: Iterable[Probe], seconds: float = 1e9) -> list[Probe]:
    loaded, deadline, each = [], perf_counter() + seconds, 0.001
    for probe in probes:
        if perf_counter() + each > deadline:
            break
        start = perf_counter()
        loaded.append(probe._replace(summary=next(iter(feed.summaries(*probe[:2], 1)), None)))
        each = perf_counter() - start
    return loaded


def _changing(series: list[Summary]) -> set[str]:
    return {name for this, that in pairwise(series) for name in differing(this, that)}


def _differences(these: Iterable[Any], those: Iterable[Any]) -> dict[str, list[Any]]:
    """Each field that differs, with the indices of a batch in which it does."""
    return {
        name: indices
        for (indices, seed, this), (_, same, that) in zip(these, those, strict=False)
        if this and that and seed == same
        for name in differing(this, that)
    }


def _require_same(theirs: Record, own: Record, feed: DatasetFeed, source: str) -> list[str]:
    """Returns the fields that are random."""
    if repeated := _repeated(theirs["series"], own["series"]):
        raise UsageError(
            f"{repeated} changes each time that the same samples are loaded, and in the same way "
            f"in this worker's data as in {source}, so the two would repeat each other's random "
            "draws. The dataset keeps a state that paceline cannot seed. Draw from the global "
            "generator of torch, NumPy or random, or from a generator that the dataset holds."
        )
    random_fields = {*theirs["random"], *own["random"]}
    differences = _differences(theirs["probes"], own["probes"])
    if any(theirs["drawn"].get(name, state) != state for name, state in own["drawn"].items()):
        random_fields |= differences.keys()  # both have drawn their data anew, as negatives are
    deadline = perf_counter() + _RELOAD_SECONDS
    for number in range(_RELOADS):  # a rare augmentation may hide from a few loads
        if differences.keys() <= random_fields or perf_counter() > deadline:
            break
        if number < 2:  # or it may follow from the seed of a loader's process
            feed = feed.restarted(number)
        random_fields |= _differences(own["probes"], _load(feed, own["probes"])).keys()
    if names := sorted(differences.keys() - random_fields):
        raise UsageError(
            f"this worker's data differs from {source}: {listed({*names})} of the samples "
            f"{differences[names[0]]!r:.200} had other values, under the same random seed. {_FIX}"
        )
    return sorted(random_fields)


def _repeated(theirs: list[Summary], own: list[Summary]) -> str | None:
    """A field that changes with every load, and yet goes through the same values in both."""
    for name in own[0] if len(theirs) == len(own) == _LOADS else ():
        change = min(distance(this.get(name), that.get(name)) for this, that in pairwise(own))
        apart = max(distance(a.get(name), b.get(name)) for a, b in zip(theirs, own, strict=True))
        if apart < change / 100 and change > own[0][name][2] / 100:  # or it is only rounding
            return name
    return None
