"""What the front ends have in common: one worker's place in the run, as a framework needs it."""

import itertools
import linecache
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paceline.api import joining
from paceline.coordinator.messages import Remark
from paceline.errors import UsageError
from paceline.integrations.results import Results
from paceline.integrations.updates import MicroBatchPiece, UpdateRows, pieces_of
from paceline.parallel.splits import as_split
from paceline.state import tree
from paceline.worker import placement
from paceline.worker.loops import body_has_whole_gradient
from paceline.worker.passes import Pass
from paceline.worker.spmd.hooks import Summand
from paceline.worker.variables.rows import BatchShare
from paceline.worker.variables.stack import script_frames

_JOINS = re.compile(r"^[^#\n]*(\bpaceline\.join\(|\bfrom paceline import .*\bjoin\b)", re.MULTILINE)


def has_run_to_join() -> bool:
    return bool(placement.current and not placement.current.joined)


def is_wanted() -> bool:
    """Whether this process has a run to join, and its script does not call `paceline.join`."""
    if not has_run_to_join():
        return False
    files = {frame.f_code.co_filename for frame in script_frames()}
    return not any(_JOINS.search("".join(linecache.getlines(file))) for file in files)


def is_split() -> bool:
    place = placement.current
    return isinstance(place, placement.Placement) and as_split(place.job.parallel) is not None


def is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in model.parameters())


def note_second_training(call: str) -> None:
    if placement.current and FrontEnd.has_ended:
        text = f"a launch shares one training, so this {call} runs on the main worker alone"
        print(f"paceline: {text}", file=sys.stderr, flush=True)


def refusal_of_backend(what: str) -> UsageError:
    return UsageError(
        f"the script asks for {what}, and paceline shares the training among the workers by "
        "itself. Set the script up for one device, or start it without paceline."
    )


def refusal_of_resume(what: str) -> UsageError:
    return UsageError(
        f"the script resumes by itself, with {what}, and the workers might not all have that "
        "checkpoint. Remove that, or move the checkpoint away, and launch with --out FOLDER "
        "--resume, which goes on from the very step."
    )


@contextmanager
def advising(fix: str) -> Iterator[None]:
    """The run's own advice on a batch that cannot be cut is for scripts that write their loop."""
    try:
        yield
    except UsageError as error:
        if re.search(r"\brun\.(batches|gather)\b", str(error)):
            error.args = (f"{error}\nThis script has no loop of its own to edit. {fix}.",)
        raise


