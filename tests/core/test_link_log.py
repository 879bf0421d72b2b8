"""What the workers have measured of their links is logged when it is news."""

from paceline.coordinator.exchange_time import Wire
from paceline.coordinator.link_log import LinkLog
from paceline.coordinator.messages import Contribution
from paceline.coordinator.outbox import Outbox


def hear(readings):
    log, out = LinkLog(), Outbox()
    for out.now, worker, round_trip, bandwidth in readings:
        made = Contribution(worker, 1, 1.0, 1.0, [], {}, round_trip=round_trip, bandwidth=bandwidth)
        log.observe(made, out)
    return log, [(e["time"], e["worker"], e["round_trip"], e["bandwidth"]) for e in out.events]


def test_a_link_is_logged_when_a_figure_is_new_or_has_moved():
    first, measured, slower = (0.0, 1, 0.08, 0), (0.1, 1, 0.08, 1e7), (3.0, 1, 0.08, 5e6)
    at_home, too_soon, noise = (0.0, 0, 0.0, 0), (0.2, 1, 0.08, 2e7), (2.0, 1, 0.08, 1.1e7)
    _, events = hear([at_home, first, measured, too_soon, noise, slower])
    assert events == [(0.0, 1, 0.08, None), measured, slower]


def test_the_wire_is_the_worst_among_the_workers_that_are_asked_for():
    log, _ = hear([(0, 0, 0.0, 2e7), (0, 1, 0.08, 1e7), (0, 2, 0.2, 0), (0, 3, 0.4, 1e6)])
    assert log.wire([0, 1, 2]) == Wire(1e7, 0.1)
    assert str(log.wire([0, 1])) == "80 Mbit/s with a round trip of 80 ms"
    assert (str(log.wire([2])), log.wire([4])) == ("a round trip of 200 ms", Wire())
