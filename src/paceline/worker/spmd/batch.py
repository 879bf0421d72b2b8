"""The batch in hand in an SPMD window, and what its sync points make of it."""

from paceline.coordinator.messages import Contribution, Grant, Remark, Span
from paceline.coordinator.rounds import GradientReady
from paceline.worker.cutting.meetings import SharedTurn
from paceline.worker.spmd.body_start import BodyStart
from paceline.worker.spmd.collectives import Collectives
from paceline.worker.spmd.gradients import SharedGradients
from paceline.worker.spmd.notes import Note
from paceline.worker.spmd.rollback import Rollback
from paceline.worker.spmd.sync_points import Meeting
from paceline.worker.worker import Worker


class Batch:
    losses: SharedTurn  # once its rows are loaded

    def __init__(
        self,
        worker: Worker,
        gradients: SharedGradients,
        grant: Grant,
        spans: dict[int, Span],
        contribution: Contribution,
    ) -> None:
        self.grant = grant
        self.spans = spans  # a worker that has been lost still has its own
        self.contribution = contribution
        self.ready: dict[int, GradientReady] | None = None  # every worker's, once they have met
        self.unit = 0.0  # what this worker's gradient counts for, in the backward pass in hand
        self.loaded = False  # the body has been given its rows
        self.in_backward = False
        self.trained = False  # it has had a backward pass
        self.careful = False  # the workers also meet at each step, and at the body's end
        self.dropped = False
        self.stepped: set[int] = set()  # the optimizers whose steps have begun
        self.collectives: Collectives | None = None  # unless this worker is alone
        self.gathered = False  # its rows have met in one of those
        self.spoiled = False  # a worker was lost, and the batch is to be redone whole
        self.start: BodyStart | None = None  # if it may have to be undone
        self._worker = worker
        self._gradients = gradients
        self._rollback: Rollback | None = None  # if the body goes on after it has been dropped

    @property
    def coupled(self) -> bool:
        """Whether the body has used a differentiable collective."""
        return bool(self.collectives and self.collectives.coupled)

    def learn(self, meeting: Meeting, own: Note, trains: bool) -> None:
        """`trains` says that the workers have met to share a backward pass."""
        notes, settled = meeting.notes, not meeting.asks_for_terms
        trains &= settled
        # Under `run.step` no death changes the weights, even between two backward passes.
        driven = any(note.form == "run" and note.must_meet for note in notes.values())
        redo = driven or self.gathered or any(note.redo for note in notes.values())
        lost = redo and not notes.keys() >= self.spans.keys()
        lost &= not meeting.apart
        too_late = bool(self.stepped) or (
            self.trained and (not driven or bool(self._gradients.pending))
        )
        if (own.accounts and settled) or meeting.skippers:
            # A later account has the metrics of `run.step`. A worker lost since still counts.
            ready = {w: header.ready for w, header in meeting.headers.items() if header.ready}
            self.ready = (self.ready or {}) | ready
        self.careful |= any(note.form != "script" or not note.finite for note in notes.values())
        has_rows = any(each.contribution.samples for each in (self.ready or {}).values())
        has_rows |= meeting.apart  # others have, and this worker's schedule must keep up
        self.spoiled = lost and not (too_late or meeting.skippers)
        self.dropped = bool(meeting.skippers) or (trains and not has_rows) or self.spoiled
        self.trained |= trains and not self.dropped
        if self.dropped and (self.spoiled or own.kind not in ("end", "left")):
            gradients = self._gradients.copy(during_backward=trains or self.in_backward)
            like = notes[meeting.skippers[0]] if meeting.skippers else None
            if self.spoiled:  # as if a worker had left the body at its very start
                like = Note("end", own.version, gradients=list(gradients))
            self._rollback = Rollback(self._worker, gradients, like)

    def undo_if_dropped(self) -> None:
        """The body has ended."""
        worker = self._worker
        if self._rollback:
            self._gradients.load(self._rollback.restore())
        if self.spoiled and self.start:
            self.start.restore_numbers()
        if worker.form == "run" and worker.must_meet:
            self.dropped |= self.trained and not self.stepped
            worker.context.gradients.discard()
        if self.start and (self.spoiled or (self.dropped and worker.form == "run")):
            for name in self.start.restore_buffers():
                text = f"{name} first changed around a batch that was undone, and is as before"
                worker.session.channel.send(Remark(text, once=True))
