"""Which schedule a rank follows, and the form in which `executor` streams it over gloo."""

from dataclasses import dataclass
from functools import lru_cache

from paceline.comm.allreduce.schedules import SCHEDULES, Schedule, Transfer

NATIVE = "native"
"""Names the backend's own allreduce collective, beside the keys of ``SCHEDULES``."""

_SHORT_BYTES = 256 * 1024
_MEDIUM_BYTES = 2 * 1024 * 1024
_LEAD = 4
_CACHED_PLANS = 256


def default_algorithm(nbytes: int, size: int) -> str:
    """The algorithm for ``nbytes`` on ``size`` gloo ranks: a key of ``SCHEDULES``, or ``NATIVE``.

    Each rank chooses for itself, so the answer must depend on the arguments alone. The
    limits come from ``python -m benchmarks.ddp algorithms``.
    """
    if nbytes <= _SHORT_BYTES:
        return "butterfly"
    return "binary-blocks" if nbytes <= _MEDIUM_BYTES and size > 4 else NATIVE


@dataclass(frozen=True, slots=True)
class TransferPlan:
    """A schedule without its steps: what each transfer really has to wait for.

    Attributes:
        sends: each with the number of receives to finish before it is posted.
        receives: each with the number of sends to finish before its elements may change.
    """

    sends: tuple[tuple[Transfer, int], ...]
    receives: tuple[tuple[Transfer, int], ...]


@lru_cache(_CACHED_PLANS)
def schedule_for(algorithm: str, rank: int, size: int, length: int) -> Schedule:
    return SCHEDULES[algorithm](rank, size, length)


@lru_cache(_CACHED_PLANS)
def plan_for(algorithm: str, rank: int, size: int, length: int, segment: int) -> TransferPlan:
    schedule = SCHEDULES[algorithm](rank, size, length, segment)

    # The ends of all transfers cut the vector into cells. For each cell, remember how many sends
    # had been listed when it was last read, and how many receives when it was last written.
    transfers = [transfer for step in schedule for transfer in step.sends + step.receives]
    edges = sorted({edge for transfer in transfers for edge in (transfer.start, transfer.stop)})
    cell_at = {edge: cell for cell, edge in enumerate(edges)}
    read, written = [0] * len(edges), [0] * len(edges)

    sends: list[tuple[Transfer, int]] = []
    receives: list[tuple[Transfer, int]] = []
    for step in schedule:
        for index, transfer in enumerate(step.sends):
            cells = range(cell_at[transfer.start], cell_at[transfer.stop])
            paced = len(receives) + min(index, len(step.receives)) - _LEAD + 1
            sends.append((transfer, max(paced, *(written[cell] for cell in cells))))
            for cell in cells:
                read[cell] = len(sends)
        for transfer in step.receives:
            cells = range(cell_at[transfer.start], cell_at[transfer.stop])
            receives.append((transfer, max(read[cell] for cell in cells)))
            for cell in cells:
                written[cell] = len(receives)
    return TransferPlan(tuple(sends), tuple(receives))
