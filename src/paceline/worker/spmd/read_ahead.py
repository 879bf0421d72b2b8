"""Refuses a backward pass that is of an earlier batch than the one in hand.

A worker's gradient is weighted by its share of the batch in hand, and a checkpoint takes the
earlier batches as done. So a script that reads ahead, or adds up the losses of several batches,
would train wrongly. Either has a batch without a backward pass, and only the next one is examined.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import Node

from paceline.errors import UsageError
from paceline.torch_internals import next_node_number
from paceline.worker.cutting.tape import Level, Tape


class ReadAhead:
    def __init__(self) -> None:
        self._firsts: list[int] = []  # autograd's count of nodes at each batch since the last pass

    def begin_batch(self) -> None:
        self._firsts[1:] = [next_node_number()]

    def check(self, roots: Iterable[Node], gradients: Iterable[Tensor], tape: Tape | None) -> None:
        """After a backward pass. The `tape` is that of this batch's body, if it is recorded."""
        firsts, self._firsts = self._firsts, []
        if len(firsts) < 2:
            return
        if _has_node_in(roots, range(*firsts)):
            raise UsageError(
                "backward() was called on a loss that was computed, wholly or in part, before the "
                "script took its latest batch, and a worker's share changes from batch to batch. "
                "Call backward() on each batch's loss before taking the next. The gradients add up."
            )
        views = [tape.find(each) for each in gradients] if tape else []
        if views and all(view and view.storage.level != Level.BATCH for view in views):
            raise UsageError(
                "the gradient does not depend on the batch that the script took last, so it seems "
                "to read ahead, and a worker's share changes from batch to batch. Put the "
                "prefetcher inside, as in run.batches(prefetcher(loader)), or leave it out."
            )


def _has_node_in(roots: Iterable[Node], numbers: range) -> bool:
    waiting, seen = list(roots), set()
    while waiting:
        if (node := waiting.pop())._sequence_nr() in numbers:
            return True
        seen.add(node)
        waiting += [each for each, _ in node.next_functions if each and each not in seen]
    return False
