"""Follows the script through its loops, for the other modules of this package."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from paceline.parallel.task import length
from paceline.worker.resume.places import Place
from paceline.worker.variables.finding import Variable
from paceline.worker.variables.rows import BatchShare
from paceline.worker.variables.undoing import Assignments

if TYPE_CHECKING:
    from paceline.worker.loops import Loops
    from paceline.worker.worker import Worker


class Follower:
    """`several` says that the script stands for several simulated workers."""

    def __init__(self, worker: "Worker", loops: "Loops", several: bool) -> None:
        self._worker = worker
        self._loops = loops
        self._variables = worker.script.variables
        self._variables.kept = worker.keep
        self._cuts = bool(worker.recovery or worker.micro_batch or several)

    def epochs(self, epochs: Iterator[int]) -> Iterator[int]:
        return self._epochs(epochs) if self._worker.recovery else epochs

    def batches(self, batches: Iterator[Any], loader: object) -> Iterator[Any]:
        if not self._cuts or self._worker.session.stopped:
            return batches
        own: list[weakref.ref[Any]] = []  # a strong one would delay the end of the loop at `break`
        followed = self._batches(batches, getattr(loader, "batch_size", None), own)
        own.append(weakref.ref(followed))
        return followed

    def _epochs(self, epochs: Any) -> Iterator[int]:
        places = self._loops.places
        place, found = places.coming, self._find()
        try:
            with closing(epochs):
                for epoch in epochs:
                    self._pass_mark("top", places.around, found := self._find())
                    yield epoch
        except GeneratorExit:  # the script's frame has left the loop already
            self._pass_mark("end", place, found, whole=True)
            raise
        self._pass_mark("end", place, self._find(), whole=True)

    def _batches(
        self, batches: Any, size: int | None, own: list[weakref.ref[Any]]
    ) -> Generator[Any, None, None]:
        script, loops = self._worker.script, self._loops
        rows, indices = self._variables.rows, self._variables.indices
        place, found = loops.places.coming, self._variables.find(in_batches=True)
        self._watch_tensors()
        changing = [v for v in found if not v.loop or (v.by_batch and v.kind == "state")]
        script.assignments = assignments = Assignments(changing)
        rows.open(found)
        indices.begin(this := object())
        try:
            with closing(batches):
                for batch in batches:
                    guesses = self._worker.form != "run"
                    assignments.begin()
                    if loops.repeating:
                        rows.cut(
                            BatchShare(0, 0, length(batch) or 0, size or rows.batch_size), guesses
                        )
                    elif current := loops.current:
                        indices.catch_up(own[0])
                        rows.enter(current.share, current.group, found, guesses)
                    if rows.has_changed_variables():
                        assignments.begin()
                    indices.turns += 1
                    with loops.around_body():
                        yield batch
                    while indices.repeats:
                        yield indices.again(batch)
                    del batch
                    rows.leave([each for each in assignments.assigned() if not each.loop])
        finally:
            assignments.close()
            if indices.end(this):  # or another loop has begun
                rows.close()
                self._pass_mark("end", place, found)

    def _find(self) -> list[Variable]:
        self._watch_tensors()
        return [] if self._worker.form == "run" else self._variables.find(in_batches=False)

    def _watch_tensors(self) -> None:
        if self._worker.recovery and self._worker.form != "run":
            self._variables.tensors.watch(self._variables.kept)

    def _pass_mark(
        self, kind: str, place: Place, variables: list[Variable], whole: bool = False
    ) -> None:
        if self._loops.behind:
            self._variables.recall(kind, place, variables)
        elif self._worker.recovery and self._worker.form != "run":
            self._variables.mark(kind, place, variables, whole)
