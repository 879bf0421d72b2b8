"""Records a few turns of the loop's body, and refuses what a cut would change.

The first is recorded, then one after the autograd graph has changed, and others as time allows.

The check replays a tape with its rows exchanged. It does not run the body twice, because prints,
lists and files cannot be undone, and a fork cannot use CUDA. Nor does it cut the tape's batch,
since the script's sizes are constants on the tape. Exchanging rows keeps every shape, and needs no
knowledge of what any operation does.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.torch_internals import current_mode, next_node_number
from paceline.worker.cutting import masking, origins, places, readings, refusals, selections, state
from paceline.worker.cutting.inputs import inputs_of
from paceline.worker.cutting.replay import Inconclusive, TapeReplay, total_weight
from paceline.worker.cutting.round_trips import RoundTrips
from paceline.worker.cutting.state import Write
from paceline.worker.cutting.tape import Level, Operation, Storage, Tape, TensorView, recording
from paceline.worker.cutting.teachers import Teachers
from paceline.worker.cutting.weighing import Weighed
from paceline.worker.data.padding import Padding
from paceline.worker.spmd.notes import script_line

_THRIFT = 1000  # times as long is trained as a check took, before the next of the same graph
_THRIFT_AFTER_CHANGE = 200
_MOST_EXPECTED = 6
_MOST_FAILURES = 3
_MOST_ATTEMPTS = 4  # turns that are recorded in a row, while the check is not done
_NOTHING = nullcontext()


class CutCheck:
    def __init__(self, model: nn.Module, teachers: Teachers, remark: Callable[[str], None]) -> None:
        self.teachers = teachers
        self.initialised: set[str] = set()  # by the first batch, with one worker's values for all
        self._remark = remark
        self.tape: Tape | None = None
        self.in_full = True  # or the turn is recorded only for the values of its constants
        self._model = model
        self._names: list[str] = []  # of the tape's inputs
        self._padding: Padding | None = None  # of the loader in hand
        self._round_trips = RoundTrips()
        self._lines: list[str] = []  # of the turn's backward passes
        self._placed: UsageError | None = None  # if a row's place counts in this turn
        self._was_placed = False  # in the one that was checked before
        self._exits: ExitStack | None = None
        self._dimensions: list[int | None] = []
        self._needed: set[Storage] = set()
        self._attempts = _MOST_ATTEMPTS
        self._done = False  # a gradient of the turn in hand has been compared
        self._gradients: tuple[set[Storage], int] = set(), 0  # and the operations up to them
        self._written: set[str] = set()  # from a batch, in an earlier turn
        self.repeatable = True  # no turn has changed state that must change only once a batch
        self._running_means = False
        self._first = True  # no recorded turn has had a backward pass
        self._began = self._ended = self._cost = 0.0
        self._nodes = 0  # the autograd nodes that had been made when the turn began
        self._graphs: set[int] = set()  # the numbers of nodes of the turns that have been checked
        self._changed = False
        self._expected: list[int] = []
        self._steps = 0  # of the run, before the turn in hand
        self._failures = 0  # checks that were inconclusive, until one has not been

    @property
    def has_running_means(self) -> bool:
        """Other than batch norm's."""
        return self._running_means

    def insist(self) -> None:
        """The next turn is to be recorded."""
        self._attempts = max(self._attempts, 1)

    def note_padding(self, padding: Padding | None) -> None:
        """Before each piece is loaded. It counts as not masked until a recorded turn shows it."""
        self._padding = padding
        if padding and padding.masked is None:
            padding.masked = False
            self.insist()

    def expect(self, steps: int) -> None:
        """A new loss is likely in the batch after so many steps. Only the first few get a check at
        once, since a script may have any number of them."""
        self._changed = True
        if len(self._expected) < _MOST_EXPECTED:
            self._expected.append(steps)

    def begin(self, batch: Any, steps: int, workers: int, rows: int | None) -> bool:
        """A turn begins. Returns whether it is recorded, which it is not without `rows`."""
        self._steps = steps
        self._began, self._nodes = perf_counter(), next_node_number()
        if steps in self._expected:
            self._expected = [-1 if each == steps else each for each in self._expected]
            self.insist()
        thrift = _THRIFT_AFTER_CHANGE if self._changed else _THRIFT * workers  # all wait for each
        due = self._began - self._ended > thrift * self._cost and not _has_compiled()
        if not (rows and (self._attempts or due or self._round_trips.wants_a_turn)):
            return False
        self.in_full = bool(self._attempts or due)
        tensors, self._dimensions, from_python = inputs_of(batch, rows)
        self.tape, self._names = Tape([*tensors.values()], rows, from_python), [*tensors]
        self._done, self._needed, self._lines, self._placed = False, set(), [], None
        self._exits = self._exits or ExitStack()
        self._exits.enter_context(recording(self.tape, self._model if self._padding else None))
        return True

    def paused(self, really: bool = True) -> Any:
        return self.tape.paused() if self.tape and really else _NOTHING

    def compare(
        self, terms: list[Weighed], gradients: list[Tensor], given: bool, per_worker: bool
    ) -> None:
        """After a backward pass. With `given` the script has said what the piece weighs."""
        if not (tape := self.tape):
            return
        self._lines.append(script_line())
        with tape.paused():
            counts = _counts_in_python(tape, terms, given)
            linked = None if per_worker else self._round_trips.linked(tape, counts)
        self.in_full |= bool(linked)
        if not self.in_full:
            return
        self._done = True
        with tape.paused(), self._trying_again():
            replay = self._replay(tape, terms, gradients, given, linked)
            self._needed |= replay.reads
            if per_worker:
                return
            self.teachers.add(p for s, p in tape.parameters.items() if s in self._needed)
            if not (refusal := self._judge(tape, replay, gradients)):
                return
            # In a square tensor the rows may lie along the second dimension.
            other = self._replay(tape, terms, gradients, given, linked, squares=1)
            if other.dimensions == replay.dimensions or self._judge(tape, other, gradients):
                error, at_once = refusal
                if at_once:
                    raise error
                self._placed = self._placed or error

    def _judge(
        self, tape: Tape, replay: TapeReplay, gradients: list[Tensor]
    ) -> tuple[UsageError, bool] | None:
        """A refusal, and whether it holds whatever the rest of the turn does."""

        def replay_of(views: list[TensorView]) -> TapeReplay:
            held = self._hold_initial(tape)
            return TapeReplay(tape, replay.dimensions, views, held, recorded=replay.recorded)

        made = {view: each.detach() for each in gradients if (view := tape.find(each))}
        if difference := replay.coupling(made):
            return refusals.coupled(replay, difference.size), True
        if found := selections.shared_threshold(tape, replay, replay_of):
            return refusals.selected(*found), True
        if (where := places.culprit(tape, replay)) and (difference := replay.reordering()):
            return refusals.placed(where, difference.size), False
        return None

    @contextmanager
    def _trying_again(self) -> Iterator[None]:
        """A scaler's first gradients overflow, for one, and a model may begin with none."""
        try:
            yield
            self._failures = _MOST_FAILURES + 1
        except Inconclusive as cause:
            self._failures += 1
            if self._failures < _MOST_FAILURES:
                self._expected.append(self._steps + 4**self._failures)
            elif self._failures == _MOST_FAILURES:
                self._remark(
                    f"it could not be checked whether the rows of a batch affect each other, since "
                    f"{cause}. `paceline check` compares a run with one process"
                )

    def measure(self, terms: list[Weighed], gradients: list[Tensor]) -> str:
        """A sentence on the error, if only these terms' denominators were accounted for."""
        with self.paused(), suppress(Inconclusive):
            if self.tape and (found := self._replay(self.tape, terms, gradients, False).coupling()):
                return f" {refusals.differs(found.size)}"
        return ""

    def _replay(
        self,
        tape: Tape,
        terms: list[Weighed],
        gradients: list[Tensor],
        given: bool,
        linked: list[Operation] | None = None,
        squares: int = 0,
    ) -> TapeReplay:
        views = [view for each in gradients if (view := tape.find(each))]
        views = [view for view in views if view.storage.level == Level.BATCH]
        constants = [*counts_on(tape, terms, given), *self._hold_initial(tape)]
        values = [*_doubtful_values(tape, terms)]
        return TapeReplay(
            tape, self._all_dimensions(tape, squares), views, constants, values, linked
        )

    def note_gradients(self, gradients: Iterable[Tensor]) -> None:
        """After each backward pass, if they are of the piece alone until the turn ends."""
        if tape := self.tape:
            found = {view.storage for each in gradients if (view := tape.find(each))}
            self._gradients = found, len(tape.operations)

    def initial(self) -> list[Write]:
        """The tensors that the first batch has set, to which a mean would not do justice."""
        if not (self.tape and self._first):
            return []
        return [
            write
            for write in state.writes(self._model, self.tape, set())
            if write.from_batch and write.name not in self.initialised
            if not state.can_be_averaged(self.tape, write, exactly=True)
        ]

    def finish(self, per_worker: bool, shares_initial: bool, micro_batch: bool) -> float:
        """The body has ended, or has called `run.step`. Returns the seconds that this has taken."""
        nodes = next_node_number() - self._nodes
        if not (tape := self.tape):
            self._changed |= nodes not in self._graphs
            return 0.0
        self.stop()
        self._round_trips.end_turn()
        start, (gradients, made), self._gradients = perf_counter(), self._gradients, (set(), 0)
        if not self.in_full:
            self._changed |= nodes not in self._graphs
            self._cost += start - self._began
            return 0.0
        # A body may go on to the other rows, or have picked a row at random.
        placed = self._placed if len(set(self._lines)) == len(self._lines) else None
        if placed and self._was_placed:
            raise placed
        self._was_placed = bool(placed)
        for operation in tape.operations[made:] if gradients and not per_worker else ():
            if origins.depends_on_the_piece(tape, operation, gradients):
                raise refusals.edited(operation.line)
        unsettled = self._judge_state(tape, per_worker, shares_initial, micro_batch)
        if self._padding and self._done:
            self._padding.masked = not self._written and masking.is_masked(
                self._model, tape, self._names, self._needed, self._padding
            )
        self._graphs.add(nodes)
        self._ended, self._changed = perf_counter(), False
        self._cost = self._ended - self._began
        if self.initialised and not unsettled:
            self._remark(
                f"{', '.join(sorted(self.initialised)[:3])} was set from one worker's rows of the "
                "first batch. For a whole batch's values, run one through the model before join"
            )
            self.initialised = set()
        self._first &= not self._done
        self._attempts = (
            1 if unsettled or placed else 0 if self._done else max(0, self._attempts - 1)
        )
        self._needed = set()
        return self._ended - start

    def stop(self) -> None:
        """Recording ends. The script may still be inside a dispatch mode of its own."""
        tape, self.tape = self.tape, None
        if tape:
            tape.recording = False
            if current_mode() is tape:
                self.close()

    def close(self) -> None:
        exits, self._exits, self.tape = self._exits, None, None
        if exits:
            exits.close()

    def _all_dimensions(self, tape: Tape, squares: int = 0) -> list[int | None]:
        # A tensor that the body has made may have one entry for each class, and as many as rows.
        made, by_class = tape.inputs[len(self._dimensions) :], origins.class_weights(tape)
        dimensions = self._dimensions + [None if v.storage in by_class else 0 for v, _ in made]
        return [
            squares if place == 0 and view.shape[1:2] == (tape.rows,) else place
            for place, (view, _) in zip(dimensions, tape.inputs, strict=True)
        ]

    def _hold_initial(self, tape: Tape) -> Iterator[Storage]:
        for write in state.writes(self._model, tape, set()) if self._first else ():
            if write.from_batch and write.tensor is not None:
                write.view.storage.kept = write.tensor.untyped_storage()
                yield write.view.storage

    def _judge_state(
        self, tape: Tape, per_worker: bool, shares_initial: bool, micro_batch: bool
    ) -> bool:
        """Returns whether the next turn must show if a tensor was only being initialised."""
        unsettled = False
        for write in state.writes(self._model, tape, self._needed):
            if write.role == "other" and (per_worker or not write.from_batch):
                continue
            if not write.from_batch:
                if state.counts_rows(tape, write):
                    raise refusals.counter(write, tape.rows)
                drifts = write.role == "parameter" and not (shares_initial or write.steps)
                self.repeatable &= per_worker
                if (micro_batch or drifts) and not per_worker:
                    raise refusals.repeated(write)
                continue
            first = self._first and write.name not in self._written
            self._written.add(write.name)
            unsettled |= first
            if first and (shares_initial or write.role == "other"):
                continue
            if not state.can_be_averaged(tape, write, exactly=not (first or per_worker)):
                raise refusals.unshared(write, self._spread(tape, write), first, per_worker)
            self._running_means |= not first
            self.repeatable &= first or per_worker
            if micro_batch and not (first or per_worker):
                raise refusals.repeated(write)
        return unsettled

    def _spread(self, tape: Tape, write: Write) -> float:
        with suppress(Inconclusive):
            return TapeReplay(tape, self._all_dimensions(tape), [write.view], []).spread()
        return 0.0


