import pytest
from report.folders import event, piece, steady, update, write_run
from report.pages import bars, figure, having, report, text

from paceline.coordinator.link_costs import SET_ASIDE
from paceline.report.page.activity import timeline
from paceline.report.records import read_run


def of(tmp_path, events, **settings):
    return timeline(read_run(write_run(tmp_path / "a", events, **settings)))


def pairs(spans):
    return sorted(zip(spans.start.tolist(), spans.stop.tolist(), strict=True))


def test_a_worker_fetches_computes_sends_and_waits(tmp_path):
    events = [update(10, 1, piece(0, 0, 6, fetching=1, busy=3), piece(1, 0, 10))]
    found = of(tmp_path, events)
    assert pairs(found.rows[0].close_up["computing"]) == [(1, 4)]
    assert pairs(found.rows[0].close_up["sending"]) == [(0, 1), (4, 6)]
    assert found.shares == {"computing": 0.65, "sending": 0.15, "waiting": 0.2, "discarded": 0}
    assert found.rows[0].overview["computing"].tolist() == [0] * 8 + [1] * 24 + [0] * 48

    chart = figure(report(tmp_path, lines=False), "sync")
    assert "computing 65% sending 15% waiting 20%" in text(chart)
    assert bars(chart, having(chart, "computing")[-1]) == [("0", 1, 4), ("1", 0, 10)]


@pytest.mark.parametrize(("exchange", "sending"), [("allreduce", [(4, 5)]), ("server", [])])
def test_an_allreduce_is_sending_once_for_each_worker(tmp_path, exchange, sending):
    events = [update(5, 1, piece(0, 0, 1), piece(0, 1, 2), piece(1, 0, 4))]
    for row in of(tmp_path, events, exchange=exchange).rows:
        assert pairs(row.close_up["sending"]) == sending


def test_deaths_joins_and_discarded_work(tmp_path):
    events = [
        update(2, 1, piece(1, 0, 2)),
        event("lost", 3, worker=1, reason="killed"),
        event("joined", 4, worker=2),
        event("discarded", 7, reason="too stale", **piece(2, 4, 7)),
        update(10, 2, piece(0, 0, 10)),
    ]
    found = of(tmp_path, events, workers=4)
    present = [pairs(row.present) for row in found.rows]
    assert present == [[(0, 10)], [(0, 2)], [(4, 10)], [(0, 10)]]  # the last was given nothing
    assert pairs(found.rows[2].close_up["discarded"]) == [(4, 7)]
    shown = text(figure(report(tmp_path, lines=False), "sync"))
    assert "worker 1 lost at 3.00 s: killed" in shown and "worker 2 joined at 4.00 s" in shown


def test_a_worker_that_is_set_aside_is_not_called_lost(tmp_path):
    of(tmp_path, [update(2, 1, piece(1, 0, 2)), event("lost", 3, worker=1, reason=SET_ASIDE)])
    shown = text(figure(report(tmp_path, lines=False), "sync"))
    assert "worker 1 set aside at 3.00 s" in shown and "lost" not in shown


def test_work_that_the_time_limit_cut_off_is_not_shown_as_waiting(tmp_path):
    events = [update(6, 1, piece(1, 0, 6)), update(10, 2, piece(0, 0, 10))]
    assert of(tmp_path, events, duration=10).shares["waiting"] == 0


def test_a_long_run_has_a_close_up_at_its_first_death(tmp_path):
    found = of(tmp_path, [*steady([0.5] * 501), event("lost", 100, worker=1, reason="killed")])
    assert (found.window, found.duration) == ((90, 110), 500)


def test_of_a_thousand_workers_some_are_shown(tmp_path):
    events = [update(t + 1, t + 1, *(piece(w, t, t + 1) for w in range(1000))) for t in range(3)]
    write_run(tmp_path / "a", [*events, event("lost", 3, worker=777, reason="")], workers=1000)
    chart = figure(report(tmp_path, lines=False), "sync")
    ranks = {text(label) for label in having(chart, "row")}
    assert len(ranks) == 25 and {"0", "777", "999"} <= ranks
    assert "25 of 1,000 workers are shown" in text(chart)
    assert (tmp_path / "report.html").stat().st_size < 40_000


def test_workers_have_their_names_and_one_that_never_joined_has_no_row(tmp_path):
    cluster = {"workers": [{"name": "lab-0"}, {"name": "the-other-building-17"}, {"join": 99}]}
    write_run(tmp_path / "a", steady(), workers=3, cluster=cluster)
    labels = having(figure(report(tmp_path, lines=False), "sync"), "row")
    assert [label.find("text").text for label in labels] == ["lab-0", "the-oth…g-17"]
