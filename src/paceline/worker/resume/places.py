"""Where a pass is in the script, so that another process can find its way to the same one.

Loops are numbered in the order in which they begin. The *place* of a pass is its number, after the
number and the epoch of each loop over `run.epochs` around it. Places sort as the script runs.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from paceline.errors import UsageError

Place = list[int]
CallSite = tuple[str, int, int]
"""A call in the script: its function, the checksum of that one's code, and where in it."""

CLOSING = 2**31
"""The number of the pass that ends a loop over `run.epochs`, as if in its last epoch. It has no
batches. Its checkpoint holds what that epoch's own code has done, such as a last validation."""


def site_of(frame: FrameType) -> CallSite:
    code = frame.f_code
    return code.co_name, zlib.crc32(code.co_code), frame.f_lasti


class Places:
    def __init__(self) -> None:
        self.starts: list[int] = []  # the run's steps when each outermost loop began
        self.site: CallSite | None = None  # of the latest of those, or of the one around the target
        self.target: Place | None = None  # while there is one, the loops before it are skipped
        self.skipping = False  # the script's code belongs to work that has been done
        self.around: Place = []  # of the epoch that the script is in
        self._loops = 0

    @property
    def coming(self) -> Place:
        """That of the next loop to begin."""
        return [*self.around, self._loops]

    def begin(self) -> Place:
        place, self._loops = self.coming, self._loops + 1
        return place

    def enter(self, loop: Place, site: CallSite, steps: int) -> int:
        """Returns the run's steps, as the script is to see them after a loop that it skips."""
        if len(loop) > 1:
            return steps
        if self.target is None:
            self.starts.append(steps)
            self.site = site
        elif loop < self.target[:1]:
            return self.starts[loop[0] + 1]
        elif self.site and site != self.site:
            edited = site[0] == self.site[0] and site[1] != self.site[1]
            if not edited:  # this may be another loop, with another body
                raise self.missed()
        return steps

    @contextmanager
    def inside(self, epoch: Place) -> Iterator[None]:
        outer = self.around, self._loops
        self.around, self._loops = epoch, 0
        try:
            yield
        finally:
            self.around, self._loops = outer

    def skips(self, place: Place) -> bool:
        """Whether a loop or an epoch lies before the target. If not, it leads there."""
        if self.target is None:
            return False
        prefix = self.target[: len(place)]
        if place > prefix:
            raise self.missed()
        self.skipping |= place < prefix and prefix[-1] != CLOSING
        return place < prefix

    def closed(self, loop: Place) -> Place | None:
        """If the target is the closing pass of that loop over `run.epochs`, its last epoch."""
        target = self.target or []
        return target[:-2] if target[:-3] == loop and target[-2:-1] == [CLOSING] else None

    def missed(self) -> UsageError:
        return UsageError(
            "the script did not come to the loop at which the run stands. To resume or join a run "
            "it needs the same loops, in functions of the same names, and no fewer epochs. If it "
            "leaves a loop of its own early, as on a plateau, make that a loop over run.epochs."
        )
