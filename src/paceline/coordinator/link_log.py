"""What workers have measured of their links, for the event log and for advice."""

from collections.abc import Iterable
from typing import NamedTuple

from paceline.coordinator.exchange_time import Wire
from paceline.coordinator.messages import Contribution
from paceline.coordinator.outbox import Outbox

_CHANGE = 1.25  # the factor by which a figure must move for another event
_GAP = 1.0  # seconds between two events of a worker, unless a figure is new


class LinkReading(NamedTuple):
    """As in `Contribution`. A figure of 0 has not been measured."""

    round_trip: float = 0.0
    bandwidth: float = 0.0


class LinkLog:
    def __init__(self) -> None:
        self._latest: dict[int, LinkReading] = {}  # by worker
        self._recorded: dict[int, tuple[LinkReading, float]] = {}  # and when

    def observe(self, made: Contribution, out: Outbox) -> None:
        if not (made.round_trip or made.bandwidth):
            return
        self._latest[made.worker] = reading = LinkReading(made.round_trip, made.bandwidth)
        last, when = self._recorded.get(made.worker, (LinkReading(), 0.0))
        pairs = list(zip(last, reading, strict=True))
        new = any(after and not before for before, after in pairs)
        moved = any(max(pair) > _CHANGE * min(pair) for pair in pairs)
        if new or (moved and out.now >= when + _GAP):
            self._recorded[made.worker] = reading, out.now
            out.record(
                "link",
                worker=made.worker,
                round_trip=round(reading.round_trip, 6),
                bandwidth=round(reading.bandwidth) or None,
            )

    def wire(self, workers: Iterable[int]) -> Wire:
        """The longest crossing and the least bandwidth that those workers have measured."""
        readings = [self._latest.get(worker, LinkReading()) for worker in workers]
        bandwidth = min(
            [each.bandwidth for each in readings if each.bandwidth] or [Wire().bandwidth]
        )
        return Wire(bandwidth, max([each.round_trip for each in readings], default=0.0) / 2)
