"""One sync point from top to bottom: exchange notes, compare them, and average the tensors.

A note says where in the body its worker is, and which optimizers it has stepped since the last, at
what rate. So a `continue` or a difference is seen at the next sync point, and a usual batch crosses
a link once. Only after a loss that was not finite do workers also meet at each step.
"""

import operator
from collections.abc import Callable
from concurrent.futures import Future
from functools import reduce
from typing import Any, NamedTuple

import msgspec

from paceline.comm.allreduce.buffers import ask_for_exact, load_exact
from paceline.comm.averaging import Part, Terms, total_weight, union
from paceline.comm.group import GroupExchange
from paceline.comm.protocol import Abandoned, Steps
from paceline.coordinator.rounds import GradientReady, RoundHeader
from paceline.state import tree
from paceline.state.devices import differing
from paceline.state.replica import Replica
from paceline.worker.spmd.batch_norm import RunningVariances
from paceline.worker.spmd.notes import Note, skippers

_decode = msgspec.msgpack.Decoder(Note).decode
_HEADER_BYTES = 1 << 20  # of all workers' parcels. More go beside the headers, and not through them


class CollectiveData(NamedTuple):
    """The data of a collective."""

    data: memoryview
    cuts: dict[int, slice] | None  # what each worker needs of everyone's, if not the whole


class Meeting(NamedTuple):
    """All survivors get the same."""

    headers: dict[int, RoundHeader]
    notes: dict[int, Note]
    skippers: list[int]
    weight: float  # of all workers together
    generation: int = 0  # of the group that has met
    apart: bool = False  # the workers do not share this batch's gradients

    @property
    def asks_for_terms(self) -> bool:
        """Whether a worker cannot weigh its loss alone. Nothing else has then been settled."""
        return not self.skippers and any(note.kind == "terms" for note in self.notes.values())

    def totals(self) -> list[float]:
        """Of the notes' values, added in the order of the ranks."""
        rows = [note.values for note in self.notes.values()]
        return [reduce(operator.add, column) for column in zip(*rows, strict=True)]


