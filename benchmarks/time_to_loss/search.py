"""From runs of several lengths, each with a schedule of its own length, to the time to a loss.

The time is interpolated between two runs that end on either side of the loss. If no more runs are
allowed, it is extrapolated by how one machine's loss falls with the length of its run.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from benchmarks.time_to_loss.setting import Outcome

_LONGEST = 4  # times one machine's steps
_NEAR = 0.03  # A run is taken as it is if one machine would make up its gap in this part more.
_BEYOND = 1.15  # A run is aimed so far past the loss, so that it is likely to be the last.


class Time(NamedTuple):
    seconds: float
    how: Literal["measured", "extrapolated", "at least"]


def time_to(
    target: Outcome, slope: float, run: Callable[[int], Outcome], most: int
) -> tuple[Time, Outcome]:
    """Also gives the first run, which has the target's steps.

    Args:
        slope: what one machine's loss falls by when the logarithm of its steps grows by 1.
        most: how many runs may be made.
    """
    runs = [run(target.steps)]
    while True:
        last = runs[-1]
        lag = (last.loss - target.loss) / slope if math.isfinite(last.loss) else math.inf
        above = [each for each in runs if each.loss > target.loss]
        below = [each for each in runs if each.loss <= target.loss]
        if above and below:
            a, b = max(above), min(below)
            part = (a.loss - target.loss) / (a.loss - b.loss)
            return Time(a.seconds * (b.seconds / a.seconds) ** part, "measured"), runs[0]
        if abs(lag) <= _NEAR:
            return Time(last.seconds * math.exp(lag), "measured"), runs[0]
        room = math.log(_LONGEST * target.steps / last.steps)
        if lag > room and (len(runs) == most or room < _NEAR):
            return Time(last.seconds * math.exp(room), "at least"), runs[0]
        if len(runs) == most:
            return Time(last.seconds * math.exp(lag), "extrapolated"), runs[0]
        step = min(lag + math.copysign(math.log(_BEYOND), lag), room)
        runs.append(run(max(1, round(last.steps * math.exp(step)))))