class FrontEnd:
    """Joins the run.

    Args:
        name: of the framework, for error messages.
        keep: the framework's own state, as for `paceline.join`.
        counters: objects with numbers that the framework changes before a batch's backward pass.
        options: more for `paceline.join`. A front end that gives them can train a split model.
    """

    has_ended = False
    share = BatchShare(0, 0, 0, 0)  # of the batch in hand
    is_added = False  # that batch has only a lost worker's rows, and is none of the loader's

    def __init__(
        self,
        name: str,
        model: nn.Module | Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        keep: Mapping[str, Any],
        counters: Sequence[object],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.run = joining.join(model, list(optimizers), keep=keep, **(options or {}))
        self._worker, self._loops = self.run._worker, self.run._loops
        self._worker.counters = list(counters)
        self._splits = options is not None and is_split()
        self.is_whole_nowhere = bool(self._worker.context.replica.lender)
        if not (self._splits or body_has_whole_gradient(self._worker)):
            raise UsageError(
                f"under {self._worker.setting} a worker never has the whole batch's gradient, "
                f"which {name} needs for clipping and scaling. Use the default sync, or a strategy "
                "that deals out whole batches."
            )
        self.run._open()
        self.results = Results(self.run)
        self._epochs: Iterator[int] = iter(())
        self.lockstep = self._worker.context.strategy._cuts
        """Whether every worker runs the framework's loop for every batch."""

    @property
    def is_main(self) -> bool:
        """Unlike `run.is_main`, it never waits."""
        return self._worker.session.is_main

    @property
    def acts_as_main(self) -> bool:
        """Not in code that a process only goes through on its way to where the run stands."""
        return self.is_main and not (self._loops.places.skipping or self.repeating)

    @property
    def behind(self) -> bool:
        """Whether this process joins or resumes, and has yet to come to where the run stands."""
        return self._loops.behind

    @property
    def stopped(self) -> bool:
        return self._worker.session.stopped

    @property
    def current(self) -> Pass:
        assert self._loops.current
        return self._loops.current

    @property
    def in_batch(self) -> bool:
        return self._loops.in_pass

    @property
    def is_extra(self) -> bool:
        """Whether the framework must not count the batch in hand as one of its steps."""
        return self.is_added or (self.in_batch and self.current.is_redone)

    @property
    def repeating(self) -> bool:
        return self._loops.repeating

    def begin_batch(self) -> None:
        if not self.repeating:
            self.share, self.is_added = self.current.share, self._loops.in_added_batch

    def plan_epochs(self, epochs: int | None) -> None:
        self._epochs = itertools.count() if epochs is None else self.run.epochs(epochs)

    def next_epoch(self) -> int | None:
        """One that joins or resumes skips some. None if the run has ended or has been stopped."""
        return None if self.stopped else next(self._epochs, None)

    def batches(self, source: Iterable[Any], of_updates: bool) -> Generator[Any, None, None]:
        """Those of `run.batches` that count. Under this frame no variables are looked for."""
        self._worker.single_rows = of_updates
        batches: Any = iter(self.run.batches(source, per_worker=of_updates and not self._splits))
        with closing(batches):
            for batch in batches:
                if not self._loops.repeating:
                    self.begin_batch()
                    yield batch

    def pieces_of(self, share: UpdateRows) -> list[MicroBatchPiece]:
        """There are none for a worker without rows."""
        memory = self._worker.memory
        pieces = pieces_of(share, memory.limit) if self.share.counts else []
        memory.in_hand = max([piece.rows for piece in pieces], default=0)
        memory.unit = (
            "sample" if all(each.update.rows[each.number] for each in pieces) else "micro-batch"
        )
        for piece in pieces:
            self._worker.tokens.add(piece.batch)
        return pieces

    @contextmanager
    def summand(self, scale: float, last: bool) -> Iterator[None]:
        """The backward pass inside is one of several that make this worker's gradient."""
        self._worker.summand = Summand(scale, last)
        try:
            yield
        finally:
            self._worker.summand = None

    def drawing_as_the_run(self) -> AbstractContextManager[None]:
        """Random numbers come from the stream that the script would have alone."""
        streams = self._worker.session.streams
        return streams.shared() if streams else nullcontext()

    def from_all(self, value: Any) -> list[Any]:
        """Every worker's, in a batch that all of them run."""
        group = self.current.group if self.in_batch and self.run.workers > 1 else None
        found = group.all_gather(tree.pack(value)) if group else None
        return [tree.unpack(found[worker]) for worker in sorted(found)] if found else [value]

    def outputs(self, loader: Any, function: Callable[[int, Any], Any]) -> dict[int, Any]:
        """What the function gives for each of the loader's batches and its number. The workers
        share that work, and the caller has to do it alone if the result is empty."""
        return self.run._validation.outputs(loader, function)

    def show_committed(self) -> None:
        """Before the model is saved or evaluated in the middle of an epoch."""
        self._worker.session.watchdog.enter("script")
        if self.in_batch:
            self.current.show_committed()

    def require_rows(self, rows: int, fix: str) -> None:
        """`rows` is into how many parts a full batch can be cut."""
        if rows < 2 and self.lockstep and self.run.workers > 1:
            raise UsageError(
                "each step of the optimizer has a single row, as with a batch size of 1 or a "
                f"packed batch, so only one worker could work. {fix}, or use a strategy that deals "
                "out whole batches, such as --strategy local-sgd."
            )

    def remark(self, text: str) -> None:
        if self.is_main:
            self._worker.session.channel.send(Remark(text))

    def leave_epochs(self, complete: bool) -> None:
        """The framework's loop has ended, after all its epochs or not."""
        if complete or self.behind:
            self.next_epoch()
        else:
            self.run.stop()
        self._epochs = iter(())

    def close(self) -> None:
        self.run.__enter__().__exit__(None, None, None)
        FrontEnd.has_ended = True

    def exit_unless_main(self) -> None:
        """So the rest of the script runs once, as it would alone."""
        if not self.is_main:
            raise SystemExit(0)


class Lookahead:
    """Passes a loader's batches on, and knows their number by the time that it yields the last."""

    def __init__(self, length: int | None) -> None:
        self.length = length

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        end = object()
        pairs = itertools.pairwise(itertools.chain(batches, [end]))
        for number, (batch, following) in enumerate(pairs, 1):
            self.length = number if following is end else self.length
            yield batch
