"""A lone group that has lost a machine is placed anew on those that are left, and grows again."""

import math
import time

from msgspec.structs import replace

from paceline.parallel.splits import as_split
from paceline.worker.job import Job


class Resizing:
    """It outlasts attempts. `job` is as the user has launched it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._split = as_split(job.parallel) if job.resizable else None
        self._size = job.founders
        self._least = job.min_workers  # or more, once that many have failed to hold the model
        self._short_since = math.inf

    @property
    def shrunk(self) -> bool:
        return self._size < self._job.founders

    def due(self, room: int, waiting: bool) -> tuple[int, str] | None:
        """The size that the group is to have and the reason, if that is another size.

        Args:
            room: for how many processes, on all the machines that are there.
            waiting: the group is not whole. A machine has `--timeout` to come back.
        """
        now, size = time.monotonic(), min(room, self._job.founders)
        self._short_since = min(self._short_since, now) if waiting else math.inf
        late = now - self._short_since > self._job.timeout
        if not (self._split and (size > self._size or (late and self._least <= size < self._size))):
            return None
        news = "a machine has come" if size > self._size else "no machine has come"
        processes = f"{size} process{'es' * (size > 1)}"
        return size, f"{news}, so the model is placed anew on {processes}"

    def give_up(self) -> int:
        """The model could not be trained on so few. Returns the size of the whole group."""
        self._least = self._size + 1
        return self._job.founders

    def resize(self, job: Job, size: int) -> Job:
        assert self._split
        self._size, self._short_since = size, math.inf
        parallel = str(self._split._resized(size))
        return replace(job, parallel=parallel, awaited=size - job.workers)
