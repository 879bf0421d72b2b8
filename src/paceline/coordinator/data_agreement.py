"""Notices workers whose streams differ, or whose local data is the same.

Some contributions carry summaries of a few batches, as `worker.checks.summaries` makes them.
"""

import math
import struct

from paceline.coordinator.messages import DataReport, Field, Summary
from paceline.errors import RunFailed

COLUMNS = "the columns of "
LOCAL_BATCHES = 2  # the first so many of each worker's local data are compared

STREAM_FIX = (
    "Every worker must make the same stream. Give every machine the same files, do not shard by "
    "rank, and draw from the global random generators or from one with a fixed seed. If each "
    "worker has data of its own, pass local=True to run.batches. If its batches may differ in "
    "their values, pass check_data=False."
)

_MOST_SUMMARIES = 256


def distance(this: Field | None, that: Field | None) -> float:
    if this is None or that is None or this[0] != that[0]:
        return math.inf
    sketches = (bytes.fromhex(field[1]) for field in (this, that))
    return math.dist(*(struct.unpack(f"<{len(each) // 8}d", each) for each in sketches))


def differing(these: Summary, those: Summary) -> set[str]:
    """The names of the fields that differ by more than rounding."""
    return {
        name
        for name, field in (these | those).items()
        if distance(these.get(name), those.get(name)) > field[2]
    }


def listed(names: set[str]) -> str:
    """Some of the fields that differ, for an error message."""
    fields = [name for name in sorted(names) if name.removeprefix(COLUMNS) not in names - {name}]
    return " and ".join(fields[:4])


class SameStream:
    """For one pass."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[int, Summary]] = {}  # by batch, with its worker
        self._furthest = (0, 0)  # the most batches that a worker has read, and that worker
        self._shortest: tuple[float, int] = (math.inf, 0)  # likewise, of streams that have ended

    def observe(self, worker: int, report: DataReport) -> None:
        for batch, summary in report.summaries.items():
            other, theirs = self._first.setdefault(batch, (worker, summary))
            if names := differing(theirs, summary):
                raise RunFailed(
                    f"the streams of worker {other} and worker {worker} differ, in "
                    f"{listed(names)} of batch {batch}. {STREAM_FIX}"
                )
        if len(self._first) > _MOST_SUMMARIES:
            del self._first[min(self._first)]
        self._furthest = max(self._furthest, (report.read, worker))
        if report.ended:
            self._shortest = min(self._shortest, (report.read, worker))
        if self._shortest[0] < self._furthest[0]:
            raise RunFailed(
                f"the stream of worker {self._shortest[1]} ended after {self._shortest[0]} "
                f"batches, and that of worker {self._furthest[1]} has more. {STREAM_FIX}"
            )


class OwnData:
    """For one pass under `local=True`."""

    def __init__(self) -> None:
        self._summaries: dict[int, dict[int, Summary]] = {}  # by worker and batch
        self._owners: dict[str, int] = {}  # by the text of those summaries

    def observe(self, worker: int, report: DataReport) -> None:
        """Batches that are all alike are placeholders, for a body that makes its own data."""
        own = self._summaries.setdefault(worker, {})
        own |= report.summaries
        texts = [repr(sorted(summary.items())) for _, summary in sorted(own.items())]
        if len(set(texts)) < LOCAL_BATCHES:
            return
        if (other := self._owners.setdefault("".join(texts), worker)) != worker:
            raise RunFailed(
                f"local=True is for data that only one worker has, and worker {other} and worker "
                f"{worker} begin with the same batches, so each sample would count several times. "
                "Leave local=True out, and the workers share each batch. If the copies are meant, "
                "pass check_data=False to run.batches."
            )
