"""The lock-free centre of elastic averaging: one piece of shared memory, which no worker lives in.

Nothing guards it. Of two writes to one element at the same instant, one may be lost.
"""

from paceline.comm.shared import SharedExchange
from paceline.coordinator.messages import Grant, Update
from paceline.state.devices import copy_all
from paceline.state.layout import Block


class CentreExchange(SharedExchange):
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
