"""The step engine's base: how the script enters and leaves a pass, and the turn of the loop's body
that is in hand.

`worker.piecewise` runs the body for each piece, and `worker.spmd.passes` for each batch. Either
serves both `run.step` and a script that steps by itself.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

from paceline.comm.local import LocalExchange
from paceline.coordinator.messages import Grant, Hold, Shortage, Span
from paceline.errors import RunFailed, UsageError
from paceline.state.devices import Later
from paceline.worker.committed import CommittedModel
from paceline.worker.cutting.turns import Turn
from paceline.worker.cutting.weighing import Piece
from paceline.worker.data.feed import Feed, LocalFeed
from paceline.worker.edits import postpone_edits
from paceline.worker.endings import is_breaking
from paceline.worker.leases import Leases
from paceline.worker.reports import Reports
from paceline.worker.spmd.collectives import Collectives
from paceline.worker.variables.rows import BatchShare, Group
from paceline.worker.worker import Worker


class Pass(ABC):
    _keeps_buffers = False  # as the body has left them, when the script leaves its loop

    def __init__(self, worker: Worker, feed: Feed, weigh: Callable[[Any], Any] | None) -> None:
        self.left = False  # whether the script is no longer in the loop
        self.broken_off = False  # surely by `break`, and not by an exception
        self._worker = worker
        self._feed = feed
        self._weigh = weigh
        self._reports = Reports(worker, feed)
        self._committed = CommittedModel(worker)
        self._leases = Leases(worker, feed, self._reports, self._committed)
        self._contribution = self._reports.blank(0.0)
        self._piece: Span | None = None  # being loaded or computed
        self._size = 0
        self._weight = 0.0
        self._turn = Turn(worker.cutting, None, 0, 0.0)
        self._started = self._rested = 0.0  # when the piece began, and the script last had a turn
        self._model_when_left: str | None = None
        self._failure: BaseException | None = None  # which left a step half made
        alone = type(worker.exchange) is LocalExchange  # with nothing to look ahead of
        self._deviates = worker.context.deviates and not alone

    @abstractmethod
    def _commit(self, metrics: Later[dict[str, float]]) -> None:
        """End the turn in hand, and make its gradient a part of the run's next update."""

    @abstractmethod
    def optimizer_step(self, number: int, step: Callable[[], Any]) -> Any:
        """The body has called `step` on that optimizer. `step` makes the real call."""

    @abstractmethod
    def total(self, values: list[float], mean: bool) -> list[float]:
        """Their sums or means over the batch's rows."""

    @abstractmethod
    def collectives(self, user: str) -> Collectives | None:
        """For `user`, which needs all of the batch's rows. None if this worker has them."""

    @abstractmethod
    def _run(self) -> Iterator[Any]:
        """From the first grant on."""

    @property
    def cut(self) -> bool:
        """Whether some worker has ended it early."""
        return self._over and self._leases.grant.cut

    @property
    def idle(self) -> bool:
        """Whether it has ended without a gradient, as validation does."""
        return self._over and self._leases.grant.idle

    @property
    def steps_made(self) -> int:
        """With the batch in hand, if its gradient is in."""
        return self._worker.steps

    @property
    def loss(self) -> float | None:
        """Of the batch in hand, over all workers, if they have shared a backward pass."""
        return None

    @property
    def samples(self) -> str | None:
        """Those of the piece in hand, for an error message."""
        return self._feed.describe(self._piece) if self._piece else None

    @property
    def has_local_batch(self) -> bool:
        return bool(self._piece) and isinstance(self._feed, LocalFeed)

    @property
    def is_redone(self) -> bool:
        """Whether the batch in hand has lost a worker, and is to be done again."""
        return False

    @property
    def shortage(self) -> Shortage | None:
        """If the script has run out of memory, and fewer rows would have needed less."""
        cuts = self._worker.takes_pieces and self._piece and not self._failure
        return self._worker.shortage() if cuts else None

    @property
    def batch(self) -> int | None:
        return self._piece.batch if self._piece else None

    @property
    def share(self) -> BatchShare:
        """Where in its batch the piece in hand lies."""
        assert self._piece
        rows, size = self._feed.locate(self._piece)
        return BatchShare(*rows, size) if size else BatchShare(rows.batch, 0, self._size, 0)

    @property
    def group(self) -> Group | None:
        """None unless all workers run the body for the batch in hand."""
        return None

    def pieces(self) -> Iterator[Any]:
        worker = self._worker
        worker.metrics.open()
        worker.memory.in_hand, worker.memory.unit = 0, "batch" if self._feed.whole else "sample"
        worker.cutting.check.teachers.forget()
        try:
            self._await_lease()
            yield from self._run()
        except GeneratorExit:
            self._stop_weighing()
            self.broken_off = is_breaking(sys._getframe())
            self._hold()
            raise
        finally:
            if not self.left:  # or another pass may have begun
                self._stop_weighing()
                worker.guards.steps.body = None
                worker.session.watchdog.enter("script")
            self.left = True

    def step(self, metrics: Later[dict[str, float]]) -> None:
        """`run.step`, under every strategy."""
        worker = self._worker
        self._require_sound()
        worker.choose_form("run")
        if self.left or not self._in_turn():
            raise UsageError(
                "run.step was called twice for one piece, or after its loop. Call it once in the "
                "loop over run.batches, after the last backward()."
            )
        worker.guards.check_scaled()
        with self._irrevocably(), worker.guards.steps.lifted():
            self._commit(metrics)

    def show_committed(self) -> None:
        """Load the committed model, if the worker has another, until its next piece."""
        if self._deviates and not self._over:
            self._committed.show()

    def end(self) -> None:
        """Tell the coordinator that the loop has ended, and end the pass for all if it has not."""
        worker = self._worker
        self.left = False  # or it would take no grant
        try:
            self._leave_body()
        finally:
            self.left = True
        self._stop_weighing()
        self._require_sound()
        self._piece = worker.guards.steps.body = None
        if self._over:
            worker.session.end_pass()
            return
        if worker.form != "script":
            worker.context.gradients.discard()
        # First, since a server may write the weights once it has been told.
        restore_edits = postpone_edits(worker, self._model_when_left)
        if not (self._leases.grant.spmd or self._keeps_buffers):
            self._leases.changed_buffers = worker.context.replica.changed_buffers()
        worker.session.end_pass()
        self._await_lease()
        restore_edits()

    @property
    def _over(self) -> bool:
        return self._leases.over

    def _await_lease(self) -> Grant:
        grant = self._leases.take(self._run_out if self.left else None)
        self._contribution, self._rested = self._reports.blank(self._leases.waited), perf_counter()
        return grant

    def _run_out(self) -> None:
        """The script has left its loop, and an SPMD window is open."""
        raise NotImplementedError

    def _enter_piece(self, piece: Span) -> None:
        worker, self._piece = self._worker, piece
        self._started = perf_counter()
        worker.context.clocks.aside += self._started - self._rested
        # A new size may bring a compilation, and local data may be slow to begin.
        usual = piece.size in worker.sizes and (piece.size or self._reports.leases > 1)
        worker.sizes.add(piece.size)
        worker.session.watchdog.enter("piece" if usual else "script")

    def _weight_of(self, batch: Any) -> float:
        """Of a piece that is to count, whose tokens then count too."""
        self._worker.tokens.add(batch)
        weight = float(self._weigh(batch)) if self._weigh else float(self._size)
        if not 0 <= weight < math.inf:
            raise UsageError(
                f"weight= gave {weight}. It must give the loss's denominator, 0 or more."
            )
        return weight

    def _new_turn(self, batch: Any, is_cut: bool) -> Turn:
        """Just before the body, since all of torch's operations may be recorded from then on."""
        worker, share = self._worker, self.share
        piece = Piece(self._size or share.rows, share.rows, share.size)
        cut = piece if is_cut and share.size and share.rows else None
        given = self._weigh is not None
        turn = Turn(worker.cutting, cut, worker.steps, self._weight, given, worker.per_worker)
        if turn.record(batch, worker.workers):  # which takes longer, and puts off any compilation
            worker.session.watchdog.enter("script")
            worker.sizes.clear()
        return turn

    def _end_turn(self) -> None:
        worker = self._worker
        micro_batch = bool(worker.micro_batch or (worker.memory.limit and self._is_piece()))
        self._turn.finish(shares_initial=not self._is_piece(), micro_batch=micro_batch)
        self._started += self._turn.take_seconds()

    def _in_turn(self) -> bool:
        return self._piece is not None

    def _is_piece(self) -> bool:
        """Whether the body has a part of a batch, and cannot meet the workers with the rest."""
        return False

    def _stop_weighing(self) -> None:
        self._worker.cutting.check.close()

    def _after_body(self) -> None:
        self._worker.guards.steps.body = None
        if not self.left:
            self._end_turn()
            self._stop_weighing()
        self._require_sound()
        if self.left:
            raise UsageError(
                "a loop over run.batches went on after another had begun. Take them one "
                "after the other, and iterate a validation loader directly."
            )

    def _leave_body(self) -> None:  # noqa: B027
        """The script may have left its loop in the middle of a batch that still counts."""

    def _evaluate_if_due(self) -> None:
        worker, evaluator = self._worker, self._worker.evaluator
        if evaluator and worker.session.is_main and (self._over or evaluator.due(worker.steps)):
            evaluator.now(worker.steps, self.show_committed)

    @contextmanager
    def _irrevocably(self) -> Iterator[None]:
        """An error inside leaves a step half made, so a script that catches it may not train on."""
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise

    def _require_sound(self) -> None:
        if self._failure:
            raise self._failure

    def _hold(self) -> None:
        """The loop was left by `break` or by an exception. The next call on the run shows which."""
        worker = self._worker
        if not self.left:
            with suppress(Exception):  # the next call on the run raises it again
                self._leave_body()
        if not (self._over or self._failure or self.left):
            worker.session.channel.send(Hold())
            if self._deviates or worker.guards.shared:  # the script may now read or edit the model
                with suppress(RunFailed):  # which the next call on the run will meet too
                    self._committed.load()
            self._model_when_left = worker.context.replica.digest()
