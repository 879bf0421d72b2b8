"""A *stream*: any iterable of batches that every worker can make for itself.

Every worker reads all of it, under random generators that are in the same state on all. The
coordinator knows neither its length nor the size of each batch. It plans spans as if every batch
had as many rows as the first, and they are scaled here to the rows that a batch really has.

A span's `batch` counts *rounds*. A round is the stream's next batch, unless rows of a lost worker
have joined it, or make a round of their own because their shapes do not fit.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from paceline.coordinator.data_agreement import STREAM_FIX, differing, listed
from paceline.coordinator.messages import Contribution, DataReport, Span, Summary
from paceline.errors import UsageError
from paceline.parallel.task import length
from paceline.state import randomness
from paceline.worker.checks.summaries import summarize
from paceline.worker.data import generators
from paceline.worker.data.feed import EXHAUSTED, NO_ROWS, Feed, pieces_of
from paceline.worker.data.rows import RowFinder, Rows, UnclearRows, copied, joined, scaled

_COMPARE_EVERY = 64  # batches, and before that at each power of two
_MOST_UNREPORTED = 8  # summaries, of a worker that is given no rows


class _Batch(NamedTuple):
    value: Any
    size: int
    rows: Rows | None
    unclear: str = ""  # why there are no `rows`


class Reader:
    """Reads a stream, and keeps what another process needs to read the same batches again.

    Args:
        start: the state of the global generators under which it begins. With None it uses them as
            they are, like a plain loop.
        checks: whether it summarises some batches, for a comparison with other processes.
    """

    def __init__(
        self, source: Iterable[Any], start: randomness.Stream | None, checks: bool
    ) -> None:
        self.position = 0  # how many batches it has read
        self.ended = False
        self.random = self._start = start
        self.unreported: dict[int, Summary] = {}
        self._source = source
        self._batches: Iterator[Any] | None = None
        self._checks = checks
        self._summaries: dict[int, Summary] = {}  # of the first batch and the latest to have one
        self._expected: dict[int, Summary] = {}  # from the process that this one follows
        self._generators: dict[int, Any] = {}  # the stream's own, as they were before it began

    def read(self) -> Any:
        """The next batch, or `EXHAUSTED`."""
        if self.ended:
            return EXHAUSTED
        with self._drawing():
            batch = self._first() if self._batches is None else next(self._batches, EXHAUSTED)
        self.ended = batch is EXHAUSTED
        if not self.ended:
            self._summarize(batch)
            self.position += 1
        return batch

    def state(self) -> dict[str, Any]:
        summaries = self._expected | self._summaries
        return {"random": self._start, "generators": self._generators, "summaries": summaries}

    def follow(self, state: dict[str, Any]) -> None:
        """Before the first `read`: begin as another process did."""
        self.random = self._start = state["random"]
        self._expected = state["summaries"] if self._checks else {}
        found = generators.own_generators(self._source)
        for index, (kind, saved) in state["generators"].items():
            if index < len(found) and type(found[index]).__name__ == kind:
                generators.set_state(found[index], saved)

    def close(self) -> None:
        """A loader's processes end with its iterator."""
        self._batches = iter(())

    def _first(self) -> Any:
        own = generators.own_generators(self._source) if self._start else []
        before = [generators.get_state(each) for each in own]
        self._batches = iter(self._source)
        batch = next(self._batches, EXHAUSTED)
        for index, (generator, state) in enumerate(zip(own, before, strict=True)):
            if generators.has_moved(generator, state):  # the others may be the loop body's
                self._generators[index] = type(generator).__name__, state
        return batch

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        if self.random is None:
            yield
            return
        with randomness.preserved():
            randomness.restore(self.random)
            yield
            self.random = randomness.capture()

    def _summarize(self, batch: Any) -> None:
        position = self.position
        if not self._checks or (position & (position - 1) and position % _COMPARE_EVERY):
            return
        summary = self.unreported[position] = summarize(batch)
        self._summaries = {0: self._summaries.get(0, summary), position: summary}
        if len(self.unreported) > _MOST_UNREPORTED:
            del self.unreported[min(self.unreported)]
        if names := differing(self._expected.get(position, summary), summary):
            raise unlike_the_runs(f"{listed(names)} of batch {position} had other values")


def unlike_the_runs(difference: str) -> UsageError:
    return UsageError(
        f"this worker's stream is not the one that the run has read: {difference}. A resumed or "
        "late worker skips the earlier epochs, and reads the present loop's stream from its "
        "start. So make the stream anew for each epoch, from the epoch's number or from keep=, "
        "or use one loop for the whole run. A loader that draws random numbers in its processes "
        f"needs persistent_workers=False. {STREAM_FIX}"
    )


