"""A worker's side of `coordinator.limits`: how large its pieces may be, and what it has held."""

from dataclasses import dataclass

import torch

from paceline.coordinator.messages import Caution

_CAREFUL_STEPS = 32
_WORDS = ("can't allocate memory", "out of memory", "bad_alloc", "_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's caching allocator has a class for it. The rest raise `RuntimeError`."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)


@dataclass
class RowLimit:
    limit: int | None = None  # rows, from the coordinator
    in_pieces: bool = False  # as in `Welcome`
    may_have_run_step: bool = False  # as far as the code of its loop shows
    guarded: bool = False  # it is a launched worker with the whole model
    pinned: bool = False  # its process cannot be started again
    held: int = 0  # the most that this process has computed at once
    in_hand: int = 0  # that it computes now, if fewer could take their place
    unit: str = "sample"  # what such a row is

    def done(self) -> None:
        self.held, self.in_hand = max(self.held, self.in_hand), 0

    def after_loss(self, caution: Caution, batch: int, steps: int, is_main: bool) -> list[int]:
        """Bounds for a survivor's pieces, which would otherwise all grow at once.

        If memory has never been short, they end. The main worker's end last, so that it still has
        the run's state if the others then run out.
        """
        over = caution.since is not None and steps >= caution.since + _CAREFUL_STEPS * (1 + is_main)
        return [0 if over else self.held, caution.rows if batch == caution.batch else 0]
