"""Hogwild's exchange: the parameters of all workers are one piece of shared memory.

Nothing guards it. A worker may compute on weights that another is in the middle of stepping, and of
two writes to one element at the same instant, one may be lost.
"""

from typing import Any

from paceline.comm.base import TrainContext
from paceline.comm.local import LocalExchange
from paceline.coordinator.messages import Discard, Grant, Update
from paceline.coordinator.pauses import StateRequest
from paceline.coordinator.rounds import Applied, Formed, Handle, Offer, Regroup, Roster
from paceline.errors import UsageError
from paceline.net import shared
from paceline.net.link import Channel, reject
from paceline.state.devices import copy_all
from paceline.state.layout import Block


class SharedExchange(LocalExchange):
    def __init__(self, context: TrainContext, channel: Channel, rank: int) -> None:
        super().__init__(context, channel)
        self._rank = rank
        self._segment: shared.Segment | None = None  # if this worker has made it
        self._attachment: shared.Attachment | None = None  # a joiner finds it after its maker died
        self._block: Block | None = None

    def directions(self) -> Any:
        assert self._attachment
        return self._attachment.handle

    def follow(self, directions: Any) -> None:
        self._attach(Handle(*directions))

    def open(self) -> None:
        self._context.remote_state.end()
        self._context.replica.conform()

    def next_grant(self) -> Grant:
        while not isinstance(message := self._channel.receive(), Grant):
            match message:
                case Update():
                    self._apply(message)
                    self._publish_buffers()
                    self._channel.send(Applied())
                case Regroup():
                    if message.hosts[0][0] == self._rank:
                        self._offer(message.generation)
                case Roster() if message.segments:
                    self._move_in(message)
                case Roster():  # it joins the others at their work
                    self._settle(furnished=True)
                case StateRequest():
                    self.state_requests.append(message)
                case _:
                    reject(message, Discard)  # it has no running sum to forget
        if self._block:
            self._read(self._block, message)
        return message

    def fetch_committed(self) -> None:
        """The loop has been left. What the script does next must not reach the other workers."""
        self._context.replica.unhouse()

    def close(self) -> None:
        self.leave()
        self._context.remote_state.watch()

    def leave(self) -> None:
        self._context.replica.unhouse()
        self._block = None
        self._detach()
        self._drop_segment()

    def _read(self, block: Block, grant: Grant) -> None:
        replica = self._context.replica
        for index in replica.buffers if replica.housed else range(replica.buffers.stop):
            replica.committed[index].copy_(block.tensors[index])
        self.updated_buffers.update(replica.buffers)

    def _offer(self, generation: int) -> None:
        try:
            offer = Offer(generation, self._make_segment(), False)
        except shared.SharingError as error:
            offer = Offer(generation, None, False, str(error))
        self._channel.send(offer)

    def _make_segment(self) -> Handle:
        self._drop_segment()
        size = self._context.replica.layout.size
        self._segment = shared.Segment(size)
        self._segment.reserve(0, size)
        return self._segment.handle

    def _move_in(self, roster: Roster) -> None:
        """Every worker writes the same values, and none trains until all have."""
        (handle,) = roster.segments.values()
        try:
            self._attach(handle)
        except shared.SharingError as error:
            self._channel.send(Formed(roster.generation, sharing_failure=str(error)))
            return
        self._settle(furnished=False)
        self._channel.send(Formed(roster.generation))

    def _attach(self, handle: Handle) -> None:
        self._detach()
        self._attachment = shared.Attachment(handle)

    def _detach(self) -> None:
        if self._attachment:
            self._attachment.close()
            self._attachment = None

    def _settle(self, furnished: bool) -> None:
        assert self._attachment
        block = Block.over(self._context.replica.layout, self._attachment.memory)
        self._occupy(block, furnished)
        self._block = block

    def _occupy(self, block: Block, furnished: bool) -> None:
        replica = self._context.replica
        replica.unhouse()
        replica.house(block, furnished)
        if replica.mirrored:
            name = replica.layout.entries[min(replica.mirrored)].name
            raise UsageError(
                f"the script holds a view of {name}, as in an earlier state_dict() or an output "
                "made without torch.no_grad(), so hogwild cannot move it to shared memory. Keep a "
                "copy instead: copy.deepcopy, or detach().clone()."
            )
        for index in () if furnished else replica.buffers:
            block.tensors[index].copy_(replica.committed[index])

    def _publish_buffers(self) -> None:
        assert self._block
        replica = self._context.replica
        for index in self._touched[len(self._context.gradients.held) :]:
            replica.require_fit(index)
            self._block.tensors[index].copy_(replica.committed[index])

    def _drop_segment(self) -> None:
        if self._segment:
            self._segment.close()
            self._segment = None


class CentreExchange(SharedExchange):
    """The lock-free centre of elastic averaging, which no worker's parameters live in."""

    def fetch_committed(self) -> None:
        assert self._block
        copy_all(self._context.replica.committed, self._block.tensors)

    def _occupy(self, block: Block, furnished: bool) -> None:
        if not furnished:
            copy_all(block.tensors, self._context.replica.committed)

    def _read(self, block: Block, grant: Grant) -> None:
        if grant.fetch:
            super()._read(block, grant)

    def _apply(self, update: Update) -> None:
        assert self._block
        (term,), held = update.terms, self._context.gradients.held
        for index, change in held.items():
            self._block.tensors[index].sub_(change, alpha=term.factor * update.scale)
        self._context.replica.commit_buffers(self._touched[len(held) :])
