"""One worker's part in an SPMD window: it meets the others, commits batches, and learns when and
how the window ends. Whatever decides on the next sync points must follow from the headers alone."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.optim import Optimizer

from paceline.comm.averaging import Terms
from paceline.comm.group import GroupExchange
from paceline.coordinator.messages import Grant, Span
from paceline.coordinator.rounds import GradientReady, SpmdEnd
from paceline.state import devices
from paceline.state.devices import Later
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
        self.sync.averager.loss_scale = worker.script.loss_scale
        self.gradients = SharedGradients(replica)
        self.end = SpmdEnd()
        self.last = False  # no batch follows
        self._steps: list[Later[StepCall]] = []  # since the last sync point
        self._worker = worker
        self._exchange, self._protocol = exchange, exchange.protocol
        self._feed = feed
        self._follow_members()

    def open(self) -> None:
        """Before its first batch."""

    @property
    def members(self) -> list[int]:
        return self._protocol.members

    @property
    def first_open_batch(self) -> int | None:
        """The first of any that have ended and are yet to be committed."""
        return None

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
        steps, self._steps = [step() for step in self._steps], []
        note = Note(kind, self._protocol.version, line, steps, form=self._worker.form)
        note.more, note.must_meet = self._feed.has_more(), self._worker.must_meet
        return note

    def note_step(self, number: int, optimizer: Optimizer) -> None:
        """For the next sync point to compare."""
        rates, line = [_rate(group.get("lr")) for group in optimizer.param_groups], script_line()
        self._steps.append(lambda: StepCall(number, [float(rate()) for rate in rates], line))

    def meet(
        self, note: Note, ready: GradientReady | None, load: Terms | CollectiveData | None
    ) -> Meeting:
        with self._worker.cutting.check.paused():
            meeting = self.sync.meet(note, ready, load)
        self._learn(meeting)
        return meeting

    def neutralize(self, gradient: Tensor) -> None:
        """It has no weight, and a mean of nothing is NaN."""
        gradient.zero_()

    def stepping(self) -> AbstractContextManager[None]:
        """Around an optimizer's step."""
        return nullcontext()

    def overflowed(self, scale: float) -> bool:
        """Under `run.step`. The next window brings a lower scale. True if batches come first."""
        self.end.overflowed, self.last = scale, True
        return False

    def hold(self) -> None:
        """The script has left its loop, and may edit the weights before the window goes on."""

    def undo_edits(self) -> None:
        """Those since `hold`, if they would reach other workers. The pass puts them back."""

    def finish(self, hand: Batch, left: bool) -> None:
        """The body has ended. Every worker comes to the same account of the batch."""
        if hand.ready is not None and (hand.trained or not self.end.cut):
            self._commit(hand.spans, {w: account_of(hand, each) for w, each in hand.ready.items()})

    def standing(self) -> Grant:
        return self._protocol.standing()

    def bring_together(self) -> None:
        """After its last batch, the workers are to have the same weights."""

    def _learn(self, meeting: Meeting) -> None:
        worker, end, notes = self._worker, self.end, meeting.notes.values()
        self._follow_members()
        for each in notes if worker.form == "unknown" else ():
            worker.choose_form(each.form)
        end.cut |= any(each.kind == "left" for each in notes)
        end.exhausted = all(each.more is False for each in notes)
        recalled = any(header.last for header in meeting.headers.values())
        worker.must_meet |= any(each.must_meet for each in notes)
        if not worker.must_meet and all(each.kind != "open" for each in notes):
            end.driven |= any(each.form == "run" for each in notes)
        self.last |= recalled or end.cut or end.exhausted or end.driven

    def _commit(self, spans: dict[int, Span], ready: dict[int, GradientReady]) -> None:
        end = self.end
        for worker, span in spans.items():
            if span in end.counted:  # its gradient was still pending when its worker was lost
                end.counted.remove(span)
                del ready[worker]
            if worker not in ready and span.size:
                end.lost.append(span)
        self._protocol.commit(ready)

    def follow_run(self, added: bool = False) -> None:
        """After each batch. One that was `added` for lost rows must not step a schedule."""
        worker, standing = self._worker, self.standing()
        worker.steps = standing.steps
        worker.metrics.follow(standing.metrics)
        worker.guards.check_structure()
        optimizers = worker.context.optimizers
        if added:
            optimizers.steps = max(optimizers.steps, standing.steps)
        optimizers.schedule(standing.steps)
        worker.guards.note_positions()

    def close(self) -> None:
        self.sync.averager.close()
        for later, spans in enumerate(self.end.moves()):
            self._feed.requeue(spans, self._protocol.next_batch + later)
        self._worker.context.replica.open()
        self._protocol.leave(self.end)

    def _follow_members(self) -> None:
        worker = self._worker
        worker.workers = len(self._protocol.members)
        if self._protocol.main == worker.session.rank:
            worker.session.take_lead()


def _rate(rate: Tensor | float | None) -> Later[float]:
    return devices.item_later(rate) if isinstance(rate, Tensor) else lambda: rate or 0.0


def account_of(hand: Batch, ready: GradientReady) -> GradientReady:
    """A worker's contribution, amended by what has become of the batch."""
    made, trained = ready.contribution, hand.trained and not hand.dropped
    made.made = "gradient" if trained else "nothing"
    if hand.dropped or not (trained or made.metrics):
        made.samples, made.skipped, made.weight = 0, made.samples, 0.0
    return ready
