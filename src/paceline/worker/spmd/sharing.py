"""Turns a worker's gradient into the whole batch's: after a backward pass, or later if that was
under `run.no_sync()`, and in any case before an optimizer steps."""

from typing import Protocol

from paceline.comm.averaging import Part, Terms
from paceline.coordinator.messages import Span
from paceline.worker.spmd.batch import Batch
from paceline.worker.spmd.notes import Kind, Note
from paceline.worker.spmd.sync_points import Meeting
from paceline.worker.spmd.window import WorkerWindow
from paceline.worker.worker import Worker


class Meet(Protocol):
    def __call__(self, note: Note, load: Terms | None = None, trains: bool = False) -> Meeting: ...


class Sharing:
    """It lasts for one window."""

    def __init__(self, worker: Worker, window: WorkerWindow, meet: Meet) -> None:
        self.stepped: set[int] = set()  # optimizers, since the last gradient was shared
        self.unsent: list[tuple[int, Span]] = []  # workers' rows whose gradients are pending
        self._worker = worker
        self._window = window
        self._gradients = window.gradients
        self._meet = meet

    def share(self, hand: Batch, terms: Terms, deferred: bool, finite: bool = True) -> None:
        """If the sum is `deferred`, the workers only agree on its weights."""
        gradients, weight, no_sync = self._gradients, hand.unit, self._worker.no_sync
        for term in () if weight else terms.values():
            self._window.neutralize(term)
        note = self._window.note("no_sync" if no_sync else "weigh" if deferred else "gradient")
        note.finite, note.part = finite, Part(unit=weight, weight=weight)
        if deferred:
            note.gradients, note.values = sorted(terms), [gradients.pending_share]
        note.initial = hand.losses.initial()
        meeting = self._meet(note, None if deferred else terms, trains=True)
        if meeting.asks_for_terms:
            hand.unit = hand.losses.weigh_afterwards(terms.values())
            if not hand.dropped:
                return self.share(hand, terms, deferred, finite)
        hand.losses.shared(terms.values(), [each.initial for each in meeting.notes.values()])
        if hand.dropped or not deferred:
            gradients.put_back(terms)
        else:
            touched = {i for each in meeting.notes.values() for i in each.gradients or ()}
            gradients.make_up_for_losses(*meeting.totals())
            share = weight / meeting.weight if meeting.weight else 1 / len(meeting.notes)
            gradients.put_off(terms, share, touched)
            self.unsent += [(w, hand.spans[w]) for w in meeting.notes if w in hand.spans]
            if not no_sync:
                self.send_pending("gradient")
        self.stepped.clear()

    def send_pending(self, kind: Kind) -> None:
        note, gradients = self._window.note(kind), self._gradients
        terms: Terms = {}
        note.part = Part(unit=1.0, weight=1.0)
        if gradients.pending:
            terms = gradients.of(sorted(gradients.pending))
            note.part.weight = gradients.pending_share
        rows = self._worker.script.variables.rows
        note.rows = rows.payload() if kind == "close" else b""
        meeting = self._meet(note, terms)
        if kind == "close":
            rows.join({worker: each.rows for worker, each in meeting.notes.items()})
        if not meeting.skippers:
            gradients.settle_pending(terms)
            gone = [span for worker, span in self.unsent if worker not in meeting.notes]
            self._window.end.counted += [span for span in dict.fromkeys(gone) if span.size]
            self.unsent = []

    def before_step(self, hand: Batch, number: int | None) -> None:
        """No optimizer may step with a gradient that only this worker has."""
        gradients = self._gradients
        if gradients.pending and not hand.dropped:
            self.send_pending("gradient")
        indices = self._worker.indices_of(number)
        if hand.dropped:
            return
        if terms := gradients.of(indices if number in self.stepped else gradients.unknown(indices)):
            terms = gradients.own_memory(terms)
            hand.unit = hand.losses.weigh_assigned(terms.values(), hand.unit)
            self.share(hand, terms, deferred=False)
        elif hand.careful:
            self._meet(self._window.note("step"))