class StreamFeed(Feed):
    """Args:
    most: the most rows in a piece.
    keeps: whether a batch may be asked for again, so that the script must get copies of it.
    cuts: whether batches are to be cut, so that a stream whose rows are unclear is refused.
    streams: get the state in which the data has left the global generators.
    """

    def __init__(
        self,
        reader: Reader,
        finder: RowFinder,
        most: int | None,
        keeps: bool,
        cuts: bool,
        streams: randomness.Streams | None,
    ) -> None:
        self.planned = 1  # the rows of a batch, as far as the coordinator knows
        self._reader = reader
        self.most = most
        self._keeps = keeps
        self._cuts = cuts
        self._streams = streams
        self._finder = finder
        self._batches: dict[int, _Batch] = {}  # by their position in the stream
        # The spans in these three are real rows, and their `batch` is such a position.
        self._rounds: dict[int, list[Span]] = {}  # a round after the end has none
        self._losses: dict[int, list[Span]] = {}  # by the round from which they are due
        self._due: list[Span] = []
        self._added: set[int] = set()  # the rounds that have only lost rows
        self._next_round = self._next_batch = self._settled = 0
        self._past_end = False  # the round that was last asked for
        self._pieces: deque[Span] = deque()  # real rows of a round, that remain of the lease
        self._loaded = Span(0, 0, 0)  # likewise
        self._last: _Batch | None = None  # that it has read

    def begin(self) -> None:
        """Read the first batch, for its size."""
        self.planned = max(1, _size(self._round(0)))
        first = self._batches.get(0)
        if self._cuts and first and first.size and not first.rows:
            raise _cannot_cut(0, first.unclear)

    def follow(self, state: dict[str, Any], on_batch: Callable[[], object]) -> None:
        """Read as far as another process had got, whose `state` this is."""
        if not self._next_round:
            self._reader.follow(state["reader"])
        self.planned = state["planned"]
        self._losses = {n: [Span(*s) for s in spans] for n, spans in state["losses"].items()}
        self.release(state["settled"])
        while self._next_round <= state["settled"] and self._round(self._next_round):
            on_batch()
        if self._reader.ended and self._reader.position < state["read"]:
            raise unlike_the_runs(f"it ended after {self._reader.position} batches")

    def state(self) -> dict[str, Any]:
        """Checkpoints store it, so keys can only be added."""
        return {
            "reader": self._reader.state(),
            "read": self._reader.position,
            "planned": self.planned,
            "settled": self._settled,
            "losses": {n: [[*span] for span in spans] for n, spans in self._losses.items()},
        }

    def spare(self, number: int, workers: int) -> list[Any] | None:
        """If the stream has ended before that round, a piece of its last batch."""
        return None if self._round(number) else self.last_piece(workers)

    def last_piece(self, workers: int) -> list[Any]:
        """Of the batch that was read last, if any."""
        if not ((last := self._last) and last.rows and self._cuts):
            return [last.value] if last else []
        return [last.rows.cut(0, min(max(2, last.size // workers), self.most or last.size))]

    def cut(self, span: Span, ahead: Sequence[Span]) -> list[Span]:
        """The stream is not read yet, since the script may still leave its loop."""
        self._pieces.clear()
        return [span]

    def load(self, piece: Span) -> tuple[Any, int]:
        if not self._pieces:
            if not self.reaches(piece.batch):
                return EXHAUSTED, 0
            own = self._real(piece)
            # A batch with no rows, such as None, goes to the worker with the last share.
            if not (own.size or piece.stop == self.planned):
                return NO_ROWS, 0
            self._pieces.extend(pieces_of(own, self.most))
        self._loaded = own = self._pieces.popleft()
        return self._rows(own), own.size

    @property
    def unfinished(self) -> bool:
        return bool(self._pieces)

    def load_or_repeat(self, span: Span, ahead: Sequence[Span]) -> tuple[Any, int]:
        own = self._real(span)
        stand_in = Span(span.batch, 0, min(2, _size(self._round(span.batch))))
        self._loaded = own if own.size else stand_in
        return self._rows(self._loaded), own.size

    def reaches(self, batch: int) -> bool:
        self._past_end = not self._round(batch)
        return not self._past_end

    def has_more(self) -> bool | None:
        return False if self._past_end else None

    def requeue(self, spans: list[Span], batch: int) -> None:
        lost = [part for span in spans for part in self._parts(self._real(span))]
        self._losses.setdefault(batch, []).extend(part for part in lost if part.size)
        self._past_end = False
        while self._next_round > batch and not self._rounds[self._next_round - 1]:
            self._next_round -= 1  # it was beyond the end, and may now get those rows

    def is_added(self, batch: int) -> bool:
        return batch in self._added

    def release(self, settled: int) -> None:
        self._settled = max(self._settled, settled)

    def report(self, contribution: Contribution) -> None:
        reader = self._reader
        if self._keeps:
            contribution.data = DataReport(reader.unreported, reader.position, reader.ended)
            reader.unreported = {}

    def batches_in(self, span: Span) -> float:
        return span.size / self.planned

    def share_of(self, span: Span) -> float:
        return span.size / self.planned

    def locate(self, piece: Span) -> tuple[Span, int]:
        return self._loaded, _size(self._rounds[piece.batch])

    def describe(self, piece: Span) -> str:
        if self._loaded.batch != piece.batch or piece.batch not in self._rounds:
            return f"batch {self._reader.position} of the stream"
        parts = self._parts(self._loaded)
        rows = [f"rows {part.start} to {part.stop - 1} of batch {part.batch}" for part in parts]
        return f"{' and '.join(rows) or 'no rows'} of the stream"

    def finish(self, rounds: int, ended: bool) -> None:
        """All workers read equally far, since a later loop may go on with the same iterator."""
        reader = self._reader
        if self._keeps:
            self.release(rounds)
            if rounds > self._next_round:
                self._round(rounds - 1)
            if ended and (self._next_batch < reader.position or reader.read() is not EXHAUSTED):
                raise UsageError(f"this worker's stream is longer than another's. {STREAM_FIX}")
        if reader.random and self._streams:
            self._streams.inherit(reader.random)

    def close(self) -> None:
        self._batches.clear()
        self._reader.close()
        self._last = None

    def _real(self, span: Span) -> Span:
        return Span(span.batch, *scaled(span, self.planned, _size(self._round(span.batch))))

    def _parts(self, rows: Span) -> list[Span]:
        """From rows of a round to rows of the stream's batches."""
        parts, offset = [], 0
        for part in self._rounds[rows.batch]:
            start, stop = max(rows.start - offset, 0), min(rows.stop - offset, part.size)
            if start < stop:
                parts.append(Span(part.batch, part.start + start, part.start + stop))
            offset += part.size
        return parts

    def _rows(self, rows: Span) -> Any:
        first, *others = parts = self._parts(rows) or self._rounds[rows.batch]
        batch = self._batches[first.batch]
        if first.size == batch.size and not others:
            return copied(batch.value) if self._keeps else batch.value
        if not batch.rows:
            raise _cannot_cut(first.batch, batch.unclear)
        known = [(self._batches[part.batch].rows, part.start, part.stop) for part in parts]
        return joined([(each, start, stop) for each, start, stop in known if each])

    def _round(self, number: int) -> list[Span]:
        while self._next_round <= number:
            self._forget()
            self._due += self._losses.get(self._next_round, ())
            self._rounds[self._next_round] = self._compose()
            self._next_round += 1
        return self._rounds[number]

    def _compose(self) -> list[Span]:
        """The stream's next batch with the lost rows, or first those that do not fit it."""
        position = self._next_batch
        batch = self._batches.get(position) or self._read()
        whole = Span(position, 0, batch.size if batch else 0)
        misfits = [span for span in self._due if not (batch and self._fit(span, whole))]
        if misfits:
            parts = [span for span in misfits if span is misfits[0] or self._fit(span, misfits[0])]
            self._due = [span for span in self._due if span not in parts]
            self._added.add(self._next_round)
            return parts
        if not batch:
            return []
        parts, self._due, self._next_batch = [whole, *self._due], [], position + 1
        return parts

    def _fit(self, one: Span, other: Span) -> bool:
        these, those = self._batches[one.batch].rows, self._batches[other.batch].rows
        return bool(these and those and these.fits(those))

    def _read(self) -> _Batch | None:
        position = self._reader.position
        if (value := self._reader.read()) is EXHAUSTED:
            return None
        value = copied(value) if self._keeps else value  # a generator may fill one tensor again
        try:
            rows = self._finder.rows(value)
            batch = _Batch(value, rows.count, rows)
        except UnclearRows as unclear:
            batch = _Batch(value, 0 if value is None else length(value) or 1, None, str(unclear))
        self._batches[position] = self._last = batch
        return batch

    def _forget(self) -> None:
        """The batches that nobody can ask for any more."""
        old = [number for number in self._rounds if number < self._settled]
        if not old:
            return
        for number in old:
            del self._rounds[number]
        coming = [spans for number, spans in self._losses.items() if number >= self._next_round]
        needed = {s.batch for spans in (*self._rounds.values(), *coming, self._due) for s in spans}
        needed.add(self._next_batch)
        self._batches = {n: batch for n, batch in self._batches.items() if n in needed}


def _size(parts: list[Span]) -> int:
    return sum(part.size for part in parts)


def _cannot_cut(position: int, why: str) -> UsageError:
    return UsageError(
        f"batch {position} of the stream cannot be cut into rows: {why}. Yield a dict or a tuple "
        "whose tensors all have the rows along their first dimension, and transpose or flatten "
        "them in the loop's body. To give each worker whole batches, use the strategy "
        "sync:split=false, or pass local=True to run.batches for data that only one worker has."
    )
