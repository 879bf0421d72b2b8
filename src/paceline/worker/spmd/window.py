"""One worker's part in an SPMD window: it meets the others, commits batches, and learns when and
how the window ends. Whatever decides on the next sync points must follow from the headers alone."""

from paceline.comm.averaging import Terms
from paceline.comm.group import GroupExchange
from paceline.coordinator.messages import Grant, Span
from paceline.coordinator.rounds import GradientReady, SpmdEnd
from paceline.worker.data.feed import Feed
from paceline.worker.spmd.batch import Batch
from paceline.worker.spmd.gradients import SharedGradients
from paceline.worker.spmd.notes import Kind, Note, StepCall, script_line
from paceline.worker.spmd.sync_points import CollectiveData, Meeting, SyncPoints
from paceline.worker.worker import Worker


class WorkerWindow:
    def __init__(self, worker: Worker, exchange: GroupExchange, feed: Feed) -> None:
        replica = worker.context.replica
        replica.open()
        self.sync = SyncPoints(exchange, replica, worker.session.rank)
        self.gradients = SharedGradients(replica)
        self.end = SpmdEnd()
        self.last = False  # no batch follows
        self.steps: list[StepCall] = []  # since the last sync point
        self._worker = worker
        self._exchange, self._protocol = exchange, exchange.protocol
        self._feed = feed
        self._follow_members()

    @property
    def was_asked_for(self) -> bool:
        """Whether it follows a round that could not be done piece by piece."""
        return self._protocol.terms.start.must_meet

    @property
    def spans(self) -> dict[int, Span]:
        """Of the round in hand."""
        return self._protocol.spans

    def next_round(self) -> Grant | None:
        with self._worker.session.watchdog.during("waiting"):
            return None if self.last else self._exchange.drive(self._protocol.next_round())

    def note(self, kind: Kind) -> Note:
        line = "" if kind in ("end", "left", "open", "close") else script_line()
        note = Note(kind, self._protocol.version, line, self.steps, form=self._worker.form)
        note.more, note.must_meet, self.steps = self._feed.has_more(), self._worker.must_meet, []
        return note

    def meet(
        self, note: Note, ready: GradientReady | None, load: Terms | CollectiveData | None
    ) -> Meeting:
        worker, end = self._worker, self.end
        with worker.cutting.check.paused():
            meeting = self.sync.meet(note, ready, load)
        notes = meeting.notes.values()
        self._follow_members()
        for each in notes if worker.form == "unknown" else ():
            worker.choose_form(each.form)
        end.cut |= any(each.kind == "left" for each in notes)
        end.exhausted = all(each.more is False for each in notes)
        recalled = any(header.last for header in meeting.headers.values())
        worker.must_meet |= any(each.must_meet for each in notes)
        if not worker.must_meet and note.kind != "open":
            end.driven |= any(each.form == "run" for each in notes)
        self.last |= recalled or end.cut or end.exhausted or end.driven
        return meeting

    def commit(self, hand: Batch, ready: dict[int, GradientReady]) -> None:
        """Every worker comes to the same account of the batch."""
        end = self.end
        for worker, span in hand.spans.items():
            if span in end.counted:  # its gradient was still pending when its worker was lost
                end.counted.remove(span)
                del ready[worker]
            if worker not in ready and span.size:
                end.lost.append(span)
        trained = hand.trained and not hand.dropped
        for each in ready.values():
            made = each.contribution
            made.made = "gradient" if trained else "nothing"
            if hand.dropped or not (trained or made.metrics):
                made.samples, made.skipped, made.weight = 0, made.samples, 0.0
        self._protocol.commit(ready)

    def follow_run(self) -> None:
        """After each batch."""
        worker, standing = self._worker, self._protocol.standing()
        worker.steps = standing.steps
        worker.metrics.follow(standing.metrics)
        worker.guards.check_structure()
        worker.context.optimizers.schedule(standing.steps)
        worker.guards.note_positions()

    def close(self) -> None:
        self.sync.averager.close()
        if spans := self.end.lost + self.end.counted:
            self._feed.requeue(spans, self._protocol.next_batch)
        self._worker.context.replica.open()
        self._protocol.leave(self.end)

    def _follow_members(self) -> None:
        worker = self._worker
        worker.workers = len(self._protocol.members)
        if self._protocol.main == worker.session.rank:
            worker.session.take_lead()
