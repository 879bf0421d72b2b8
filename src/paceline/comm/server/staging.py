"""The host memory through which a worker's tensors reach its servers, and come back."""

import torch

from paceline.net.shared import Segment
from paceline.state.devices import PageLocks, copy_all
from paceline.state.layout import Block, bytes_of
from paceline.state.replica import Replica


def on_device(replica: Replica) -> bool:
    """Whether the model is where a socket cannot read it."""
    return any(device.type != "cpu" for device in replica.devices)


class Staging:
    """Three cases, from the fewest copies to the most.

    A model on the CPU with distant servers is sent and received in place. With a server on this
    machine, its parameters and large gradients live in the shared segment. A model on a GPU is
    copied to and from page-locked blocks, which are the shared segment if there is one.
    """

    def __init__(self, replica: Replica, segment: Segment | None) -> None:
        self._replica = replica
        self._segment = segment
        self._indirect = False
        self._locks: PageLocks | None = None
        self.gradients: Block | None = None
        self._weights: Block | None = None
        if segment:
            self.gradients = Block.over(replica.layout, segment.memory)
            self._weights = Block.over(replica.layout, segment.memory, replica.layout.size)

    def open(self) -> None:
        layout = self._replica.layout
        self._indirect = on_device(self._replica)
        cuda = any(device.type == "cuda" for device in self._replica.devices)
        if self._indirect and not self.gradients:
            self.gradients, self._weights = (
                Block(
                    layout,
                    torch.zeros(layout.size, dtype=torch.uint8, device="cpu", pin_memory=cuda),
                )
                for _ in range(2)
            )
        elif cuda and self._segment and not self._locks:
            self._locks = PageLocks()
            self._locks.lock(torch.frombuffer(self._segment.memory, dtype=torch.uint8))

    def target(self, index: int) -> memoryview:
        """Where to receive a tensor from a distant server."""
        if self._indirect and self._weights:
            return self._weights.raw(index)
        return bytes_of(self._replica.committed[index])

    def land(self, indices: list[int], in_block: bool) -> None:
        """These tensors have arrived: in shared memory if `in_block`, else at their targets."""
        replica = self._replica
        if self._weights and (in_block or self._indirect):
            first = replica.buffers.start if replica.housed else 0
            landed = [index for index in indices if index >= first or index in replica.mirrored]
            weights = self._weights.tensors
            copy_all([replica.committed[i] for i in landed], [weights[i] for i in landed])

    @property
    def unsettled(self) -> bool:
        return self._segment is not None and not (self._indirect or self._replica.housed)

    def settle(self) -> None:
        """Move the parameters into the segment. Only with a grant in hand: no server writes."""
        assert self._weights
        self._replica.house(self._weights, staying=self._replica.dormant())

    def release(self) -> None:
        if self._locks:
            self._locks.release()