def _has_compiled() -> bool:
    """A turn that runs eagerly may need more memory than the script has left for it."""
    return bool(torch._dynamo.utils.counters["stats"].get("unique_graphs"))


def counts_on(tape: Tape, terms: list[Weighed], all_counts: bool) -> Iterator[Storage]:
    """The denominators that the piece's weight accounts for."""
    for operation in tape.operations if all_counts else ():
        for view in operation.reads[1:] if operation.name.startswith("div") else ():
            if view.shape.numel() == 1 and origins.count_of(view.storage):
                yield view.storage
        if total := total_weight(operation):
            yield total.storage
    for term in (each.term for each in terms):
        if seen := tape.find(term.total):
            yield seen.storage
        for factor in term.factors:
            yield from (view.storage for view in readings.counted(term, factor, tape))


def _counts_in_python(tape: Tape, terms: list[Weighed], all_counts: bool) -> set[float]:
    """Likewise, as the numbers that the script may multiply or divide by."""
    counts = [n for n, view in tape.items if origins.count_of(view.storage)] if all_counts else []
    for term in (each.term for each in terms) if tape.items else ():
        counts += [each.divisor for each in term.factors if readings.counted(term, each, tape)]
    return {*counts, *[1 / each for each in counts if each]}


def _doubtful_values(tape: Tape, terms: list[Weighed]) -> Iterator[TensorView]:
    """Those of the terms that do not simply reduce the rows. Such a term may have so small a factor
    that its part of the gradient is lost in the rounding of the rest."""
    for term in (each.term for each in terms):
        if term.kind != "custom" and not hasattr(term.reduction, "_saved_reduction"):
            for operation in tape.of_node(term.reduction)[:1]:
                of_means = term.kind == "mean" and operation.name == "sum"
                if of_means or all(view.shape[:1] != (tape.rows,) for view in operation.reads):
                    yield from (v for v in operation.writes[:1] if v.storage.level == Level.BATCH)