class SyncPoints:
    """It lasts for one window."""

    def __init__(self, exchange: GroupExchange, replica: Replica, rank: int) -> None:
        self.averager = exchange.averager()
        self.variances = RunningVariances(replica)
        self.parts_at: Callable[[Meeting], bool] = lambda meeting: False  # and so needs no mean
        self._exchange = exchange
        self._protocol = exchange.protocol
        self._replica = replica
        self._rank = rank
        self._moving: set[int] = set()  # buffers that workers have changed differently
        self._changed: set[int] | None = None

    def meet(
        self, note: Note, ready: GradientReady | None, load: Terms | CollectiveData | None = None
    ) -> Meeting:
        """With gradients, these and the buffers become their means, unless the batch is dropped.
        With a `CollectiveData`, the notes' parcels get their data.

        The note's part must have this worker's unit and weight.
        """
        return self._exchange.drive(self.meeting(note, ready, load))

    def meeting(
        self,
        note: Note,
        ready: GradientReady | None = None,
        load: Terms | CollectiveData | None = None,
    ) -> Steps[Meeting]:
        """The same for a caller that does not wait."""
        while True:
            yield from self._protocol.await_group()
            try:
                if isinstance(load, CollectiveData):
                    return (yield from self._carry(note, ready, load))
                if meeting := (yield from self._attempt(note, ready, load)):
                    return meeting
            except Abandoned:
                continue
            finally:
                self.variances.undo()

    def _gather(
        self, note: Note, ready: GradientReady | None
    ) -> Steps[tuple[Meeting, dict[int, Part]]]:
        protocol, members = self._protocol, self._protocol.members
        generation, steps, note.redo = protocol.generation, protocol.steps, protocol.redo
        gathered = yield from protocol.gather(ready, msgspec.msgpack.encode(note))
        headers = dict(zip(members, gathered, strict=True))
        notes = {worker: _decode(header.payload) for worker, header in headers.items()}
        parts = {worker: each.part for worker, each in notes.items()}
        gone = skippers(notes, steps)
        return Meeting(headers, notes, gone, total_weight(parts), generation), parts

    def _carry(
        self, note: Note, ready: GradientReady | None, load: CollectiveData
    ) -> Steps[Meeting]:
        """It may come during backward, and so leaves alone a sum that has begun there."""
        own, members = note.parcel, self._protocol.members
        assert own
        own.follows = len(load.data) * len(members) > _HEADER_BYTES
        own.data = b"" if own.follows else bytes(load.data)
        meeting, parts = yield from self._gather(note, ready)
        if any(part.early for part in parts.values()):  # of a worker whose backward has raised
            yield from self.averager.skip(parts, again=False)
        if meeting.skippers:
            return meeting
        parcels = [each.parcel for each in meeting.notes.values() if each.parcel]
        started: list[Future[Any]] = []
        cuts = [slice(None) if load.cuts is None else load.cuts.get(w, slice(0)) for w in members]

        def start() -> Future[Any]:
            started.append(
                self._exchange.scatter(load.data if own.follows else load.data[:0], cuts)
            )
            return started[0]

        if any(parcel.follows for parcel in parcels):
            yield from self._protocol.finish_sum(start, confirms=len(members) > 2)
        cut = cuts[members.index(self._rank)]
        for position, parcel in enumerate(parcels):
            parcel.data = started[0].result()[position] if parcel.follows else parcel.data[cut]
        return meeting

    def _attempt(
        self, note: Note, ready: GradientReady | None, gradients: Terms | None
    ) -> Steps[Meeting | None]:
        replica = self._replica
        terms: Terms = {}
        shares_buffers = bool(replica.buffers) and len(self._protocol.members) > 1
        if gradients is not None and not shares_buffers:
            terms = dict(gradients)
            note.exact, note.pooled, note.alike = {}, {}, {}  # of an attempt before a loss
            for index in replica.buffers:
                replica.require_fit(index)
        elif gradients is not None:
            exact = ask_for_exact(replica, replica.buffers)
            buffers = {index: replica.live(index) for index in self._changed_buffers()}
            note.exact = exact(buffers)
            floats = {i: value for i, value in buffers.items() if i not in note.exact}
            self._moving.update(self.variances.buffers.intersection(floats))
            note.pooled = self.variances.prepare()
            note.alike = {i: tree.digest(v) for i, v in floats.items() if i not in self._moving}
            terms = gradients | {i: value for i, value in floats.items() if i not in note.alike}
        note.part = self.averager.describe(terms, note.part.unit, note.part.weight)
        meeting, parts = yield from self._gather(note, ready)
        notes = meeting.notes
        idle = meeting.skippers or meeting.asks_for_terms or not meeting.weight
        if gradients is None or idle or self.parts_at(meeting):
            yield from self.averager.skip(parts, again=False)
            return meeting
        if shares_buffers and not self._agree_on_buffers(notes):
            yield from self.averager.skip(parts, again=True)
            return None
        if union(parts):
            yield from self.averager.average(terms, parts)
        gradients.update({i: mean for i, mean in terms.items() if i not in replica.buffers})
        self.variances.finish([(n.part.weight / meeting.weight, n.pooled) for n in notes.values()])
        if (first := next(n.exact for n in notes.values() if n.part.weight)) != note.exact:
            load_exact({index: replica.live(index) for index in first}, first)
        return meeting

    def take_changed(self) -> set[int] | None:
        """The buffers that differed from their committed values, if any sync point has looked since
        the last call."""
        changed, self._changed = self._changed, None
        return changed

    def _changed_buffers(self) -> list[int]:
        replica = self._replica
        if still := [index for index in replica.buffers if index not in self._moving]:
            live, before = [replica.live(i) for i in still], [replica.committed[i] for i in still]
            still = [i for i, moved in zip(still, differing(live, before), strict=True) if moved]
        for index in (changed := sorted([*self._moving, *still])):
            replica.require_fit(index)
        self._changed = set(changed)
        return changed

    def _agree_on_buffers(self, notes: dict[int, Note]) -> bool:
        """A mean needs every worker's value, also of a buffer that only others have changed. One
        that all have written alike is left as it is, since a mean would round it."""
        first, digests = self._replica.buffers.start, [each.alike for each in notes.values()]
        self._moving.update(
            i for one in digests for i in one if any(each.get(i) != one[i] for each in digests)
        )
        changed = [{i for i in n.part.indices if i >= first}.union(n.exact) for n in notes.values()]
        self._moving.update(*changed)
        pooled = self.variances.agree([each.pooled for each in notes.values()])
        return pooled and all(each == self._moving for each in changed)
