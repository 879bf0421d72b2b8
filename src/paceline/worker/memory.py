"""A worker's side of `coordinator.limits`: how large its pieces may be, and what it has held."""

import math
from dataclasses import dataclass
from typing import Literal

from paceline.coordinator.messages import Caution, Obstacle

_CAREFUL_STEPS = 32
_UNCUT = (
    "paceline could not cut the work in hand, as it does in the loop over batches under "
    "`paceline run` with sync or run.step. Use a smaller batch at that line, micro_batch=, an "
    "optimizer with less state, or more processes under --parallel"
)
_LOCAL = (
    "A batch of local=True data is not cut, and no other worker has it. Make this worker's "
    "batches smaller. They need not be as large as the others'"
)
_SPLIT = (
    "Under --parallel paceline cuts only the rows of run.backward, in a loop that calls run.step, "
    "and not under schedule=pipedream. Give the split more processes, give a pipeline more "
    "micro_batches= or recompute=true, or use an optimizer with less state"
)
_PINNED = {
    "rank 0": "the script may count on its rank 0",
    "process group": "it has a process group of torch's",
    "group": "the rest of its group would have to be too",
}


@dataclass
class RowLimit:
    limit: int | None = None  # rows, from the coordinator
    in_pieces: bool = False  # as in `Welcome`
    may_have_run_step: bool = False  # as far as the code of its loop shows
    guarded: bool = False  # it is a launched worker
    pinned: Obstacle | Literal["group"] | None = None  # why it cannot be started again
    split: bool = False
    held: int = 0  # the most that this process has computed at once
    in_hand: int = 0  # that it computes now, if fewer could take their place
    unit: str = "sample"  # what such a row is

    def done(self) -> None:
        self.held, self.in_hand = max(self.held, self.in_hand), 0

    def advice(self, local: bool = False) -> str:
        """For a worker that has run out of memory, perhaps on `local` data, and gets no limit."""
        if self.pinned and self.in_hand > 1 and self.unit == "sample":
            return (
                "Under torchrun or srun this worker cannot be started again with a lower limit, "
                f"since {_PINNED[self.pinned]}. It had {self.in_hand} samples, so pass micro_batch="
                f"{math.ceil(self.in_hand / 2)} to join and call run.step, or use a smaller batch, "
                "or start the script with `paceline run`"
            )
        return _LOCAL if local else _SPLIT if self.split else _UNCUT

    def after_loss(self, caution: Caution, batch: int, steps: int, is_main: bool) -> list[int]:
        """Bounds for a survivor's pieces, which would otherwise all grow at once.

        If nothing suggests that memory is short, they end. The main worker's end last, so that it
        still has the run's state if the others then run out.
        """
        over = caution.since is not None and steps >= caution.since + _CAREFUL_STEPS * (1 + is_main)
        return [0 if over else self.held, caution.rows if batch == caution.batch else 0]
